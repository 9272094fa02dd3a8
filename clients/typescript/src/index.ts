/** Run hostile code through Sandbox Supervisor, and verify its signed evidence. */

export { Client } from "./client.js";
export * from "./errors.js";
export type { Files } from "./files.js";
export type { Operation } from "./operation.js";
export type { Chunk, Hint, Result } from "./result.js";
export type { Envelope } from "./shape.js";
export type * from "./types.js";
export { Verifier, type Received, type VerifierOptions } from "./verify.js";

/** Hashes, encodings and names, and the canonical JSON of RFC 8785. */

import { createHash, randomBytes, type Hash } from "node:crypto";

import { EvidenceError, ProtocolError, RequestRefused } from "./errors.js";

export const ID = /^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$/;

export const RANDOM_RUN_EXPIRES_SECONDS = 86_400;
/** JSON may take six bytes for one, and both code and input must fit a request's 8 MiB. */
export const INLINE_MAX_BYTES = 512 * 1024;

export const STREAMS = ["stdout", "stderr"] as const;
export type Stream = (typeof STREAMS)[number];

export const partialFolder = (id: string) => `.partial/${id}`;
export const overflowPath = (id: string, stream: Stream) => `.overflow/${id}/${stream}`;

export function checkedId(field: string, name: string): string {
  if (!ID.test(name)) throw new RequestRefused("invalid_request", `${field}: must match ${ID.source}`, field);
  return name;
}

export function freshName(prefix: string): string {
  return `${prefix}-${randomBytes(12).toString("hex")}`;
}

export function isArtifactPath(path: string): boolean {
  return !/\p{Cc}/u.test(path) && !path.split("/").some((name) => ["", ".", ".."].includes(name));
}

export type Query = Record<string, string | number | bigint | undefined>;

export function query(values: Query): string {
  const given = Object.entries(values).filter(([, value]) => value !== undefined);
  return given.map(([key, value], index) => `${index ? "&" : "?"}${key}=${encodeURIComponent(String(value))}`).join("");
}

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** A member that the object itself has, so that a name such as `toString` finds nothing. */
export function own<T>(object: Record<string, T>, key: string): T | undefined {
  return Object.hasOwn(object, key) ? object[key] : undefined;
}

export function finished(hash: Hash): string {
  return `sha256:${hash.digest("hex")}`;
}

export function digest(data: string | Uint8Array): string {
  return finished(createHash("sha256").update(data));
}

/** The bytes that `text` stands for, if it is in that encoding. */
export function decode(text: string, encoding: unknown): Buffer | undefined {
  if (encoding === "utf8") return Buffer.from(text);
  const data = Buffer.from(text, "base64");
  return encoding === "base64" && data.toString("base64") === text ? data : undefined;
}

export function decodeChunk(line: Record<string, unknown>): { stream: Stream; data: Buffer } {
  const [stream, data] = [line.stream, typeof line.data === "string" && decode(line.data, line.encoding)];
  if (data && (stream === "stdout" || stream === "stderr")) return { stream, data };
  throw new ProtocolError("a line of the stream is malformed");
}

export function canonical(value: unknown): string {
  if (Array.isArray(value)) return `[${value.map(canonical).join(",")}]`;
  if (typeof value === "number" && !Number.isFinite(value)) {
    // JSON.parse reads 1e999 as Infinity, which JSON.stringify would write as a signed null.
    throw new EvidenceError("shape", "result", "a number is out of range");
  }
  if (!isObject(value)) return JSON.stringify(value);
  const keys = Object.keys(value).filter((key) => value[key] !== undefined);
  return `{${keys.sort().map((key) => `${JSON.stringify(key)}:${canonical(value[key])}`).join(",")}}`;
}

/** The fields that a signature covers only through hashes, each as it is when empty. */
export const CHOSEN = { stdout: null, stderr: null, message: null, payload: null, artifacts: [], egress: [] };

export function signedBytes(record: object): Buffer {
  const signed = Object.entries(record).filter(([field]) => field !== "signature" && !Object.hasOwn(CHOSEN, field));
  return Buffer.from(canonical(Object.fromEntries(signed)));
}

export function refuseUnknown(rest: object): void {
  const [unknown] = Object.keys(rest);
  if (unknown !== undefined) throw new TypeError(`there is no option ${unknown}`);
}

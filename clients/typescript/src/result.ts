/** What an operation gives back. */

import type { Artifact, Envelope } from "./shape.js";
import { decode } from "./wire.js";

/** What stopped a program, and what to change. */
export interface Hint {
  text: string;
  /** Read from the program's own output, which may lie, and not from the evidence. */
  guess: boolean;
}

/** A piece of output, provisional until the result verifies. It may end within a line. */
export interface Chunk {
  stream: "stdout" | "stderr";
  data: Buffer;
}

export class Result {
  readonly id: string;
  readonly status: Envelope["status"];
  readonly reason: string | null;
  readonly message: string | null;
  readonly exitCode: number | null;
  readonly signal: number | null;
  /** As text, with U+FFFD for what is not UTF-8. Empty if the stream was delivered another way. */
  readonly stdout: string;
  readonly stderr: string;
  readonly artifacts: Artifact[];
  readonly hints: Hint[] = [];
  readonly #raw: Envelope;

  constructor(raw: Envelope) {
    this.#raw = raw;
    ({ id: this.id, status: this.status, reason: this.reason, message: this.message } = raw);
    ({ exitCode: this.exitCode, signal: this.signal, artifacts: this.artifacts } = raw);
    this.stdout = this.stdoutData.toString();
    this.stderr = this.stderrData.toString();
  }

  /** The whole envelope, with limits and usage. Keep this as evidence. */
  get raw(): Envelope {
    return this.#raw;
  }

  get stdoutData(): Buffer {
    return decode(this.#raw.stdout ?? "", this.#raw.stdoutEncoding) ?? Buffer.alloc(0);
  }

  get stderrData(): Buffer {
    return decode(this.#raw.stderr ?? "", this.#raw.stderrEncoding) ?? Buffer.alloc(0);
  }

  /** How it ended, and then a line for each hint. */
  toString(): string {
    let ending: string = this.status;
    if (this.reason !== null && this.reason !== this.status) ending += ` (${this.reason})`;
    else if (this.status === "ok" && this.exitCode !== null) ending = `exit code ${this.exitCode}`;
    else if (this.status === "ok" && this.signal !== null) ending = `killed by signal ${this.signal}`;
    const hints = this.hints.map(({ text, guess }) => `${guess ? "guess" : "hint"}: ${text}`);
    return [this.message ? `${ending}: ${this.message}` : ending, ...hints].join("\n");
  }
}

/** What an operation gives back. */

import type { Artifact, Envelope } from "./shape.js";
import { decode } from "./wire.js";

const SHOWN_CHARACTERS = 2000;
// Controls but tab and newline, and the marks that break or reorder a line.
const STEERING = /(?![\t\n])[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;

function escaped(character: string): string {
  const hex = character.charCodeAt(0).toString(16);
  if (character === "\r") return "\\r";
  return hex.length > 2 ? `\\u${hex.padStart(4, "0")}` : `\\x${hex.padStart(2, "0")}`;
}

/** Indented, so that a program cannot pass its own line off as a hint. */
function shown(stream: string, text: string): string[] {
  if (!text) return [];
  const end = [...text.slice(-2 * SHOWN_CHARACTERS)].slice(-SHOWN_CHARACTERS).join("");
  const lines = end.replace(/\r?\n$/, "").split(/\r?\n/);
  return [end.length < text.length ? `${stream} (its end):` : `${stream}:`, ...lines.map((line) => `  ${line}`)];
}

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

  /** How it ended, a line for each hint, and the end of each stream. Safe for a terminal. */
  toString(): string {
    let ending: string = this.status;
    if (this.reason !== null && this.reason !== this.status) ending += ` (${this.reason})`;
    else if (this.status === "ok" && this.exitCode !== null) ending = `exit code ${this.exitCode}`;
    else if (this.status === "ok" && this.signal !== null) ending = `killed by signal ${this.signal}`;
    const hints = this.hints.map(({ text, guess }) => `${guess ? "guess" : "hint"}: ${text}`);
    const first = this.message ? `${ending}: ${this.message}` : ending;
    const output = [...shown("stdout", this.stdout), ...shown("stderr", this.stderr)];
    return [first, ...hints, ...output].join("\n").replace(STEERING, escaped);
  }
}

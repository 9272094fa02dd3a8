/** A verb of the sandbox's tool whose streams are data: they have no bound, and its exit code is an errno. */

import { createHash } from "node:crypto";
import { getSystemErrorMap } from "node:util";

import { checked, demand, SystemError } from "../errors.js";
import { STDERR_TAIL_BYTES } from "../hints.js";
import { inlineInput } from "../programs.js";
import { printable, Result } from "../result.js";
import { TOOL } from "../tool.js";
import { digest, finished, freshName, INLINE_MAX_BYTES } from "../wire.js";
import type { Channel } from "./channel.js";
import { Command } from "./command.js";
import { described, unlessEnded } from "./job.js";

export type Source = Uint8Array | AsyncIterable<Uint8Array>;

export class Pipe {
  #stderr = Buffer.alloc(0);

  private constructor(readonly command: Command, readonly path?: string) {}

  static async start(channel: Channel, verb: string[], stdin?: Uint8Array | "open"): Promise<Pipe> {
    const input = stdin === "open" ? { openStdin: true } : inlineInput(stdin);
    const request = { id: freshName("cmd"), argv: [TOOL, ...verb], piped: true, ...input };
    return new Pipe(await Command.start(channel, request), verb[0] === "connect" ? undefined : verb[1]);
  }

  /** The next piece of stdout, which is empty if stderr came. Nothing comes at the end, or the error of a failure. */
  async read(): Promise<Buffer | undefined> {
    const piece = await this.command.read();
    if (piece?.stream === "stdout") return piece.data;
    if (!piece) return void this.#conclude();
    this.#stderr = Buffer.concat([this.#stderr, piece.data]).subarray(-STDERR_TAIL_BYTES);
    return Buffer.alloc(0);
  }

  get said(): string {
    return this.#stderr.toString();
  }

  async drain(): Promise<void> {
    while (await this.read());
  }

  #conclude(): void {
    const { exitCode } = this.command.receipt;
    const [code] = (exitCode && getSystemErrorMap().get(-exitCode)) || ["EIO"];
    if (exitCode) throw new SystemError(code, -exitCode, printable(this.said.trim()), this.path);
    const result = checked(new Result(...described(this.command, { stdout: [], stderr: [this.#stderr] })));
    if (exitCode === null) throw new SystemError("EINTR", -4, String(result), this.path);
  }
}

/** What a verb prints, provisional until the loop has ended. */
export async function* output(channel: Channel, verb: string[]): AsyncGenerator<Buffer> {
  const pipe = await Pipe.start(channel, verb);
  try {
    for (let piece; (piece = await pipe.read()); ) if (piece.length) yield piece;
  } finally {
    pipe.command.leave();
  }
}

/** Gives a verb its input, and demands a receipt for just those bytes. */
export async function feed(channel: Channel, verb: string[], source: Source): Promise<void> {
  const isSmall = source instanceof Uint8Array && source.length <= INLINE_MAX_BYTES;
  const pipe = await Pipe.start(channel, verb, isSmall ? source : "open");
  const sent = isSmall ? await pipe.drain().then(() => digest(source)) : await stream(pipe, source);
  demand(pipe.command.receipt.stdinHash === sent, "content", "stdin", "is not the hash of what was sent");
}

async function stream(pipe: Pipe, source: Source): Promise<string> {
  const sent = createHash("sha256");
  async function* hashed() {
    for await (const piece of source instanceof Uint8Array ? [source] : source) {
      sent.update(piece);
      yield piece;
    }
  }
  try {
    await pipe.command.write(hashed(), { close: true }).catch(unlessEnded);
  } catch (error) {
    await pipe.command.control({ cancel: true }).catch(() => pipe.command.leave());
    // If the verb failed by itself, that is the cause.
    throw await pipe.drain().then(() => error, (own) => (own instanceof SystemError ? own : error));
  }
  await pipe.drain();
  return finished(sent);
}

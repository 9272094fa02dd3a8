/** A command as its caller sees it: output as it comes, input, signals, and a result. */

import { once, EventEmitter } from "node:events";
import { constants } from "node:os";
import { StringDecoder } from "node:string_decoder";

import { checked, isRefusal, WaitTimedOut } from "../errors.js";
import { explain, STDERR_TAIL_BYTES } from "../hints.js";
import { Result, type Chunk, type Hint, type Known } from "../result.js";
import type { Envelope, Receipt } from "../shape.js";
import type { SendOptions } from "../types.js";
import { CHOSEN, own, refuseUnknown, STREAMS, type Stream } from "../wire.js";
import type { Command } from "./command.js";

export type CommandResult = Result<Receipt>;

/** The arguments of a `Result` for an ended command. The opening has what a receipt lacks, such as the profile. */
export function described(command: Command, output: Record<Stream, Buffer[]>): [Envelope, Known, Receipt] {
  const { channel, receipt, request } = command;
  const { message, payload } = receipt;
  const extensions = { ...receipt.extensions, streamed: true };
  const whole = { ...channel.opening, ...receipt, ...CHOSEN, message, payload, extensions } as Envelope;
  const tail = Buffer.concat(output.stderr).subarray(-STDERR_TAIL_BYTES).toString();
  const bound = request?.outputMaxBytes === undefined ? "streamMaxBytes" : "outputMaxBytes";
  const named = (hint: Hint) => ({ ...hint, text: hint.text.replace("streamMaxBytes", bound) });
  return [whole, { output, hints: explain(whole, undefined, undefined, tail).map(named) }, receipt];
}

/**
 * A program in a live sandbox. Iterate for its output: the loop's end throws as `wait` would.
 *
 * Leaving a loop early ends nothing, and the next loop goes on from there.
 */
export class Job implements AsyncIterable<Chunk> {
  readonly id: string;
  readonly pid: number | undefined;
  readonly #command: Command;
  readonly #check: boolean | undefined;
  readonly #pieces: Pick<Chunk, "stream" | "data">[] = [];
  readonly #decoders = { stdout: new StringDecoder(), stderr: new StringDecoder() };
  readonly #events = new EventEmitter().setMaxListeners(0);
  readonly #ended: Promise<CommandResult>;
  #hasEnded = false;
  #given = 0;
  #writes: Promise<unknown> = Promise.resolve();

  /** @internal */
  constructor(command: Command, { check, signal }: SendOptions = {}, input?: Uint8Array) {
    [this.#command, this.#check, this.id, this.pid] = [command, check, command.id, command.pid];
    this.#ended = this.#collect(signal, input);
    // `wait` and `read` report it.
    this.#ended.catch(() => undefined);
  }

  /** Resolves once the program's pipe has taken it. Writes keep their order. */
  write(data: string | Uint8Array): Promise<void> {
    const bytes = Buffer.from(data);
    return this.#inOrder(() => this.#command.write(bytes));
  }

  /** On a terminal this is Ctrl-D. */
  closeStdin(): Promise<void> {
    return this.#inOrder(() => this.#command.write(Buffer.alloc(0), { close: true }).catch(unlessEnded));
  }

  resize(rows: number, columns: number): Promise<void> {
    return this.#command.control({ resize: { rows, columns } });
  }

  async signal(signal: number | NodeJS.Signals): Promise<void> {
    const number = typeof signal === "string" ? own<number>(constants.signals, signal) : signal;
    if (number === undefined) throw new TypeError(`there is no signal ${signal}`);
    await this.#command.control({ signal: number });
  }

  /** Kills it and all that it started. */
  cancel(): Promise<void> {
    return this.#command.control({ cancel: true });
  }

  /** The result has all of the output, read or not. After `timeoutMs` it throws `WaitTimedOut`, and the job runs on. */
  async wait(options: { check?: boolean; timeoutMs?: number } = {}): Promise<CommandResult> {
    const { check = this.#check, timeoutMs, ...unknown } = options;
    refuseUnknown(unknown);
    let timer: NodeJS.Timeout | undefined;
    const late = new Promise<never>((_, reject) => {
      const giveUp = () => reject(new WaitTimedOut(`the job still runs after ${timeoutMs} ms`));
      if (timeoutMs !== undefined) timer = setTimeout(giveUp, Math.min(timeoutMs, 2 ** 31 - 1));
    });
    return checked(await Promise.race([this.#ended, late]).finally(() => clearTimeout(timer)), check);
  }

  /** The next piece of output, or nothing at the end. */
  async read(): Promise<Chunk | undefined> {
    while (this.#given === this.#pieces.length && !this.#hasEnded) await once(this.#events, "change");
    const piece = this.#pieces[this.#given];
    if (piece) {
      this.#given += 1;
      return { ...piece, text: this.#decoders[piece.stream].write(piece.data) };
    }
    await this.#ended;
    for (const stream of STREAMS) {
      const unfinished = this.#decoders[stream].end();
      if (unfinished) return { stream, data: Buffer.alloc(0), text: unfinished };
    }
    return undefined;
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Chunk> {
    for (let chunk; (chunk = await this.read()); ) yield chunk;
    await this.wait();
  }

  #inOrder(step: () => Promise<void>): Promise<void> {
    const done = this.#writes.then(step);
    this.#writes = done.catch(() => undefined);
    return done;
  }

  async #collect(signal?: AbortSignal, input?: Uint8Array): Promise<CommandResult> {
    const cancel = () => void this.cancel().catch(() => undefined);
    if (signal?.aborted) cancel();
    signal?.addEventListener("abort", cancel, { once: true });
    const fed = input && this.#command.write(input, { offset: 0, close: true }).catch(unlessEnded);
    // Without its input it would wait for ever.
    fed?.catch(cancel);
    try {
      for (let piece; (piece = await this.#command.read()); this.#events.emit("change")) this.#pieces.push(piece);
      if (this.#command.receipt.status === "cancelled") await fed;
      const of = (name: Stream) => this.#pieces.flatMap(({ stream, data }) => (stream === name ? [data] : []));
      return new Result(...described(this.#command, { stdout: of("stdout"), stderr: of("stderr") }));
    } finally {
      signal?.removeEventListener("abort", cancel);
      this.#hasEnded = true;
      this.#events.emit("change");
    }
  }
}

/** A program need not read all of its input. */
export function unlessEnded(error: unknown): void {
  if (!isRefusal(error, "command_ended", "sandbox_ended")) throw error;
}

/** A connection to a port on a live sandbox's loopback. */

import { Duplex } from "node:stream";

import { isRefusal, SystemError } from "../errors.js";
import type { Channel } from "./channel.js";
import { unlessEnded } from "./job.js";
import { Pipe } from "./pipe.js";

type Done = (error?: Error | null) => void;

/** It has what `node:http` and WebSocket libraries ask of a socket, so `createConnection` can return it. */
export class Connection extends Duplex {
  readonly #pipe: Pipe;
  #sent = 0;
  #idle: NodeJS.Timeout | undefined;
  #isReading = false;

  private constructor(pipe: Pipe) {
    super({ allowHalfOpen: false });
    this.#pipe = pipe;
  }

  /** @internal */
  static async open(channel: Channel, port: number): Promise<Connection> {
    if (!Number.isInteger(port) || port < 1 || port > 65535) throw new RangeError(`${port} is not a port`);
    const connection = new Connection(await Pipe.start(channel, ["connect", String(port)], "open"));
    // A server's greeting may overtake that word.
    for (let piece; !connection.#pipe.said.startsWith("connected\n") && (piece = await connection.#pipe.read()); ) {
      if (piece.length) connection.push(piece);
    }
    return connection;
  }

  setTimeout(ms: number, onTimeout?: () => void): this {
    clearTimeout(this.#idle);
    this.#idle = ms > 0 ? setTimeout(() => this.emit("timeout"), ms).unref() : undefined;
    if (onTimeout) this[ms > 0 ? "once" : "off"]("timeout", onTimeout);
    return this;
  }

  // These tune a kernel's socket, and there is none here.
  readonly setNoDelay = () => this;
  readonly setKeepAlive = () => this;
  readonly ref = () => this;
  readonly unref = () => this;

  override _read(): void {
    if (!this.#isReading) this.#relay().catch((error) => this.destroy(error));
  }

  async #relay(): Promise<void> {
    this.#isReading = true;
    let piece;
    while ((piece = await this.#pipe.read())?.length === 0);
    this.#isReading = false;
    this.#idle?.refresh();
    this.push(piece ?? null);
  }

  override _writev(chunks: { chunk: Buffer }[], done: Done): void {
    const [data, offset] = [Buffer.concat(chunks.map(({ chunk }) => chunk)), this.#sent];
    this.#sent += data.length;
    this.#idle?.refresh();
    const closed = () => new SystemError("EPIPE", -32, "the connection is closed");
    this.#pipe.command.write(data, { offset }).then(
      () => done(),
      (error) => done(isRefusal(error, "command_ended") ? closed() : error),
    );
  }

  override _final(done: Done): void {
    if (this.readableEnded) return done();
    const closing = this.#pipe.command.write(Buffer.alloc(0), { offset: this.#sent, close: true });
    closing.catch(unlessEnded).then(() => done(), done);
  }

  override _destroy(error: Error | null, done: Done): void {
    clearTimeout(this.#idle);
    this.#pipe.command.leave();
    done(error);
  }
}

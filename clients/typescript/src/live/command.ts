/** One command on the wire: its lines across lost connections, its input, and its verified receipt. */

import { createHash } from "node:crypto";
import type { IncomingMessage } from "node:http";

import { demand, OperationCancelled, ProtocolError, TransportError } from "../errors.js";
import { objects, readObject, type Body } from "../http.js";
import { refusal } from "../service.js";
import type { Receipt } from "../shape.js";
import type { CommandRequest } from "../types.js";
import { checkedId, decodeChunk, finished, isObject, query, type Stream } from "../wire.js";
import type { Channel } from "./channel.js";
import { ask, insist, Retries } from "./retries.js";

/** A connection that lasted this long was cut for its silence, and not for a fault. */
const STEADY_MS = 5000;

export interface Piece {
  stream: Stream;
  data: Buffer;
}

export class Command {
  /** Missing if it could not start. */
  pid: number | undefined;
  readonly #route: string;
  readonly #hashes = { stdout: createHash("sha256"), stderr: createHash("sha256") };
  readonly #lines: AsyncGenerator<Record<string, unknown>>;
  #answer: IncomingMessage | undefined;
  #receipt: Receipt | undefined;

  private constructor(
    readonly channel: Channel,
    readonly id: string,
    readonly request?: CommandRequest,
    signal?: AbortSignal,
  ) {
    this.#route = `${channel.route}/commands/${checkedId("id", id)}`;
    this.#lines = this.#follow(signal);
  }

  /** Sends a request, or finds the command with an id. Resolves once it runs, or has failed to start. */
  static async start(channel: Channel, what: CommandRequest | string, signal?: AbortSignal): Promise<Command> {
    signal?.throwIfAborted();
    const command = typeof what === "string" ? new Command(channel, what) : new Command(channel, what.id, what, signal);
    const { value: line } = await command.#lines.next();
    if (isObject(line.started)) command.pid = Number(line.started.pid);
    else await command.#finish(line);
    return command;
  }

  /** There once `read` has come to the end. */
  get receipt(): Receipt {
    if (!this.#receipt) throw new ProtocolError("the command's output was left before its receipt");
    return this.#receipt;
  }

  /** The next piece, or nothing at the end. Pieces are provisional until then. */
  async read(): Promise<Piece | undefined> {
    if (this.#receipt) return undefined;
    try {
      const { value: line = {} } = await this.#lines.next();
      if (!("stream" in line)) return void (await this.#finish(line));
      const piece = decodeChunk(line);
      this.#hashes[piece.stream].update(piece.data);
      return piece;
    } catch (error) {
      this.leave();
      throw error;
    }
  }

  /** Stops reading, which cancels a piped command. */
  leave(): void {
    this.#answer?.destroy();
  }

  /** With `offset`, which only its one writer can know, a lost connection is made up for. */
  async write(data: Body, { offset, close }: { offset?: number; close?: boolean } = {}): Promise<void> {
    const route = `${this.#route}/stdin${query({ offset, close: close ? "true" : undefined })}`;
    if (offset !== undefined) await insist(this.channel.service, "POST", route, data);
    else await readObject(await ask(this.channel.service, "POST", route, data));
  }

  async control(what: { signal: number } | { resize: CommandRequest["terminal"] } | { cancel: true }): Promise<void> {
    const request = [this.channel.service, "POST", `${this.#route}/control`, JSON.stringify(what)] as const;
    // A second signal would be another event.
    await ("signal" in what ? readObject(await ask(...request)) : insist(...request));
  }

  async #finish(line: Record<string, unknown>): Promise<void> {
    // Reading to the end lets the connection be used again.
    const isLast = (await this.#lines.next()).done;
    if (!("receipt" in line) || !isLast) throw new ProtocolError("a command's lines do not end with its receipt");
    const received = { stdout: finished(this.#hashes.stdout), stderr: finished(this.#hashes.stderr) };
    const receipt = await this.channel.accept(line.receipt, this.request, received);
    demand(receipt.id === this.id, "dispatch", "id", "is not this command's");
    this.#receipt = receipt;
  }

  async *#follow(signal?: AbortSignal): AsyncGenerator<Record<string, unknown>> {
    const { channel: { service, route }, request } = this;
    for (let retries = new Retries(service), count = 0, isWhole = false, began = Infinity; ; began = Infinity) {
      try {
        this.#answer = await (request && count === 0
          ? ask(service, "POST", `${route}/commands`, JSON.stringify(request))
          : ask(service, "GET", `${this.#route}?from=${count}`));
        began = performance.now();
        for await (const line of objects(this.#answer, true)) {
          if ("error" in line) throw refusal(line);
          [count, isWhole] = [count + 1, "receipt" in line];
          retries.noteProgress();
          yield line;
        }
        if (isWhole) return;
        throw new TransportError("a command's output ended without its receipt");
      } catch (error) {
        if (isWhole) return;
        if (performance.now() - began > STEADY_MS) retries.noteProgress();
        await retries.after(error, !request?.piped);
        const isWaiting = count === 0 && !(error instanceof TransportError);
        if (isWaiting && signal?.aborted) throw new OperationCancelled("cancelled: it was still waiting for its turn");
      }
    }
  }
}

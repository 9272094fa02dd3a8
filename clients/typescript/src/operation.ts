/** One dispatch on its way: its turn, its output, then its verified result. */

import { createHash } from "node:crypto";
import type { IncomingMessage } from "node:http";
import { StringDecoder } from "node:string_decoder";

import * as errors from "./errors.js";
import { explain, mentionsRefusal, STDERR_TAIL_BYTES } from "./hints.js";
import { objects, SENDING_JSON } from "./http.js";
import type { Names } from "./programs.js";
import { inlineOutput, Result, type Chunk, type Hint } from "./result.js";
import { refusal, type Service } from "./service.js";
import type { Envelope } from "./shape.js";
import { Store } from "./store.js";
import type { CancelState, Dispatch, SendOptions } from "./types.js";
import { checkedId, decodeChunk, finished, overflowPath, own, STREAMS, type Stream } from "./wire.js";

const NDJSON = "application/x-ndjson";

interface Sending extends SendOptions {
  streamed: boolean;
  /** The caller holds the dispatch, and so may send it again. */
  repeatable: boolean;
}

export const keyOf = ({ orgId, runId }: Names, id: string) => `${orgId}/${runId}/${id}`;

export async function cancel(service: Service, { orgId, runId }: Names, id: string): Promise<CancelState> {
  const [route, scope] = [`ops/${checkedId("id", id)}/cancel`, JSON.stringify({ orgId, runId })];
  for (const [waiting, key] of service.waiting) if (key === keyOf({ orgId, runId }, id)) waiting.abort();
  return (await service.call<{ state: CancelState }>("POST", route, SENDING_JSON, scope)).state;
}

/** The rest of a stream, which is in the run. If it is no longer there, `hints` gets one that says so. */
async function* overflow(service: Service, raw: Envelope, stream: Stream, hints: Hint[]): AsyncGenerator<Buffer> {
  const rest = raw.artifacts.find(({ path }) => path === overflowPath(raw.id, stream));
  try {
    if (rest) yield* new Store(service, raw).stream(rest);
  } catch (error) {
    if (!(error instanceof errors.RequestRefused) || error.code !== "not_found") throw error;
    const why = "an earlier answer took them from the run, or they were deleted";
    hints.push({ text: `the last ${rest?.bytes} bytes of ${stream} are missing: ${why}`, guess: false });
  }
}

/** A verified result that somebody else's dispatch asked for, so nothing is deleted. */
export async function wholeResult(service: Service, raw: Envelope): Promise<Result> {
  const hints: Hint[] = [];
  const output = { stdout: [inlineOutput(raw, "stdout")], stderr: [inlineOutput(raw, "stderr")] };
  for (const stream of STREAMS.filter((name) => raw[name] !== null)) {
    for await (const piece of overflow(service, raw, stream, hints)) output[stream].push(piece);
  }
  return new Result(raw, { output, hints: [...hints, ...explain(raw)] });
}

/** A running program. Iterate for its output; the loop's end throws as `run` would, and leaving it early cancels. */
export class Operation implements AsyncIterable<Chunk> {
  readonly id: string;
  readonly #service: Service;
  readonly #sent: Dispatch;
  readonly #sending: Sending;
  readonly #chunks: AsyncGenerator<Chunk>;
  readonly #hashes = { stdout: createHash("sha256"), stderr: createHash("sha256") };
  readonly #decoders = { stdout: new StringDecoder(), stderr: new StringDecoder() };
  readonly #kept: Record<Stream, Buffer[]> = { stdout: [], stderr: [] };
  #stderrTail = Buffer.alloc(0);
  #anyArrived = false;
  #answered = false;
  #result: Result | undefined;
  #failure: unknown;

  private constructor(service: Service, body: string, sending: Sending) {
    this.#service = service;
    this.#sent = JSON.parse(body);
    this.#sending = sending;
    this.id = this.#sent.id;
    const answer = this.#send(body);
    // The first read reports it.
    answer.catch(() => undefined);
    const onAbort = () => void this.cancel().catch(() => undefined);
    sending.signal?.addEventListener("abort", onAbort, { once: true });
    this.#chunks = this.#follow(answer, () => sending.signal?.removeEventListener("abort", onAbort));
  }

  /** @internal */
  static async start(service: Service, dispatch: Dispatch, sending: Sending) {
    await service.verifier();
    sending.signal?.throwIfAborted();
    return new Operation(service, JSON.stringify(dispatch), sending);
  }

  [Symbol.asyncIterator](): AsyncIterator<Chunk> {
    return this.#chunks;
  }

  /** Waits for the end, and drops output that was not read. */
  async result(): Promise<Result> {
    while (!(await this.#chunks.next()).done);
    if (this.#failure) throw this.#failure;
    if (!this.#result) throw new errors.OperationCancelled("cancelled: its output was left before the end");
    return this.#result;
  }

  cancel(): Promise<CancelState> {
    return cancel(this.#service, this.#sent, this.id);
  }

  async #send(body: string): Promise<IncomingMessage> {
    const headers = this.#sending.streamed ? { ...SENDING_JSON, accept: NDJSON } : SENDING_JSON;
    try {
      return await this.#service.sendInTurn("ops", headers, body, keyOf(this.#sent, this.id));
    } catch (error) {
      // Nothing was accepted, so there is nothing to cancel.
      this.#answered = error instanceof errors.RequestRefused || error instanceof errors.OperationError;
      throw error;
    }
  }

  async *#follow(answer: Promise<IncomingMessage>, release: () => void): AsyncGenerator<Chunk> {
    try {
      const unverified = yield* this.#read(await answer);
      const received = { stdout: finished(this.#hashes.stdout), stderr: finished(this.#hashes.stderr) };
      const raw = await this.#service.verify(unverified, this.#sent, received);
      const missing: Hint[] = [];
      for (const stream of STREAMS) {
        if (!this.#anyArrived) yield* this.#deliver(stream, inlineOutput(raw, stream));
        for await (const piece of overflow(this.#service, raw, stream, missing)) yield* this.#deliver(stream, piece);
        const unfinished = this.#decoders[stream].end();
        if (unfinished) yield { stream, data: Buffer.alloc(0), text: unfinished };
      }
      this.#result = await this.#conclude(raw, missing);
      errors.checked(this.#result, this.#sending.check);
    } catch (error) {
      throw (this.#failure = error);
    } finally {
      release();
      // After a lost connection it runs on, and the same dispatch can be sent again.
      const lost = this.#failure instanceof errors.TransportError;
      if (!this.#answered && !lost) await this.cancel().catch(() => undefined);
    }
  }

  /** Yields the output, and returns the result as it arrived. */
  async *#read(answer: IncomingMessage): AsyncGenerator<Chunk, unknown> {
    const streamed = answer.headers["content-type"]?.startsWith(NDJSON) ?? false;
    let last: Record<string, unknown> | undefined;
    for await (const message of objects(answer, streamed)) {
      if (last) throw new errors.ProtocolError("the stream goes on after its result");
      if (streamed && "stream" in message) yield* this.#takeLine(message);
      else last = message;
    }
    if (!last) throw new errors.TransportError(`HTTP ${answer.statusCode} ended without a result`);
    this.#answered = true;
    const raw = !streamed && answer.statusCode === 200 ? last : last.result;
    if (raw == null) throw refusal(last, answer.statusCode);
    return raw;
  }

  #takeLine(line: Record<string, unknown>): Chunk[] {
    const { stream, data } = decodeChunk(line);
    this.#anyArrived = true;
    this.#hashes[stream].update(data);
    return this.#deliver(stream, data);
  }

  #deliver(stream: Stream, data: Buffer): Chunk[] {
    if (stream === "stderr") this.#stderrTail = Buffer.concat([this.#stderrTail, data]).subarray(-STDERR_TAIL_BYTES);
    if (this.#sending.streamed) return data.length ? [{ stream, data, text: this.#decoders[stream].write(data) }] : [];
    this.#kept[stream].push(data);
    return [];
  }

  async #conclude(raw: Envelope, missing: Hint[]): Promise<Result> {
    const fetched = raw.artifacts.filter(({ path }) => STREAMS.some((name) => path === overflowPath(raw.id, name)));
    const routes = fetched.map((rest) => new Store(this.#service, raw).routeOf(rest));
    await this.#service.discard(routes, this.#sending.repeatable);
    const tail = this.#stderrTail.toString();
    const profiles = mentionsRefusal(tail) ? await this.#service.profiles().catch(() => undefined) : undefined;
    const hints = [...missing, ...explain(raw, this.#sent, profiles && own(profiles, raw.profile), tail)];
    return new Result(raw, { output: this.#kept, hints, sent: this.#sent });
  }
}

/** One dispatch on its way: its output, then its verified result. */

import { createHash } from "node:crypto";
import type { IncomingMessage } from "node:http";

import * as errors from "./errors.js";
import { explain, REFUSED, STDERR_TAIL_BYTES } from "./hints.js";
import { objects } from "./http.js";
import type { Names } from "./programs.js";
import { Result, type Chunk } from "./result.js";
import { refusal, type Service } from "./service.js";
import type { CancelState, Dispatch, SendOptions } from "./types.js";
import { checkedId, decode, finished, own } from "./wire.js";

const NDJSON = "application/x-ndjson";
const SENDING_JSON = { "content-type": "application/json" };
const BY_STATUS = {
  denied: errors.OperationDenied,
  timeout: errors.OperationTimedOut,
  cancelled: errors.OperationCancelled,
  error: errors.OperationFailed,
};

export async function cancel(service: Service, { orgId, runId }: Names, id: string): Promise<CancelState> {
  const [route, scope] = [`ops/${checkedId("id", id)}/cancel`, JSON.stringify({ orgId, runId })];
  return (await service.call<{ state: CancelState }>("POST", route, SENDING_JSON, scope)).state;
}

/** A running program. Iterate for its output; the loop's end throws as `run` would, and leaving it early cancels. */
export class Operation implements AsyncIterable<Chunk> {
  readonly id: string;
  readonly #service: Service;
  readonly #sent: Dispatch;
  readonly #chunks: AsyncGenerator<Chunk>;
  readonly #hashes = { stdout: createHash("sha256"), stderr: createHash("sha256") };
  #stderrTail = Buffer.alloc(0);
  #anyArrived = false;
  #answered = false;
  #result: Result | undefined;
  #failure: unknown;

  private constructor(service: Service, body: string, streamed: boolean, { check = true, signal }: SendOptions) {
    this.#service = service;
    this.#sent = JSON.parse(body);
    this.id = this.#sent.id;
    const answer = service.send("POST", "ops", streamed ? { ...SENDING_JSON, accept: NDJSON } : SENDING_JSON, body);
    // The first read reports it.
    answer.catch(() => undefined);
    const onAbort = () => void this.cancel().catch(() => undefined);
    signal?.addEventListener("abort", onAbort, { once: true });
    this.#chunks = this.#follow(answer, check, () => signal?.removeEventListener("abort", onAbort));
  }

  /** @internal */
  static async start(service: Service, dispatch: Dispatch, streamed: boolean, options: SendOptions) {
    await service.verifier();
    options.signal?.throwIfAborted();
    return new Operation(service, JSON.stringify(dispatch), streamed, options);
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

  async *#follow(answer: Promise<IncomingMessage>, check: boolean, release: () => void): AsyncGenerator<Chunk> {
    try {
      const result = await this.#conclude(yield* this.#read(await answer));
      this.#result = result;
      // The repeat of a dispatch that was first answered inline has its output in the result.
      for (const stream of this.#anyArrived ? [] : (["stdout", "stderr"] as const)) {
        if (result[stream]) yield { stream, data: result[`${stream}Data`] };
      }
      if (check && result.status !== "ok") throw new BY_STATUS[result.status](String(result), result);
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
      if (streamed && "stream" in message) yield this.#takeChunk(message);
      else last = message;
    }
    if (!last) throw new errors.TransportError(`HTTP ${answer.statusCode} ended without a result`);
    this.#answered = true;
    const raw = !streamed && answer.statusCode === 200 ? last : last.result;
    if (raw == null) throw refusal(last, answer.statusCode);
    return raw;
  }

  #takeChunk({ stream, data: text, encoding }: Record<string, unknown>): Chunk {
    const data = typeof text === "string" && decode(text, encoding);
    if (!data || (stream !== "stdout" && stream !== "stderr")) {
      throw new errors.ProtocolError("a line of the stream is malformed");
    }
    this.#anyArrived = true;
    this.#hashes[stream].update(data);
    if (stream === "stderr") this.#stderrTail = Buffer.concat([this.#stderrTail, data]).subarray(-STDERR_TAIL_BYTES);
    return { stream, data };
  }

  async #conclude(unverified: unknown): Promise<Result> {
    const received = { stdout: finished(this.#hashes.stdout), stderr: finished(this.#hashes.stderr) };
    const raw = await this.#service.verify(unverified, this.#sent, received);
    const result = new Result(raw);
    const tail = (result.stderr ? result.stderrData : this.#stderrTail).subarray(-STDERR_TAIL_BYTES).toString();
    const profiles = REFUSED.test(tail) ? await this.#service.profiles().catch(() => undefined) : undefined;
    result.hints.push(...explain(raw, this.#sent, profiles && own(profiles, raw.profile), tail));
    return result;
  }
}

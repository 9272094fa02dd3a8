/** HTTP/1.1 with keep-alive to one endpoint. No redirect, no proxy, and no request sent twice. */

import http, { type IncomingMessage, type OutgoingHttpHeaders } from "node:http";
import https from "node:https";
import { Readable } from "node:stream";

import { ProtocolError, SetupError, TransportError } from "./errors.js";
import type { ClientOptions } from "./types.js";
import { isObject } from "./wire.js";

/** The longest string that Node can make. */
const ANSWER_MAX_BYTES = 2 ** 29 - 24;
/** Below the servers' default of ten seconds, so that a request does not meet a closing connection. */
const IDLE_MS = 4000;
const NOT_CONNECTED = /^(connect|getaddrinfo)$/;

export const SENDING_JSON = { "content-type": "application/json" };

export type Body = string | Uint8Array | AsyncIterable<Uint8Array>;

function readUrl(text: string): URL {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (!url || !/^https?:$/.test(url.protocol)) throw new SetupError("the URL must have the form http[s]://HOST[:PORT]");
  if (url.username || url.password || url.search) {
    throw new SetupError("the URL must hold no credentials and no query; give `token`");
  }
  return url;
}

export class Transport {
  readonly name: string;
  readonly #send: typeof http.request;
  readonly #agent: http.Agent;
  readonly #target: https.RequestOptions;
  readonly #prefix: string = "";
  readonly #headers: OutgoingHttpHeaders = {};

  constructor(socketPath: string, { url: text, token, ca }: ClientOptions) {
    const url = text === undefined ? undefined : readUrl(text);
    const scheme = url?.protocol === "https:" ? https : http;
    this.#send = scheme.request;
    this.#agent = new scheme.Agent({ keepAlive: true, timeout: IDLE_MS });
    this.#target = { socketPath };
    this.name = socketPath;
    if (url) {
      const port = url.port || (scheme === https ? 443 : 80);
      this.#target = { hostname: url.hostname.replace(/^\[|\]$/g, ""), port, ca };
      this.#prefix = url.pathname.replace(/\/+$/, "");
      this.name = `${url.protocol}//${url.hostname}:${port}${this.#prefix}`;
    }
    if (token !== undefined) {
      if (!/^[!-~]+$/.test(token.trim())) throw new SetupError("the token must be one word of printable ASCII");
      this.#headers.authorization = `Bearer ${token.trim()}`;
    }
  }

  /** Resolves when the answer's head has arrived. */
  send(method: string, route: string, more: OutgoingHttpHeaders, body: Body): Promise<IncomingMessage> {
    return new Promise((resolve, reject) => {
      const [path, headers] = [this.#prefix + route, { ...this.#headers, ...more }];
      const request = this.#send({ ...this.#target, agent: this.#agent, method, path, headers }, resolve);
      request.on("error", ({ syscall, message, code }: NodeJS.ErrnoException) => {
        const sent = !NOT_CONNECTED.test(syscall ?? "") && code !== "ECONNREFUSED";
        const what = sent ? "no answer from" : "cannot connect to";
        reject(new TransportError(`${what} ${this.name}: ${message || code}`, sent));
      });
      if (typeof body === "string" || body instanceof Uint8Array) return void request.end(body);
      const source = Readable.from(body, { objectMode: false });
      source.on("error", (error) => {
        reject(error);
        request.destroy();
      });
      // A refusal can come before the upload's end, which is then not worth sending.
      request.on("response", (answer) => answer.on("end", () => request.writableEnded || request.destroy()));
      request.on("close", () => source.destroy());
      source.pipe(request);
    });
  }

  close(): void {
    this.#agent.destroy();
  }
}

export async function* pieces(answer: IncomingMessage): AsyncGenerator<Buffer> {
  const iterator: AsyncIterator<Buffer> = answer[Symbol.asyncIterator]();
  const broken = (error: Error) => Promise.reject(new TransportError(`the answer broke off: ${error.message}`));
  try {
    for (let next; !(next = await iterator.next().catch(broken)).done; ) yield next.value;
  } finally {
    await iterator.return?.();
  }
}

/** The answer as one JSON object, or with `byLine` as one for each line. It holds no more than one. */
export async function* objects(answer: IncomingMessage, byLine: boolean): AsyncGenerator<Record<string, unknown>> {
  let [held, size]: [Buffer[], number] = [[], 0];
  function* take() {
    const text = Buffer.concat(held).toString();
    [held, size] = [[], 0];
    if (text.trim()) yield parseObject(text, answer.statusCode);
  }
  for await (let piece of pieces(answer)) {
    for (let end; byLine && (end = piece.indexOf("\n")) >= 0; piece = piece.subarray(end + 1)) {
      held.push(piece.subarray(0, end));
      yield* take();
    }
    held.push(piece);
    if ((size += piece.length) > ANSWER_MAX_BYTES) throw new TransportError("the answer is too long");
  }
  yield* take();
}

export async function readObject(answer: IncomingMessage): Promise<Record<string, unknown>> {
  for await (const object of objects(answer, false)) return object;
  return {};
}

function parseObject(text: string, status?: number): Record<string, unknown> {
  try {
    const value: unknown = JSON.parse(text);
    if (isObject(value)) return value;
  } catch {
    // Reported below, without quoting it.
  }
  throw new ProtocolError(`HTTP ${status}, and not a JSON object`);
}

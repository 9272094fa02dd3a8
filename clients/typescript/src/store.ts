/** One file of a run's artifacts or state. A transfer holds one piece in memory, and is checked by its hash. */

import { createHash } from "node:crypto";
import type { IncomingMessage } from "node:http";

import { ProtocolError, RequestRefused } from "./errors.js";
import { pieces, type Body } from "./http.js";
import type { Names } from "./programs.js";
import type { Service } from "./service.js";
import type { Artifact, Entry, Listing } from "./types.js";
import { finished, isArtifactPath, query, type Query } from "./wire.js";

type Source = Iterable<Uint8Array> | AsyncIterable<Uint8Array>;

export function pathOf(file: string | Entry): string {
  return typeof file === "string" ? file : file.path;
}

export class Store {
  readonly #route: string;

  constructor(
    readonly service: Service,
    { orgId, runId }: Names,
    readonly kind: "artifacts" | "state" = "artifacts",
    readonly expire: () => number | undefined = () => undefined,
  ) {
    this.#route = `runs/${orgId}/${runId}/${kind}`;
  }

  routeOf(file: string | Entry): string {
    if (!isArtifactPath(pathOf(file))) {
      const rule = "must be relative, without `.`, `..`, a doubled slash or a control character";
      throw new RequestRefused("invalid_request", `path: ${rule}`, "path");
    }
    return `${this.#route}/${pathOf(file).split("/").map(encodeURIComponent).join("/")}`;
  }

  /** Of `path` and all that is under it, or of everything. */
  async listing(path?: string): Promise<Listing> {
    const listed = await this.service.call<Partial<Listing>>("GET", this.#route + query({ path }));
    return { artifacts: [], nodes: [], skipped: [], ...listed };
  }

  async delete(file: string | Entry): Promise<void> {
    await this.service.call("DELETE", this.routeOf(file));
  }

  async put<T>(path: string, options: Query, body: Body, length?: number): Promise<T> {
    const route = this.routeOf(path) + query({ ...options, runExpireSeconds: this.expire() });
    return this.service.call<T>("PUT", route, length === undefined ? {} : { "content-length": length }, body);
  }

  async putFile(path: string, open: () => Source, length: number | undefined, options: Query): Promise<Artifact> {
    const sent = createHash("sha256");
    async function* hashed() {
      let count = 0;
      for await (const piece of open()) {
        if ((count += piece.length) > (length ?? Infinity)) break;
        sent.update(piece);
        yield piece;
      }
      if (count !== (length ?? count)) throw new Error(`the source of ${path} changed while it was read`);
    }
    const stored = await this.put<Artifact>(path, options, hashed(), length);
    if (stored.hash !== finished(sent)) throw new ProtocolError(`${path} was stored with another hash than was sent`);
    return stored;
  }

  /** Gives `use` a file's pieces, which are provisional until their end. A refusal comes before `use` is called. */
  async open<T>(file: string | Artifact, use: (pieces: AsyncIterable<Buffer>) => Promise<T>): Promise<T> {
    const answer = await this.service.expect("GET", this.routeOf(file));
    return use(checked(file, answer)).finally(() => answer.readableEnded || answer.destroy());
  }

  async *stream(file: string | Artifact): AsyncGenerator<Buffer> {
    yield* checked(file, await this.service.expect("GET", this.routeOf(file)));
  }
}

async function* checked(file: string | Artifact, answer: IncomingMessage): AsyncGenerator<Buffer> {
  const received = createHash("sha256");
  for await (const piece of pieces(answer)) {
    received.update(piece);
    yield piece;
  }
  const expected = typeof file === "string" ? answer.headers.etag?.replaceAll('"', "") : file.hash;
  if (expected?.startsWith("sha256:") && expected !== finished(received)) {
    throw new ProtocolError(`${pathOf(file)} does not have the expected hash`);
  }
}

/** A run's artifacts or state. A transfer holds one piece in memory, and is checked by its hash. */

import { createHash } from "node:crypto";
import { createReadStream, createWriteStream } from "node:fs";
import { mkdir, rename, rm, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";

import { ProtocolError, RequestRefused } from "./errors.js";
import { pieces } from "./http.js";
import type { Service } from "./service.js";
import type { Artifact } from "./shape.js";
import { finished, freshName, isArtifactPath } from "./wire.js";

type Source = Iterable<Uint8Array> | AsyncIterable<Uint8Array>;

function pathOf(file: string | Artifact): string {
  return typeof file === "string" ? file : file.path;
}

/** Given an `Artifact` of a result in place of a path, a read must match its signed hash. */
export class Files {
  readonly #service: Service;
  readonly #route: string;

  /** @internal */
  constructor(service: Service, route: string) {
    this.#service = service;
    this.#route = route;
  }

  write(path: string, content: string | Uint8Array | AsyncIterable<Uint8Array>, { executable = false } = {}) {
    const data = typeof content === "string" ? Buffer.from(content) : content;
    const whole = data instanceof Uint8Array;
    return this.#put(path, () => (whole ? [data] : data), whole ? data.length : undefined, executable);
  }

  read(file: string | Artifact): Promise<Buffer> {
    return buffer(this.stream(file));
  }

  /** Stores a local file, by default under its own name. */
  async upload(source: string, path = basename(source)): Promise<Artifact> {
    // A pipe has no length, and a file of /proc claims to be empty.
    const { size, mode } = await stat(source);
    return this.#put(path, () => createReadStream(source), size || undefined, (mode & 0o100) !== 0);
  }

  /** Saves a file, by default here under its own name. A failure leaves `target` alone. */
  async download(file: string | Artifact, target = "."): Promise<void> {
    const found = await stat(target).catch(() => undefined);
    // A rename would replace /dev/null with a file.
    if (found && !found.isFile() && !found.isDirectory()) return pipeline(this.stream(file), createWriteStream(target));
    const place = found?.isDirectory() || target.endsWith("/") ? join(target, basename(pathOf(file))) : target;
    await mkdir(dirname(place), { recursive: true });
    const draft = join(dirname(place), freshName(".part"));
    const writer = createWriteStream(draft, { mode: typeof file !== "string" && file.executable ? 0o777 : 0o666 });
    const closed = new Promise<void>((done) => writer.on("close", done));
    try {
      await pipeline(this.stream(file), writer);
      await rename(draft, place);
    } catch (error) {
      const { code, errno, path } = error as NodeJS.ErrnoException;
      if (path !== draft) throw error;
      // The draft's name would mean nothing to the caller.
      throw Object.assign(new Error(`${code}: cannot write ${place}`), { code, errno, path: place });
    } finally {
      await closed;
      await rm(draft, { force: true });
    }
  }

  /** A file's pieces, provisional until the loop has ended. */
  async *stream(file: string | Artifact): AsyncGenerator<Buffer> {
    const [answer, received] = [await this.#service.expect("GET", this.#routeOf(file)), createHash("sha256")];
    for await (const piece of pieces(answer)) {
      received.update(piece);
      yield piece;
    }
    const expected = typeof file === "string" ? answer.headers.etag?.replaceAll('"', "") : file.hash;
    if (expected?.startsWith("sha256:") && expected !== finished(received)) {
      throw new ProtocolError(`${pathOf(file)} does not have the expected hash`);
    }
  }

  async delete(file: string | Artifact): Promise<void> {
    await this.#service.call("DELETE", this.#routeOf(file));
  }

  async list(): Promise<Artifact[]> {
    return (await this.#service.call<{ artifacts: Artifact[] }>("GET", this.#route)).artifacts;
  }

  async #put(path: string, open: () => Source, length: number | undefined, executable: boolean): Promise<Artifact> {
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
    const route = this.#routeOf(path) + (executable ? "?executable=true" : "");
    const headers = length === undefined ? {} : { "content-length": length };
    const stored = await this.#service.call<Artifact>("PUT", route, headers, hashed());
    if (stored.hash !== finished(sent)) throw new ProtocolError(`${path} was stored with another hash than was sent`);
    return stored;
  }

  #routeOf(file: string | Artifact): string {
    if (!isArtifactPath(pathOf(file))) {
      const rule = "must be relative, without `.`, `..`, a doubled slash or a control character";
      throw new RequestRefused("invalid_request", `path: ${rule}`, "path");
    }
    return `${this.#route}/${pathOf(file).split("/").map(encodeURIComponent).join("/")}`;
  }
}

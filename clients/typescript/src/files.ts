/** A run's artifacts or state. */

import { basename, resolve } from "node:path";
import { buffer } from "node:stream/consumers";

import { escapeText } from "./names.js";
import type { Store } from "./store.js";
import { download, remove, upload } from "./transfers.js";
import type { Artifact, Entry, Listing, Skipped } from "./types.js";

/** Given an `Artifact` of a result in place of a path, a read must match its signed hash. */
export class Files {
  readonly #store: Store;

  /** @internal */
  constructor(store: Store) {
    this.#store = store;
  }

  write(path: string, content: string | Uint8Array | AsyncIterable<Uint8Array>, { executable = false } = {}) {
    const data = typeof content === "string" ? Buffer.from(content) : content;
    const [source, length] = data instanceof Uint8Array ? [[data], data.length] : [data];
    return this.#store.putFile(path, () => source, length, executable ? { executable: "true" } : {});
  }

  read(file: string | Artifact): Promise<Buffer> {
    return buffer(this.stream(file));
  }

  /**
   * Stores a local file or folder as it is, by default under its own name.
   *
   * A folder's answer has the sum of its files' bytes, and one hash of their paths and hashes.
   */
  upload(source: string, path = escapeText(basename(resolve(source)))): Promise<Artifact> {
    return upload(this.#store, escapeText(source), path);
  }

  /**
   * Saves a file or a folder, by default here under its own name, and returns what it left out.
   *
   * A file is replaced only once all of it has arrived.
   */
  download(file: string | Entry, target = "."): Promise<Skipped[]> {
    return download(this.#store, file, escapeText(target || "."));
  }

  /** A file's pieces, provisional until the loop has ended. */
  stream(file: string | Artifact): AsyncGenerator<Buffer> {
    return this.#store.stream(file);
  }

  /** Removes a file, a link, or a folder with all that is in it. */
  delete(file: string | Entry): Promise<void> {
    return remove(this.#store, file);
  }

  /** The files, and also the folders and symlinks. */
  listing(): Promise<Listing> {
    return this.#store.listing();
  }

  async list(): Promise<Artifact[]> {
    return (await this.listing()).artifacts;
  }
}

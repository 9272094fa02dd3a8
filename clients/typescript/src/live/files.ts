/** The files that a live sandbox sees, moved with its own rights. */

import { createWriteStream } from "node:fs";
import * as fs from "node:fs/promises";
import { basename, dirname, posix, resolve } from "node:path";
import { buffer, text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";

import { ProtocolError, SystemError } from "../errors.js";
import * as folders from "../folders.js";
import { escapeName, escapeText, unescapeName as bytes } from "../names.js";
import { report, saveFile } from "../transfers.js";
import type { FileInfo, Skipped } from "../types.js";
import type { Channel } from "./channel.js";
import { feed, output, type Source } from "./pipe.js";

/** A path from a listing stays as it is, and a control character gets its escape. */
const spelt = (path: string) => escapeName(bytes(path));
const hasCode = (error: unknown, ...codes: string[]) => error instanceof SystemError && codes.includes(error.code);

/** A relative path starts at the sandbox's default folder. A failure is a `SystemError`. */
export class SandboxFiles {
  readonly #channel: Channel;

  /** @internal */
  constructor(channel: Channel) {
    this.#channel = channel;
  }

  read(path: string): Promise<Buffer> {
    return buffer(this.stream(path));
  }

  /** A file's pieces, provisional until the loop has ended. */
  stream(path: string): AsyncGenerator<Buffer> {
    return output(this.#channel, ["read", spelt(path)]);
  }

  /** Makes the folders on its way too. */
  write(path: string, content: string | Source, options: { mode?: number; executable?: boolean } = {}): Promise<void> {
    const { mode = options.executable ? 0o755 : undefined } = options;
    const verb = ["write", spelt(path), ...(mode === undefined ? [] : [mode.toString(8)])];
    return feed(this.#channel, verb, typeof content === "string" ? Buffer.from(content) : content);
  }

  /** What is in a folder, and in its folders down to `depth`. Links in it are not followed. */
  list(path = ".", { depth = 1 } = {}): Promise<FileInfo[]> {
    return this.#entries("list", spelt(path), String(Math.min(depth, 4096)));
  }

  async stat(path: string): Promise<FileInfo> {
    const [entry] = await this.#entries("stat", spelt(path));
    if (!entry) throw new ProtocolError("the sandbox said nothing of that path");
    return entry;
  }

  exists(path: string): Promise<boolean> {
    const absent = (error: unknown) => (hasCode(error, "ENOENT", "ENOTDIR") ? false : Promise.reject(error));
    return this.stat(path).then(() => true, absent);
  }

  /** With its parents. Returns whether it is new. */
  async mkdir(path: string): Promise<boolean> {
    try {
      await this.#do("mkdir", spelt(path));
      return true;
    } catch (error) {
      if (hasCode(error, "EEXIST") && (await this.#isFolder(path))) return false;
      throw error;
    }
  }

  /** Removes a file, a link, or a folder with all that is in it. */
  async remove(path: string): Promise<void> {
    await this.#do("remove", spelt(path));
  }

  async move(from: string, to: string): Promise<void> {
    await this.#do("move", spelt(from), spelt(to));
  }

  /** Copies a local file or folder to `path`, by default under its own name, and returns what it left out. */
  async upload(source: string, path = "./"): Promise<Skipped[]> {
    const place = path.endsWith("/") ? path + escapeText(basename(resolve(source))) : path;
    const facts = await fs.stat(source);
    if (facts.isDirectory()) {
      const [{ pack }, skipped] = [await import("./archive.js"), [] as Skipped[]];
      await feed(this.#channel, ["unpack", spelt(place), "--escaped"], pack(escapeText(source), skipped));
      return report(skipped);
    }
    // Opened first, so that an unreadable source replaces nothing.
    const file = await fs.open(source);
    const mode = facts.isFile() ? facts.mode & 0o777 : undefined;
    await this.write(place, file.createReadStream({ autoClose: false }), { mode }).finally(() => file.close());
    return [];
  }

  /**
   * Saves a file or a folder, by default here under its own name, and returns what it left out.
   *
   * A file is replaced only once all of it has arrived.
   */
  async download(path: string, target = "."): Promise<Skipped[]> {
    const entry = await this.stat(path);
    // The name is the caller's, never the sandbox's. One such as `..` means the folder's content.
    const name = posix.basename(spelt(path)).replace(/^\.{0,2}$/, ".");
    const { place, isInside, isDevice } = await folders.destination(name, escapeText(target || "."));
    if (entry.kind === "folder" || (entry.kind === "symlink" && (await this.#isFolder(path)))) {
      // An earlier download may have left a link of this name.
      if (isInside && name !== ".") await folders.makeFolders(dirname(place), [name]);
      else await fs.mkdir(bytes(place), { recursive: true });
      const { unpack } = await import("./archive.js");
      return unpack(output(this.#channel, ["pack", spelt(path), "--escaped"]), place);
    }
    if (isDevice) return pipeline(this.stream(path), createWriteStream(bytes(place))).then(() => []);
    await fs.mkdir(bytes(dirname(place)), { recursive: true });
    await saveFile(this.stream(path), place, entry.kind === "file" ? entry : path);
    return [];
  }

  /** Also through a link. */
  #isFolder(path: string): Promise<boolean> {
    return this.exists(`${path}/.`);
  }

  #do(...verb: string[]): Promise<string> {
    return text(output(this.#channel, verb));
  }

  async #entries(...verb: string[]): Promise<FileInfo[]> {
    const lines = (await this.#do(...verb)).split("\n").filter(Boolean);
    try {
      return lines.map((line) => JSON.parse(line));
    } catch {
      throw new ProtocolError("the sandbox's listing is malformed");
    }
  }
}

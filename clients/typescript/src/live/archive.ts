/** A local folder as a tar, and back. Names in it are escaped like the protocol's, and what arrives is hostile. */

import { constants, type BigIntStats } from "node:fs";
import * as fs from "node:fs/promises";
import { dirname, posix } from "node:path";
import { pipeline } from "node:stream/promises";

import * as tar from "tar-stream";

import { ProtocolError, SandboxError } from "../errors.js";
import * as folders from "../folders.js";
import { escapeName, unescapeName as bytes } from "../names.js";
import { leadsOut, report, saveFile } from "../transfers.js";
import type { Node, Skipped } from "../types.js";

const SECOND_NS = 1_000_000_000n;
const asWritable = (stream: unknown) => stream as NodeJS.WritableStream;

function attributes({ mode, mtimeNs }: BigIntStats) {
  const time = mtimeNs < 0n ? 0n : mtimeNs;
  const mtime = `${time / SECOND_NS}.${String(time % SECOND_NS).padStart(9, "0")}`;
  return { mode: Number(mode & 0o777n), mtime: new Date(Number(time / 1_000_000n)), pax: { mtime } };
}

function modifiedNs({ pax, mtime }: tar.Header): string {
  const [, seconds, fraction = ""] = /^(\d{1,11})(?:\.(\d+))?$/.exec((pax as { mtime?: string })?.mtime ?? "") ?? [];
  return seconds ? seconds + fraction.padEnd(9, "0").slice(0, 9) : `${Math.trunc(mtime.getTime()) || 0}000000`;
}

async function addEntry(archive: tar.Pack, name: string, source: Buffer, facts: BigIntStats): Promise<void> {
  const header = { name, ...attributes(facts) };
  if (facts.isFile()) {
    const file = await fs.open(source, constants.O_RDONLY | constants.O_NOFOLLOW);
    const content = file.createReadStream();
    return pipeline(content, asWritable(archive.entry({ ...header, type: "file", size: Number(facts.size) })));
  }
  const linkname = facts.isSymbolicLink() ? escapeName(await fs.readlink(source, "buffer")) : undefined;
  await new Promise<void>((resolve, reject) => {
    const type = linkname === undefined ? "directory" : "symlink";
    archive.entry({ ...header, type, linkname }, "", (error) => (error ? reject(error) : resolve()));
  });
}

/** Adds to `skipped` what a tar of it leaves out. */
export async function* pack(folder: string, skipped: Skipped[]): AsyncGenerator<Uint8Array> {
  const [archive, entries] = [tar.pack(), await folders.walk(folder)];
  const fill = async () => {
    for (const [name, facts] of entries) {
      const path = `${folder}/${name}`;
      const fits = facts.isFile() || facts.isDirectory() || facts.isSymbolicLink();
      if (fits) await addEntry(archive, name, bytes(path), facts);
      else skipped.push({ path, reason: "not_regular", message: "not uploaded: it is no file, folder or link" });
    }
  };
  fill().then(() => archive.finalize(), (error) => archive.destroy(error));
  yield* archive as unknown as AsyncIterable<Uint8Array>;
}

/** Merges a tar into the folder `root`, and returns what it left out. */
export async function unpack(pieces: AsyncIterable<Buffer>, root: string): Promise<Skipped[]> {
  const [archive, tree] = [tar.extract(), new Tree(root)];
  const fed = pipeline(pieces, asWritable(archive));
  fed.catch(() => undefined);
  try {
    for await (const entry of archive) {
      await tree.add(entry.header, entry as unknown as AsyncIterable<Buffer>);
      entry.resume();
    }
    await fed;
  } catch (error) {
    if (error instanceof SandboxError || (error as NodeJS.ErrnoException).errno !== undefined) throw error;
    throw new ProtocolError(`the folder's archive is malformed: ${(error as Error).message}`);
  }
  return report(await tree.finish());
}

/** No link is made before the last file, so no entry can be written through one. */
class Tree {
  readonly #folders = new Set<string>();
  readonly #nodes = new Map<string, Node>();
  readonly #skipped: Skipped[] = [];

  constructor(readonly root: string) {}

  async add(header: tar.Header, content: AsyncIterable<Buffer>): Promise<void> {
    const [name, { type, mode, linkname }] = [nameIn(header.name), header];
    const [path, kept] = [`${this.root}/${name}`, { mode, modifiedNs: modifiedNs(header) }];
    const folder = type === "directory" ? name : dirname(name);
    if (!this.#folders.has(folder)) await folders.makeFolders(this.root, [folder]);
    this.#folders.add(folder);
    if (type === "directory") {
      this.#nodes.set(name, { path, kind: "folder", ...kept });
    } else if (type === "symlink") {
      this.#nodes.set(name, { path, kind: "symlink", target: linkname ?? "", ...kept });
    } else if (await folders.isFolder(path)) {
      this.#skipped.push(conflict(path));
    } else if (type === "file") {
      await saveFile(content, path, kept);
    } else {
      this.#skipped.push({ path, reason: "not_regular", message: "not saved: it is no file, folder or link" });
    }
  }

  async finish(): Promise<Skipped[]> {
    const safe: [string, Node][] = [];
    for (const [name, node] of this.#nodes) {
      if (node.kind === "folder") safe.push([name, node]);
      else if (await folders.isFolder(node.path)) this.#skipped.push(conflict(node.path));
      else if (folders.staysInside(name, node.target ?? "")) safe.push([name, node]);
      else this.#skipped.push(leadsOut(node.path, node));
    }
    await folders.finishNodes(this.root, safe);
    return this.#skipped;
  }
}

const conflict = (path: string): Skipped => ({ path, reason: "conflict", message: "not saved: a folder has its name" });

function nameIn(text: string): string {
  const name = posix.normalize(escapeName(bytes(text))).replace(/(.)\/$/, "$1");
  return name === "." ? name : folders.localName(name);
}

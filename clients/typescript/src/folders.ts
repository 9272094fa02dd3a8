/**
 * Folders on the caller's machine. No link in one is followed, and none is made that leaves it.
 *
 * Local paths are escaped like the protocol's here, because a string cannot hold every name.
 */

import { constants, type BigIntStats } from "node:fs";
import * as fs from "node:fs/promises";
import { dirname, join } from "node:path";

import { ProtocolError } from "./errors.js";
import { escapeName, unescapeName as bytes } from "./names.js";
import type { Entry, Node } from "./types.js";
import { freshName, isArtifactPath } from "./wire.js";

export const isNode = (entry: Entry, kind?: Node["kind"]): entry is Node =>
  "kind" in entry && entry.kind === (kind ?? entry.kind);
export const lookAt = (place: string) => fs.lstat(bytes(place)).catch(() => undefined);
export const isFolder = async (place: string) => (await lookAt(place))?.isDirectory() ?? false;

/** All that is in it by relative name, each folder before its content. */
export async function walk(folder: string): Promise<[string, BigIntStats][]> {
  const [found, unread]: [[string, BigIntStats][], string[]] = [[], ["."]];
  for (const parent of unread) {
    for (const child of await fs.readdir(bytes(`${folder}/${parent}`), "buffer")) {
      const name = join(parent, escapeName(child));
      const facts = await fs.lstat(bytes(`${folder}/${name}`), { bigint: true });
      found.push([name, facts]);
      if (facts.isDirectory()) unread.push(name);
    }
  }
  return found;
}

/** The name in its one spelling, so that two names are equal if their bytes are. */
export function localName(path: string): string {
  if (!isArtifactPath(path)) throw new ProtocolError(`${JSON.stringify(path)} is not a relative, normal path`);
  return escapeName(bytes(path));
}

/** A `..` after a name is refused too, because that name may be a link itself. */
export function staysInside(link: string, target: string): boolean {
  const names = target.split("/").filter((name) => name !== "" && name !== ".");
  const ups = names.lastIndexOf("..") + 1;
  const onlyLeading = names.slice(0, ups).every((name) => name === "..");
  return /^[^/]/.test(target) && onlyLeading && ups < link.split("/").length;
}

/** `a` and `a/b` for `a/b`. */
function steps(name: string): string[] {
  return name === "." ? [] : name.split("/").map((_, index, names) => names.slice(0, index + 1).join("/"));
}

/** Whether saving an entry at `name` would replace something. */
export async function isTaken(root: string, name: string, byFolder: boolean): Promise<boolean> {
  for (const step of steps(name)) {
    const found = await lookAt(`${root}/${step}`);
    if (!found?.isDirectory()) return found !== undefined;
  }
  return !byFolder;
}

/** A file or a link that is in the way gives way, as it would to a file. */
export async function makeFolders(root: string, names: string[]): Promise<void> {
  await fs.mkdir(bytes(root), { recursive: true });
  for (const step of new Set(names.flatMap(steps))) {
    const [place, found] = [bytes(`${root}/${step}`), await lookAt(`${root}/${step}`)];
    if (found?.isDirectory()) {
      // An earlier download may have made it read-only.
      await fs.access(place, constants.W_OK | constants.X_OK).catch(() => fs.chmod(place, found.mode | 0o700));
    } else {
      if (found) await fs.unlink(place);
      await fs.mkdir(place);
    }
  }
}

/** Where a download of `name` goes: as with `cp`, inside a target that is a folder. */
export async function destination(name: string, target: string) {
  const named = await fs.stat(bytes(target)).catch(() => undefined);
  const isInside = named?.isDirectory() || target.endsWith("/");
  const place = isInside ? `${target.replace(/\/$/, "")}/${name}` : target;
  // A rename would replace /dev/null with a file. Only a link that the caller named is followed.
  const found = isInside ? await lookAt(place) : named;
  return { place, isInside, isDevice: found && !found.isFile() && !found.isDirectory() && !found.isSymbolicLink() };
}

export type Attributes = Pick<Entry, "mode" | "modifiedNs"> & { kind?: string };

export async function setAttributes(place: Buffer, entry: Attributes): Promise<void> {
  if (entry.mode != null && entry.kind !== "symlink") await fs.chmod(place, entry.mode & 0o777);
  if (entry.modifiedNs == null) return;
  // Node cuts a time to whole microseconds, so half of one keeps it from rounding down. It would
  // read a negative number as "now", and reads a string as it is.
  const microseconds = Number(BigInt(entry.modifiedNs) / 1000n);
  const time = String((microseconds + Math.sign(microseconds) / 2) / 1e6);
  await fs.lutimes(place, time, time);
}

/** What `make` makes beside `place` replaces it only if all goes well. */
export async function replace(place: string, make: (draft: Buffer) => Promise<void>): Promise<void> {
  const draft = bytes(`${dirname(place)}/${freshName(".part")}`);
  try {
    await make(draft);
    await fs.rename(draft, bytes(place));
  } catch (error) {
    await fs.unlink(draft).catch(() => undefined);
    const { code, errno } = error as NodeJS.ErrnoException;
    if (errno === undefined) throw error;
    // The draft's name would mean nothing to the caller.
    throw Object.assign(new Error(`${code}: cannot write ${place}`), { code, errno, path: place });
  }
}

/** Links come after all files, and a folder's time after all that would change it. */
export async function finishNodes(root: string, nodes: [string, Node][]): Promise<void> {
  for (const [name, node] of nodes.filter(([, { kind }]) => kind === "symlink")) {
    await replace(`${root}/${name}`, async (draft) => {
      await fs.symlink(bytes(node.target ?? ""), draft);
      await setAttributes(draft, node);
    });
  }
  const folders = nodes.filter(([, { kind }]) => kind === "folder");
  for (const [name, node] of folders.sort(([a], [b]) => steps(b).length - steps(a).length)) {
    await setAttributes(bytes(`${root}/${name}`), node);
  }
}

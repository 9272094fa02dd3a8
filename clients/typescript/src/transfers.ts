/** Uploads and downloads: a file, a folder as it is, or a result's outputs. Local paths are escaped here. */

import { constants, createWriteStream, type BigIntStats } from "node:fs";
import * as fs from "node:fs/promises";
import { basename, dirname } from "node:path";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";

import { RequestRefused } from "./errors.js";
import * as folders from "./folders.js";
import { isNode, localName } from "./folders.js";
import { unescapeName as bytes } from "./names.js";
import type { Result } from "./result.js";
import { pathOf, type Store } from "./store.js";
import type { Artifact, Entry, Listing, Node, Skipped } from "./types.js";
import { canonical, digest, partialFolder } from "./wire.js";

type Stored = folders.Attributes & { executable?: boolean };

const WHOLE_STORE = ".";
const AT_A_TIME = 8;

/** A few at a time. After a failure, none starts and none is left running. */
async function each<T>(items: T[], job: (item: T) => Promise<unknown>): Promise<void> {
  const [left, failures]: [IterableIterator<T>, unknown[]] = [items.values(), []];
  const work = async () => {
    for (const item of left) if (!failures.length) await job(item).catch((error) => failures.push(error));
  };
  await Promise.all(Array.from({ length: AT_A_TIME }, work));
  if (failures.length) throw failures[0];
}

export function report(skipped: Skipped[]): Skipped[] {
  for (const { path, message } of skipped) process.emitWarning(`${JSON.stringify(path)}: ${message}`, "SkippedWarning");
  return skipped;
}

function attributes({ mode, mtimeNs }: BigIntStats) {
  return { mode: mode & 0o777n, modifiedNs: mtimeNs };
}

export async function upload(store: Store, source: string, path: string): Promise<Artifact> {
  const facts = await fs.stat(bytes(source), { bigint: true });
  return facts.isDirectory() ? uploadFolder(store, source, facts, path) : uploadFile(store, source, path, 0);
}

async function uploadFile(store: Store, source: string, path: string, flags: number): Promise<Artifact> {
  const file = await fs.open(bytes(source), constants.O_RDONLY | flags);
  try {
    const facts = await file.stat({ bigint: true });
    const [open, query] = [() => file.createReadStream({ autoClose: false }), facts.isFile() ? attributes(facts) : {}];
    // A pipe has no length, and a file of /proc claims to be empty.
    return await store.putFile(path, open, Number(facts.size) || undefined, query);
  } finally {
    await file.close();
  }
}

async function uploadFolder(store: Store, folder: string, own: BigIntStats, path: string): Promise<Artifact> {
  const prefix = path === WHOLE_STORE ? "" : `${path}/`;
  const [files, skipped]: [Artifact[], Skipped[]] = [[], []];
  const byDepth: [string, BigIntStats][][] = [prefix ? [[path, own]] : []];
  await each(await folders.walk(folder), async ([name, facts]) => {
    const source = `${folder}/${name}`;
    if (facts.isFile()) {
      files.push(await uploadFile(store, source, prefix + name, constants.O_NOFOLLOW));
    } else if (facts.isSymbolicLink()) {
      const target = await fs.readlink(bytes(source), "buffer");
      await store.put(prefix + name, { kind: "symlink", modifiedNs: facts.mtimeNs }, Readable.from([target]));
    } else if (facts.isDirectory()) {
      (byDepth[name.split("/").length] ??= []).push([prefix + name, facts]);
    } else {
      skipped.push({ path: source, reason: "not_regular", message: "not uploaded: it is no file, folder or link" });
    }
  });
  // The deepest first: in a state, making an entry changes the time of its folder.
  for (const level of byDepth.reverse()) {
    await each(level, ([name, facts]) => store.put(name, { kind: "folder", ...attributes(facts) }, ""));
  }
  report(skipped);
  const hash = digest(canonical(Object.fromEntries(files.map((file) => [file.path, file.hash]))));
  return { path, bytes: files.reduce((sum, file) => sum + file.bytes, 0), hash, executable: false };
}

/** Of artifacts, the service deletes one entry at a time. A state's folder goes as a whole. */
export async function remove(store: Store, file: string | Entry): Promise<void> {
  store.routeOf(file);
  const listing = store.kind === "artifacts" ? await store.listing(pathOf(file)) : undefined;
  const entries = listing ? [...listing.artifacts, ...listing.nodes] : [];
  await each(entries.length ? entries : [file], (entry) => store.delete(entry));
}

export async function download(store: Store, file: string | Entry, target: string): Promise<Skipped[]> {
  const path = pathOf(file);
  if (path === WHOLE_STORE) return downloadFolder(store, await store.listing(), "", target);
  store.routeOf(path);
  const wanted = typeof file === "string" || isNode(file) ? path : file;
  const { place, isInside, isDevice } = await folders.destination(basename(path), target);
  // A name says nothing of a mode or a time.
  let listing = isDevice || wanted !== path ? undefined : await store.listing(path);
  const listed = listing?.artifacts.find((entry) => entry.path === path);
  try {
    await store.open(wanted, async (pieces) => {
      if (isDevice) return pipeline(pieces, createWriteStream(bytes(place)));
      await fs.mkdir(bytes(dirname(place)), { recursive: true });
      await saveFile(pieces, place, listed ?? wanted);
    });
    return [];
  } catch (error) {
    const mayBeFolder = error instanceof RequestRefused && ["not_found", "invalid_request"].includes(error.code);
    if (isDevice || !mayBeFolder) throw error;
    listing ??= await store.listing(path);
    if (![...listing.artifacts, ...listing.nodes].some((entry) => `${entry.path}/`.startsWith(`${path}/`))) throw error;
    const link = listing.nodes.find((node) => node.path === path && node.kind === "symlink");
    if (!link) return downloadFolder(store, listing, path, place);
    // As the target itself, any link leaves it.
    if (!isInside) return report([leadsOut(place, link)]);
    return report(await save(store, dirname(place), new Map([[basename(place), link]])));
  }
}

/** Replaces a link at `place`, and does not follow it. */
export function saveFile(pieces: AsyncIterable<Buffer>, place: string, file: string | Stored): Promise<void> {
  const entry = typeof file === "string" ? undefined : file;
  // A private file is private while it arrives too.
  const mode = entry?.mode != null ? 0o600 : entry?.executable ? 0o777 : 0o666;
  return folders.replace(place, async (draft) => {
    await fs.writeFile(draft, pieces, { flag: "wx", mode });
    if (entry) await folders.setAttributes(draft, entry);
  });
}

export function leadsOut(path: string, link: Node): Skipped {
  const message = `not saved: a link to ${JSON.stringify(link.target)} may lead out of the folder`;
  return { path, reason: "symlink", message };
}

async function downloadFolder(store: Store, listing: Listing, path: string, place: string): Promise<Skipped[]> {
  const [{ artifacts, nodes, skipped }, prefix] = [listing, path && `${path}/`];
  const inside = [...artifacts, ...nodes].filter((entry) => entry.path.startsWith(prefix));
  const entries = new Map(inside.map((entry) => [localName(entry.path.slice(prefix.length)), entry]));
  const itself = nodes.find((node) => node.path === path);
  // An earlier download may have left a link of this name.
  if (path) await folders.makeFolders(dirname(place), [basename(place)]);
  if (itself) entries.set(".", itself);
  const unlisted = skipped.filter((entry) => entry.path.startsWith(prefix) || !entry.path);
  return report([...unlisted, ...(await save(store, place, entries))]);
}

export async function downloadOutputs(store: Store, result: Result, root: string): Promise<Skipped[]> {
  const [folder, every] = [partialFolder(result.id), [...result.artifacts, ...result.nodes]];
  const isPartial = ({ path }: Entry) => path.startsWith(`${folder}/`);
  const whole = every.filter((entry) => !isPartial(entry));
  const skipped = await save(store, root, new Map(whole.map((entry) => [localName(entry.path), entry])));
  const entries = new Map<string, Entry>();
  for (const entry of every.filter(isPartial)) {
    const name = localName(entry.path.slice(folder.length + 1));
    if (await folders.isTaken(root, name, isNode(entry, "folder"))) {
      entries.set(localName(entry.path), entry);
      const message = `what is there was kept, and the partial output is under ${folder}`;
      skipped.push({ path: `${root}/${name}`, reason: "conflict", message });
    } else if (!(await folders.isFolder(`${root}/${name}`))) {
      entries.set(name, entry);
    }
  }
  return report([...skipped, ...(await save(store, root, entries))]);
}

/** Saves each entry at its name under `root`, and returns those that it left out. */
async function save(store: Store, root: string, entries: Map<string, Entry>): Promise<Skipped[]> {
  const [files, nodes, skipped]: [[string, Artifact][], [string, Node][], Skipped[]] = [[], [], []];
  const needed = [...entries].map(([name, entry]) => (isNode(entry, "folder") ? name : dirname(name)));
  await folders.makeFolders(root, needed);
  for (const [name, entry] of entries) {
    const path = `${root}/${name}`;
    if (!isNode(entry, "folder") && (await folders.isFolder(path))) {
      skipped.push({ path, reason: "conflict", message: "not saved: a folder has its name" });
    } else if (!isNode(entry)) {
      files.push([path, entry]);
    } else if (entry.kind === "folder" || folders.staysInside(name, entry.target ?? "")) {
      nodes.push([name, entry]);
    } else {
      skipped.push(leadsOut(path, entry));
    }
  }
  await each(files, ([place, file]) => store.open(file, (pieces) => saveFile(pieces, place, file)));
  await folders.finishNodes(root, nodes);
  return skipped;
}

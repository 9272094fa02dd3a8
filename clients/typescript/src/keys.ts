/** Public keys in PEM, and those of a TCP service that are kept from first use. */

import { createPublicKey, type KeyObject } from "node:crypto";
import { link, mkdir, open, readFile, rm } from "node:fs/promises";
import { homedir } from "node:os";
import { dirname, isAbsolute, join } from "node:path";

import { SetupError } from "./errors.js";
import { decode, digest, freshName } from "./wire.js";

const BEGIN = "-----BEGIN PUBLIC KEY-----";
const END = "-----END PUBLIC KEY-----";
/** The DER that precedes an Ed25519 key's 32 bytes. */
const PREFIX = Buffer.from("302a300506032b6570032100", "hex");

/** One or more keys, by id. Text around them, such as a comment, is ignored. */
export function readKeys(pem: string | Buffer, source = "the trusted keys"): Map<string, KeyObject> {
  const unusable = (why: string) => new SetupError(`${source}: ${why}`);
  const text = pem.toString();
  if (text.includes("PRIVATE KEY-----")) throw unusable("this is a private key; give the public one, evidence.pub");
  const blocks = text.split(BEGIN).slice(1);
  if (blocks.length === 0) throw unusable(`no \`${BEGIN}\` block; give the content of evidence.pub`);
  return new Map(
    blocks.map((block, index) => {
      const der = decode(block.slice(0, Math.max(0, block.indexOf(END))).replace(/\s/g, ""), "base64");
      if (!der?.subarray(0, -32).equals(PREFIX)) throw unusable(`key ${index + 1} is not a whole Ed25519 public key`);
      return [digest(der.subarray(-32)), createPublicKey({ key: der, format: "der", type: "spki" })];
    }),
  );
}

/** The same file as the Rust and Python clients use. */
export function defaultPinFile(url: string): string {
  const named = process.env.XDG_STATE_HOME ?? "";
  const name = url.replace(/[^A-Za-z0-9._-]/g, (sign) => `%${sign.charCodeAt(0).toString(16).toUpperCase()}`);
  return join(isAbsolute(named) ? named : join(homedir(), ".local/state"), "sandbox-supervisor/keys", `${name}.pem`);
}

export async function readPinned(file: string): Promise<string | undefined> {
  const pem = await readFile(file, "utf8").catch((error: NodeJS.ErrnoException) => {
    if (error.code !== "ENOENT") throw new SetupError(`cannot read the pinned keys: ${error.message}`);
    return undefined;
  });
  if (pem !== undefined) readKeys(pem, `the pinned keys in ${file}`);
  return pem;
}

/** Returns what is pinned afterwards, which is another process's set if that came first. */
export async function pin(file: string, pem: string): Promise<string> {
  const draft = join(dirname(file), freshName(".draft"));
  try {
    await mkdir(dirname(file), { recursive: true });
    const handle = await open(draft, "wx");
    await handle.writeFile(pem).then(() => handle.sync()).finally(() => handle.close());
    await link(draft, file);
  } catch (error) {
    const { code, message } = error as NodeJS.ErrnoException;
    if (code !== "EEXIST") throw new SetupError(`cannot pin keys in ${file}: ${message}; give trustedKeys`);
  } finally {
    await rm(draft).catch(() => undefined);
  }
  return (await readPinned(file)) ?? pem;
}

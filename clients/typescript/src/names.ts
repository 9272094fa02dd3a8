/** File names are bytes, and paths are text. A byte that cannot stand in one is U+10FE00 plus its value. */

import { isUtf8 } from "node:buffer";

const BASE = 0x10fe00;
const ESCAPE = /[\u{10fe01}-\u{10fe1f}\u{10fe7f}-\u{10feff}]/u;

export function escapeName(name: Buffer): string {
  let text = "";
  for (let at = 0; at < name.length; ) {
    const length = [1, 2, 3, 4].find((count) => isUtf8(name.subarray(at, at + count)));
    const bytes = name.subarray(at, (at += length ?? 1));
    const letter = bytes.toString();
    const fits = length !== undefined && !/\p{Cc}/u.test(letter) && !ESCAPE.test(letter);
    text += fits ? letter : String.fromCodePoint(...[...bytes].map((byte) => BASE + byte));
  }
  return text;
}

export const escapeText = (text: string) => escapeName(Buffer.from(text));

export function unescapeName(text: string): Buffer {
  if (!ESCAPE.test(text)) return Buffer.from(text);
  const byte = (escape: string) => Buffer.of(Number(escape.codePointAt(0)) - BASE);
  return Buffer.concat([...text].map((letter) => (ESCAPE.test(letter) ? byte(letter) : Buffer.from(letter))));
}

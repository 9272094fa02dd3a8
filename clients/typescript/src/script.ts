/** Runs code as a script: Python the way the MCP server does, and shell text. */

import { AS_SCRIPT } from "./generated/shared.js";

// Whole code points. At four bytes each, a piece stays under the 128 KiB of one argument.
const PIECE = /.{1,30000}/gsu;

export const words = (code: string): string[] => code.match(PIECE) ?? [""];

export function pythonArgv(code: string): string[] {
  return ["python3", "-c", AS_SCRIPT, ...words(code)];
}

/** A long script comes in pieces that the shell joins. An image may have no bash. */
export function shellArgv(script: string, inImage: boolean): string[] {
  const pieces = words(script);
  const args = pieces.length > 1 ? ["-c", 'eval "set --; $(printf %s "$@")"', "bash", ...pieces] : ["-c", script];
  return inImage ? ["sh", "-c", 'exec "$(command -v bash || echo sh)" "$@"', "sh", ...args] : ["bash", ...args];
}

/** For code that is too long for argv, and comes as the input `name`. */
export function pythonArgvForInput(name: string): string[] {
  const code = `__import__('pathlib').Path('/workspace/input/${name}').read_bytes().decode()`;
  return ["python3", "-c", `__import__('sys').argv.append(${code})\n${AS_SCRIPT}`];
}

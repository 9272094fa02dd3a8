/** Runs Python code as a script, the way the MCP server does. */

import { AS_SCRIPT } from "./generated/shared.js";

// Whole code points. At four bytes each, a piece stays under the 128 KiB of one argument.
const PIECE = /.{1,30000}/gsu;

export function pythonArgv(code: string): string[] {
  return ["python3", "-c", AS_SCRIPT, ...(code.match(PIECE) ?? [])];
}

/** For code that is too long for argv, and comes as the input `name`. */
export function pythonArgvForInput(name: string): string[] {
  const code = `__import__('pathlib').Path('/workspace/input/${name}').read_bytes().decode()`;
  return ["python3", "-c", `__import__('sys').argv.append(${code})\n${AS_SCRIPT}`];
}

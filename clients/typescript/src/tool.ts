/** The program in every sandbox that gives commands an environment, sessions, files and ports. */

import type { Environment } from "./types.js";

export const TOOL = "/.sandbox/tool";

export function assignments(env: Environment = {}): string[] {
  return Object.entries(env).map(([name, value]) => {
    if (!/^[^=\0]+$/.test(name)) throw new TypeError(`env: ${JSON.stringify(name)} cannot be a variable's name`);
    if (typeof value !== "string" || value.includes("\0")) throw new TypeError(`env: ${name} must be text without NUL`);
    return `${name}=${value}`;
  });
}

export function underEnvironment(env: Environment | undefined, argv: readonly string[]): readonly string[] {
  const variables = assignments(env);
  return variables.length ? [TOOL, "env", ...variables, "--", ...argv] : argv;
}

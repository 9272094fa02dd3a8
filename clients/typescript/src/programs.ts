/** Turns a command, as a person writes it, into a dispatch with exact paths. */

import { posix } from "node:path";
import { format } from "node:util";

import { ProgramNotFound } from "./errors.js";
import { ADVICE } from "./generated/shared.js";
import type { Dispatch, ExecOptions, Profile } from "./types.js";
import { freshName, own, refuseUnknown } from "./wire.js";

export type Names = Pick<Dispatch, "orgId" | "runId">;

/** The approved executable that a path, or a bare name on the profile's `PATH`, stands for. */
export function findApproved(profile: Profile, name: string): string | undefined {
  const exact = ADVICE.lookup.prefixes.flatMap(([start, prefix]) => (name.startsWith(start) ? [prefix + name] : []));
  const candidates = name.includes("/") ? exact : profile.path.map((folder) => `${folder}/${name}`);
  return candidates.find((path) => profile.executables.includes(path));
}

export function newDispatch(names: Names, op: string, args: Dispatch["args"], id = freshName("op")): Dispatch {
  return { id, ...names, correlationId: id, op, args, network: "off", allowedExecutables: [] };
}

export function execDispatch(
  names: Names,
  argv: readonly string[],
  options: Omit<ExecOptions, "check" | "signal">,
  profiles: Record<string, Profile>,
): Dispatch {
  const { allow = [], allowAll, stdin, timeoutMs, stdioMaxBytes, network = "off", id, correlationId, ...a } = options;
  const { inputs, outputs, cwd, profile: name, limits, stdinFrom, stdoutTo, stderrTo, onOutputCap, ...b } = a;
  const { egress, state, mergeStreams, ...unknown } = b;
  refuseUnknown(unknown);
  if (!Array.isArray(argv) || !Array.isArray(allow)) {
    throw new TypeError('argv and allow are lists, such as ["ls", "-l"]: no shell splits a string');
  }
  if (argv.length === 0) throw new TypeError("argv is empty: it must name a program");
  const folder = cwd === undefined ? undefined : posix.resolve("/workspace", cwd);
  const profileName = (name ?? "default").replace(/\+probe$/, "");
  const view = own(profiles, profileName);
  const others = (allowAll && view?.otherPrograms) || [];
  const profile = view && { ...view, executables: [...view.executables, ...others] };
  // An unapproved path is sent all the same: refusing is the supervisor's job.
  const resolve = (program: string) => {
    const [approved, bare] = [profile && findApproved(profile, program), !program.includes("/")];
    if (profile && bare && !approved) {
      throw new ProgramNotFound(format(ADVICE.texts.notFound, program, profileName, profileName));
    }
    return approved ?? posix.resolve(bare ? ADVICE.lookup.bareFolder : (folder ?? ADVICE.lookup.cwd), program);
  };
  const allowed = [argv[0], ...allow].map(resolve);
  const args = {
    argv: [allowed[0], ...argv.slice(1)],
    ...(stdin instanceof Uint8Array
      ? { stdin: Buffer.from(stdin).toString("base64"), stdinEncoding: "base64" }
      : { stdin }),
    ...{ inputs, outputs, cwd: folder, profile: name, limits, stdinFrom, stdoutTo, stderrTo },
    ...{ onOutputCap: onOutputCap ?? "store", egress, state, mergeStreams, allowAll },
  };
  const dispatch = newDispatch(names, "exec_argv", args, id);
  return {
    ...dispatch,
    ...{ correlationId: correlationId ?? dispatch.id, timeoutMs, stdioMaxBytes, network },
    allowedExecutables: [...new Set(allowed)].sort(),
  };
}

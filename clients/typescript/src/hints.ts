/** Says which limit, list or setting stopped a program. `clients/vectors` holds it to Rust's. */

import { findApproved } from "./programs.js";
import type { Hint } from "./result.js";
import type { Envelope } from "./shape.js";
import type { Dispatch, Profile } from "./types.js";
import { own } from "./wire.js";

export const STDERR_TAIL_BYTES = 4096;
export const REFUSED = /Permission denied|EACCES/;
const EGRESS_HINTS_MAX = 5;
const OFFLINE = [
  "Temporary failure in name resolution",
  "Name or service not known",
  "Could not resolve host",
  "Network is unreachable",
  "UnknownHostException",
  "EAI_AGAIN",
  "ENETUNREACH",
];
const QUOTA = "workspace_quota_exceeded";
const LIMITS: Record<string, [reason: string, what: string, key: string]> = {
  memory: ["memory_limit_exceeded", "memory reached its limit", "memoryMaxBytes"],
  pids: ["pids_limit_exceeded", "a new process or thread was refused", "pidsMax"],
  cpuTime: ["cpu_time_exceeded", "the CPU time ran out", "cpuTimeMs"],
  workspace: [QUOTA, "/tmp is full", "workspaceMaxBytes"],
  output: [QUOTA, "/workspace/output is full", "workspaceOutputMaxBytes"],
  logs: [QUOTA, "/workspace/logs is full", "workspaceLogsMaxBytes"],
  state: [QUOTA, "/workspace/state is full", "stateMaxBytes"],
  stdio: ["output_cap_exceeded", "output was cut", "stdioMaxBytes"],
};
const EGRESS_ADVICE = {
  not_listed: "add it to the profile's `egress`, and to the operation's if it has one",
  private_address: "name its address range in the profile's `privateRanges`",
};

export function explain(result: Envelope, sent?: Dispatch, profile?: Profile, stderr = ""): Hint[] {
  const facts = [...result.limitsHit.flatMap((name) => limitHit(result, name)), ...refusedEgress(result)];
  const guesses = [...(sent ? refusedProgram(result, sent, profile, stderr) : []), ...offline(result, stderr)];
  return [...facts.map((text) => ({ text, guess: false })), ...guesses.map((text) => ({ text, guess: true }))];
}

/** Says nothing of the limit that is the result's reason, because its message does. */
function limitHit(result: Envelope, name: string): string[] {
  const known = own(LIMITS, name);
  if (!known) return [`the limit ${name} was reached`];
  const [reason, what, inline] = known;
  const key = name === "stdio" && result.extensions.streamed === true ? "streamMaxBytes" : inline;
  return reason === result.reason ? [] : [`${what}; use less, or raise ${key} (profile ${result.profile})`];
}

function refusedEgress({ egress }: Envelope): string[] {
  const texts = new Map<string, string>();
  for (const { host, port, allowed, reason } of egress) {
    if (allowed || texts.has(`${host}:${port}`)) continue;
    // The program chose the name, and this text may reach a terminal.
    const target = `${host.replace(/[^!-~]/gu, "?")}:${port}`;
    const advice = own(EGRESS_ADVICE, reason ?? "") ?? "no setting allows this";
    texts.set(`${host}:${port}`, `the proxy refused ${target} (${reason ?? "refused"}); ${advice}`);
  }
  return [...texts.values()].slice(0, EGRESS_HINTS_MAX);
}

/** The kernel does not report a child's refused `execve`, so this reads the complaint that a parent prints. */
function refusedProgram(result: Envelope, sent: Dispatch, profile: Profile | undefined, stderr: string): string[] {
  const line = stderr.split("\n").reverse().find((line) => REFUSED.test(line));
  if (line === undefined) return [];
  const approved = line.split(/[ :,'"()‘’\r]+/).map((word) => profile && findApproved(profile, word));
  const path = approved.reverse().find((path) => path && !sent.allowedExecutables.includes(path));
  if (path) return [`${path} is not on this operation's allowlist; add it to \`allow\` (--allow ${path})`];
  if (result.exitCode !== 126 && !/exec|spawn|run program/.test(line)) return [];
  return [
    "a program was not allowed to start; add it to `allow` (--allow), or for a file in the workspace use a " +
      "profile with `executableRoots`",
  ];
}

function offline({ effectiveNetwork, exitCode }: Envelope, stderr: string): string[] {
  if (effectiveNetwork !== "off" || exitCode === 0 || !OFFLINE.some((sign) => stderr.includes(sign))) return [];
  return [
    "the network is off; ask for `proxy-only` (--network proxy-only) under a profile whose `egress` lists the host",
  ];
}

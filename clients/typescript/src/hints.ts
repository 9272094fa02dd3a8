/** Says which limit, list or setting stopped a program, in the protocol's names. */

import { findApproved } from "./programs.js";
import type { Hint } from "./result.js";
import type { Envelope } from "./shape.js";
import type { Dispatch, Profile, Skipped } from "./types.js";
import { own, partialFolder } from "./wire.js";

export const STDERR_TAIL_BYTES = 4096;
export const REFUSED = /Permission denied|EACCES/;
const EGRESS_HINTS_MAX = 5;
const PARTIALS_NAMED = 5;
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
  shm: [QUOTA, "/dev/shm is full", "shmMaxBytes"],
  stdio: ["output_cap_exceeded", "output was cut", "stdioMaxBytes"],
};
/** Each limit that a dispatch can ask for, its unit, and the step that it is rounded down to. */
const ASKED = [
  ["timeoutMs", " ms", 1],
  ["memoryMaxBytes", " bytes", 65536],
  ["pidsMax", "", 1],
  ["cpuTimeMs", " ms", 1],
  ["stackBytes", " bytes", 65536],
] as const;
const EGRESS_ADVICE = {
  not_listed: "add it to the profile's `egress`, and to the operation's if it has one",
  private_address: "name its address range in the profile's `privateRanges`",
};

export function explain(result: Envelope, sent?: Dispatch, profile?: Profile, stderr = ""): Hint[] {
  const limits = [...result.limitsHit.flatMap((name) => limitHit(result, name)), ...lowered(result, sent)];
  const facts = [...limits, ...killed(result), ...refusedEgress(result), ...skipped(result), ...partial(result)];
  const guesses = [...(sent ? refusedProgram(result, sent, profile, stderr) : []), ...offline(result, stderr)];
  return [...facts.map((text) => ({ text, guess: false })), ...guesses.map((text) => ({ text, guess: true }))];
}

/** Says nothing of the limit that is the result's reason, because its message does. */
function limitHit(result: Envelope, name: string): string[] {
  const known = own(LIMITS, name);
  if (!known) return [`the limit ${name} was reached`];
  if (name === "stdio" && !result.truncated) return [];
  const [reason, what, inline] = known;
  const key = name === "stdio" && result.extensions.streamed === true ? "streamMaxBytes" : inline;
  return reason === result.reason ? [] : [`${what}; use less, or raise ${key} (profile ${result.profile})`];
}

function lowered({ limits, profile }: Envelope, sent?: Dispatch): string[] {
  const wishes = { ...sent?.args.limits, timeoutMs: sent?.timeoutMs };
  return ASKED.flatMap(([key, unit, step]) => {
    const [asked, given] = [wishes[key], limits?.[key]];
    if (asked == null || given == null || asked - given < step) return [];
    return [`${key} was lowered from ${asked} to ${given}${unit}, the most that the profile ${profile} allows`];
  });
}

function killed({ extensions: { killedProcesses: count } }: Envelope): string[] {
  return count ? [`processes that outlived the program were killed (${count}); make it wait for them`] : [];
}

function skipped({ payload }: Envelope): string[] {
  return ((payload?.skipped ?? []) as Skipped[]).map(({ path, reason, message }) => {
    const which = reason === "more" ? "" : `"${path}" was not stored as an output (${reason}): `;
    return (which + message).replace(/\p{Cc}/gu, "?");
  });
}

function partial({ id, artifacts }: Envelope): string[] {
  const folder = partialFolder(id);
  const names = artifacts.flatMap(({ path }) => (path.startsWith(`${folder}/`) ? [path.slice(folder.length + 1)] : []));
  const named = names.slice(0, PARTIALS_NAMED).map((name) => `"${name}"`);
  const more = names.length > named.length ? ` and ${names.length - named.length} more` : "";
  return names.length ? [`partial outputs are kept under ${folder}: ${named.join(", ")}${more}`] : [];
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
  const aboutExec = result.exitCode === 126 || /exec|spawn|run program/.test(line);
  if (sent.args.allowAll) {
    if (!aboutExec || result.extensions.allowAll === "any_program") return [];
    return [
      "a program could not start, although all that the profile approves was allowed; make the file executable, " +
        "or use a profile that approves it",
    ];
  }
  const approved = line.split(/[ :,'"()‘’\r]+/).map((word) => profile && findApproved(profile, word));
  const path = approved.reverse().find((path) => path && !sent.allowedExecutables.includes(path));
  if (path) return [`${path} is not on this operation's allowlist; add it to allowedExecutables`];
  if (!aboutExec) return [];
  return [
    "a program was not allowed to start; add it to allowedExecutables, or for a file in the workspace use a " +
      "profile with `executableRoots`",
  ];
}

function offline({ effectiveNetwork, exitCode }: Envelope, stderr: string): string[] {
  if (effectiveNetwork !== "off" || exitCode === 0 || !OFFLINE.some((sign) => stderr.includes(sign))) return [];
  return ["the network is off; ask for the network `proxy-only` under a profile whose `egress` lists the host"];
}

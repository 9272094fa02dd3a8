/** Every field of a result is there with its type, and no closed object has another. */

import { EvidenceError } from "./errors.js";
import { ID, isArtifactPath, isObject } from "./wire.js";

/** Returns the value itself, so that the types follow from the checks. */
type Check<T> = (value: unknown, at: string) => T;

function suchThat<T>(holds: (value: unknown) => boolean, what: string): Check<T> {
  return (value, at) => {
    if (!holds(value)) throw new EvidenceError("shape", at || "result", `must be ${what}`);
    return value as T;
  };
}

function text<T extends string = string>(holds: (value: string) => boolean, what: string): Check<T> {
  return suchThat((value) => typeof value === "string" && holds(value), what);
}

function integer(least: number, limit: number): Check<number> {
  const holds = (value: unknown) => Number.isInteger(value) && Number(value) >= least && Number(value) <= limit;
  return suchThat(holds, `a whole number from ${least} to ${limit}`);
}

function oneOf<T extends string>(...names: T[]): Check<T> {
  return text((value) => names.includes(value as T), names.join(" or "));
}

function nullable<T>(inner: Check<T>): Check<T | null> {
  return (value, at) => (value === null ? null : inner(value, at));
}

function list<T>(inner: Check<T>): Check<T[]> {
  return (value, at) => {
    suchThat<unknown[]>(Array.isArray, "a list")(value, at).forEach((item, index) => inner(item, `${at}[${index}]`));
    return value as T[];
  };
}

function map<T>(inner: Check<T>): Check<Record<string, T>> {
  return (value, at) => {
    Object.entries(anyObject(value, at)).forEach(([key, member]) => inner(member, `${at}.${key}`));
    return value as Record<string, T>;
  };
}

function object<T>(kind: "open" | "closed", fields: { [K in keyof T]: Check<T[K]> }): Check<T> {
  return (value, at) => {
    const [members, prefix] = [anyObject(value, at), at && `${at}.`];
    // Another version has other fields, and its number says more than the first of them would.
    const { schemaVersion } = fields as Record<string, Check<unknown> | undefined>;
    if (Object.hasOwn(members, "schemaVersion")) schemaVersion?.(members["schemaVersion"], "schemaVersion");
    const unknown = kind === "closed" ? Object.keys(members).find((key) => !Object.hasOwn(fields, key)) : undefined;
    if (unknown !== undefined) throw new EvidenceError("shape", prefix + unknown.slice(0, 128), "is not a field here");
    for (const [name, inner] of Object.entries<Check<unknown>>(fields)) {
      if (!Object.hasOwn(members, name)) throw new EvidenceError("shape", prefix + name, "is missing");
      inner(members[name], prefix + name);
    }
    return value as T;
  };
}

const anyObject = suchThat<Record<string, unknown>>(isObject, "an object");
const flag = suchThat<boolean>((value) => typeof value === "boolean", "true or false");
const string = text(() => true, "a string");
const name = text((value) => ID.test(value), "an id");
const hash = text((value) => /^sha256:[0-9a-f]{64}$/.test(value), "`sha256:` and 64 lowercase hex digits");
const [u32, u64, i32] = [integer(0, 2 ** 32 - 1), integer(0, 2 ** 64), integer(-(2 ** 31), 2 ** 31 - 1)];
const count = nullable(u64);
const network = oneOf("off", "proxy-only");
const encoding = oneOf("utf8", "base64");

const limits = object("closed", {
  timeoutMs: u64,
  stdioMaxBytes: u64,
  pidsMax: count,
  memoryMaxBytes: count,
  cpuMax: nullable(string),
  ioMax: nullable(list(object("open", { major: u32, minor: u32, rbps: u64, wbps: u64, riops: u64, wiops: u64 }))),
  workspaceMaxBytes: count,
  workspaceOutputMaxBytes: count,
  workspaceLogsMaxBytes: count,
  stateMaxBytes: count,
  cpuTimeMs: count,
  stackBytes: u64,
});
const landlock = object("closed", {
  available: flag,
  enabled: flag,
  abi: nullable(u32),
  rulesetApplied: flag,
  reason: nullable(string),
});
const observed = object("open", {
  hostUid: u32,
  noNewPrivs: flag,
  capabilities: list(string),
  seccompMode: u32,
  namespaces: map(u64),
});
const cleanup = object("closed", {
  processTreeReaped: flag,
  cgroupKilled: flag,
  cgroupRemoved: flag,
  workspaceTornDown: flag,
  quotaReleased: flag,
});
const usage = object("open", {
  queuedMs: u64,
  cpuUserUs: u64,
  cpuSystemUs: u64,
  memoryPeakBytes: count,
  maxRssBytes: count,
  pidsPeak: count,
  ioReadBytes: count,
  ioWriteBytes: count,
  workspaceBytes: count,
});
const egress = object("open", {
  host: string,
  port: integer(0, 65535),
  allowed: flag,
  reason: nullable(string),
  bytesUp: u64,
  bytesDown: u64,
});
const path = text(isArtifactPath, "a relative, normal path");
export const artifact = object("open", { path, bytes: u64, hash, executable: flag });

export const envelope = object("closed", {
  schemaVersion: suchThat<1>((value) => value === 1, "1"),
  id: name,
  orgId: name,
  runId: name,
  correlationId: name,
  op: string,
  profile: string,
  status: oneOf("ok", "denied", "cancelled", "timeout", "error"),
  reason: nullable(string),
  eventType: string,
  sandboxBackend: string,
  unenforced: list(string),
  supervisorVersion: string,
  supervisorBuildId: hash,
  bwrapVersion: nullable(string),
  bwrapPath: nullable(string),
  bwrapHash: nullable(hash),
  sandboxInitHash: hash,
  capabilityShellHash: hash,
  operationManifestHash: hash,
  sandboxProfileHash: nullable(hash),
  seccompProfileHash: nullable(hash),
  dispatchHash: hash,
  inputsHash: nullable(hash),
  requestedNetwork: network,
  effectiveNetwork: nullable(network),
  proxy: nullable(object("open", { configHash: hash, lease: string, hostIp: string, sandboxIp: string })),
  limits: nullable(limits),
  landlock: nullable(landlock),
  observed: nullable(observed),
  cleanup,
  exitCode: nullable(i32),
  signal: nullable(i32),
  startedAt: nullable(string),
  durationMs: count,
  usage: nullable(usage),
  limitsHit: list(string),
  truncated: flag,
  extensions: anyObject,
  stdoutEncoding: encoding,
  stdoutBytes: u64,
  stdoutHash: hash,
  stderrEncoding: encoding,
  stderrBytes: u64,
  stderrHash: hash,
  detailsHash: hash,
  stdout: nullable(string),
  stderr: nullable(string),
  message: nullable(string),
  payload: nullable(anyObject),
  egress: list(egress),
  artifacts: list(artifact),
  signature: object("open", { algorithm: string, keyId: hash, value: string }),
});

/** A result as it is on the wire. */
export type Envelope = ReturnType<typeof envelope>;
/** A stored file. */
export type Artifact = ReturnType<typeof artifact>;

/** An `ok` ran under its profile's limits, as the dispatch narrowed them. */

import { EvidenceError } from "./errors.js";
import { DEFAULT_STDIO_MAX_BYTES, DEFAULT_TIMEOUT_MS, LIMIT_DEFAULTS } from "./generated/shared.js";
import type { Envelope } from "./shape.js";
import type { Dispatch, Manifest } from "./types.js";
import { own } from "./wire.js";

const BYTE_STEP = 65536;
const WAIVED_BY: Record<string, string[]> = {
  cgroup: ["pidsMax", "memoryMaxBytes", "cpuMax", "ioMax"],
  quota: ["workspaceMaxBytes", "workspaceOutputMaxBytes", "workspaceLogsMaxBytes", "stateMaxBytes"],
};

type Ceilings = typeof LIMIT_DEFAULTS;
type Limits = NonNullable<Envelope["limits"]>;
type Counted = Exclude<keyof Limits, "cpuMax" | "ioMax">;
type Objection = string | undefined;

export function checkLimits(result: Envelope, manifest?: Manifest, sent?: Dispatch): void {
  const named = manifest && own(manifest.profiles, result.profile.replace(/\+probe$/, ""));
  if (manifest && !named) throw new EvidenceError("manifest", "profile", "is not in the manifest");
  const profile: Ceilings | undefined = named && { ...LIMIT_DEFAULTS, ...named.limits };
  const { limits } = result;
  if (!limits) throw new EvidenceError("limits", "limits", "must not be null");
  const objections = {
    ...countObjections(limits, result.extensions.streamed === true, profile, sent),
    cpuMax: cpuObjection(limits, profile),
    ioMax: ioObjection(limits, profile),
  };
  // Only a development result gets this far with anything in `unenforced`.
  const waived = result.unenforced.flatMap((layer) => own(WAIVED_BY, layer) ?? []);
  for (const [name, objection] of Object.entries(objections)) {
    const isWaived = waived.includes(name) && limits[name as keyof Limits] === null;
    if (objection && !isWaived) throw new EvidenceError("limits", `limits.${name}`, objection);
  }
}

/** `most` is the lowest value known to bound it. With `exact`, all that decides it is known. */
function compare(actual: number | null, most: number, exact: boolean, optional = false): Objection {
  if (actual === null) return optional && most === Infinity ? undefined : "must not be null";
  if (exact) return actual === most ? undefined : `is ${actual}, not ${most === Infinity ? null : most}`;
  return actual <= most ? undefined : `is ${actual}, above ${most}`;
}

function countObjections(limits: Limits, streamed: boolean, profile?: Ceilings, sent?: Dispatch) {
  const narrowed = (name: Counted, asked: number | undefined, step = 1) => {
    const wanted = asked == null ? Infinity : Math.min(asked - (asked % step), 2 ** 53);
    const most = Math.min(wanted, profile?.[name] ?? Infinity);
    return compare(limits[name], most, Boolean(profile && sent), name === "cpuTimeMs");
  };
  const fixed = (name: Counted, most = profile?.[name]) => compare(limits[name], most ?? Infinity, Boolean(profile));
  const args = sent?.op === "exec_argv" || sent?.op === "open_sandbox" ? sent.args : {};
  const asked = args.limits ?? {};
  const hasState = sent ? args.state : limits.stateMaxBytes !== null;
  return {
    timeoutMs: narrowed("timeoutMs", sent && (sent.timeoutMs ?? DEFAULT_TIMEOUT_MS)),
    stdioMaxBytes: streamed
      ? fixed("stdioMaxBytes", profile?.streamMaxBytes)
      : narrowed("stdioMaxBytes", sent && (sent.stdioMaxBytes ?? DEFAULT_STDIO_MAX_BYTES)),
    pidsMax: narrowed("pidsMax", asked.pidsMax),
    memoryMaxBytes: narrowed("memoryMaxBytes", asked.memoryMaxBytes, BYTE_STEP),
    stackBytes: narrowed("stackBytes", asked.stackBytes, BYTE_STEP),
    cpuTimeMs: narrowed("cpuTimeMs", asked.cpuTimeMs),
    workspaceMaxBytes: fixed("workspaceMaxBytes"),
    workspaceOutputMaxBytes: fixed("workspaceOutputMaxBytes"),
    workspaceLogsMaxBytes: fixed("workspaceLogsMaxBytes"),
    stateMaxBytes: hasState ? fixed("stateMaxBytes") : compare(limits.stateMaxBytes, Infinity, true, true),
  };
}

function cpuObjection({ cpuMax }: Limits, profile?: Ceilings): Objection {
  if (cpuMax === null || !/^\d{1,19} \d{1,19}$/.test(cpuMax)) return "must be a quota and a period, never unlimited";
  const normal = (text: string) => text.split(" ").map(Number).join();
  return !profile || normal(cpuMax) === normal(profile.cpuMax) ? undefined : "is not the profile's";
}

/** Device numbers differ between hosts, so only the rates are compared. */
function ioObjection({ ioMax }: Limits, profile?: Ceilings): Objection {
  if (!ioMax?.length) return "must name a device";
  if (!profile) return undefined;
  const { ioBytesPerSecond: bytes, ioOpsPerSecond: ops } = profile;
  const same = ioMax.every((io) => io.rbps === bytes && io.wbps === bytes && io.riops === ops && io.wiops === ops);
  return same ? undefined : "does not have the profile's rates";
}

/** Options, and the bodies of the protocol but for a result. */

import type { Result } from "./result.js";
import type { VerifierOptions } from "./verify.js";

export interface ClientOptions extends VerifierOptions {
  /** The daemon's socket; else `$HUMANWORK_SANDBOX_SUPERVISOR_SOCK`, else the standard one. */
  socket?: string;
  /** A gateway or a worker, in place of the socket. */
  url?: string;
  token?: string;
  /** Certificate authorities in PEM, in place of Node's. */
  ca?: string | Buffer;
  /** The default is `local`. */
  org?: string;
  /** The default is a new one. */
  run?: string;
  /** Seconds after its last use that the run goes. The default is a day for a new run, and else `null`: never. */
  expire?: number | null;
  /** How long a dispatch waits for a busy service. The default is as long as it takes. */
  maxWaitMs?: number;
  /** PEM; else the daemon's keys over the socket, or those pinned at first use over TCP. */
  trustedKeys?: string | Buffer;
  /** Where keys are pinned; else under `$XDG_STATE_HOME/sandbox-supervisor/keys`. */
  pinFile?: string;
  /** Accepts development results, and starts a private daemon if none listens. */
  development?: boolean;
  /** The private daemon's program; else `$SANDBOX_SUPERVISOR_BIN`, else from `PATH`. */
  binary?: string;
  /** `false` believes whatever answers. */
  verify?: boolean;
}

export type Network = "off" | "proxy-only";
export type CancelState = "cancelled" | "finished" | "unknown";
/** A path in this run, or a file with another name or from another run of the org. */
export type Input = string | { path: string; run?: string; as?: string };

/** The optional arguments of `exec_argv`. */
export interface ExecArgs {
  inputs?: Input[];
  outputs?: string[];
  cwd?: string;
  profile?: string;
  /** Each can only narrow the profile's. */
  limits?: { memoryMaxBytes?: number; pidsMax?: number; cpuTimeMs?: number; stackBytes?: number };
  stdinFrom?: Input;
  stdoutTo?: string;
  stderrTo?: string;
  onOutputCap?: "store" | "kill" | "truncate";
  mergeStreams?: boolean;
  /** Lets it start all that the profile approves. */
  allowAll?: boolean;
  egress?: string[];
  state?: boolean;
}

export interface SendOptions {
  /** `false` returns a result of any status, in place of throwing. */
  check?: boolean;
  /** Aborting it cancels the operation. */
  signal?: AbortSignal;
}

export interface ExecOptions extends ExecArgs, SendOptions {
  /** Other programs that it may start, by path or bare name. */
  allow?: string[];
  stdin?: string | Uint8Array;
  timeoutMs?: number;
  stdioMaxBytes?: number;
  network?: Network;
  id?: string;
  correlationId?: string;
}

export type BrowserStep =
  | { action: "goto"; url: string }
  | { action: "click" | "waitFor"; selector: string }
  | { action: "type"; selector: string; text: string }
  | { action: "text"; selector?: string }
  | { action: "screenshot" | "pdf"; path: string };

export interface BrowserOptions extends SendOptions {
  profile?: string;
  timeoutMs?: number;
}

export interface Dispatch {
  id: string;
  orgId: string;
  runId: string;
  correlationId: string;
  op: string;
  args: ExecArgs & Record<string, unknown>;
  timeoutMs?: number;
  stdioMaxBytes?: number;
  runExpireSeconds?: number;
  network: Network;
  allowedExecutables: string[];
}

interface Stored {
  path: string;
  /** The permission bits. */
  mode?: number | null;
  /** Digits, because a number would be rounded. */
  modifiedNs?: string | null;
}

/** A stored file. */
export interface Artifact extends Stored {
  bytes: number;
  hash: string;
  executable: boolean;
}

/** A stored folder or symlink. */
export interface Node extends Stored {
  kind: "folder" | "symlink";
  target?: string;
}

export type Entry = Artifact | Node;

/** An entry that was left out, and why. */
export interface Skipped {
  path: string;
  reason: string;
  message: string;
}

/** All that a store holds. Only a state has `skipped` entries, such as sockets. */
export interface Listing {
  artifacts: Artifact[];
  nodes: Node[];
  skipped: Skipped[];
}

export interface Progress {
  state: "queued" | "running" | "finished";
  /** Of any status, once it has finished. */
  result: Result | null;
}

interface Listed {
  orgId: string;
  runId: string;
  /** Only a gateway says. */
  host?: string;
}

export interface Runs {
  runs: (Listed & { bytes: number; files: number; stateBytes: number; lastUsedAt: string; expiresAt: string | null })[];
  /** What these hold is missing from the list. */
  unreachableHosts: string[];
}

export interface Operations {
  operations: (Listed & {
    id: string;
    state: "queued" | "running";
    ageMs: number;
    cpuTimeMs: number | null;
    memoryBytes: number | null;
  })[];
  /** The newest first. */
  failures: (Listed & { id: string; op: string; status: string; reason: string | null; ageMs: number })[];
  unreachableHosts: string[];
}

export interface Health {
  status: "GO" | "NO_GO";
  proxyOnly: "GO" | "NO_GO";
  development?: boolean;
  checks?: { name: string; ok: boolean; detail: string; fix: string | null }[];
}

export interface Manifest {
  schemaVersion?: number;
  profiles: Record<string, { limits?: Record<string, unknown> }>;
}

export interface Profile {
  description: string;
  executables: string[];
  /** The programs on `path` that only `allowAll` starts. */
  otherPrograms?: string[];
  executableRoots: string[];
  path: string[];
  browser: string | null;
  network: Network[];
  egress: string[];
  limits: Record<string, unknown>;
}

export interface ManifestView {
  manifest: Manifest;
  hash: string;
  profiles: Record<string, Profile>;
}

export interface Keys {
  keys: { keyId: string; algorithm: string; publicKey: string; retired: boolean }[];
}

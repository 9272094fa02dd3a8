/** A live sandbox: many commands, a lasting shell and Python, files and ports. */

import { posix } from "node:path";

import { checked, OperationFailed, SandboxEnded } from "../errors.js";
import { Files } from "../files.js";
import { checkArgv, inlineInput } from "../programs.js";
import type { Result } from "../result.js";
import { words } from "../script.js";
import type { Envelope, Receipt } from "../shape.js";
import { Store } from "../store.js";
import { assignments, TOOL, underEnvironment } from "../tool.js";
import type * as types from "../types.js";
import { freshName, INLINE_MAX_BYTES, refuseUnknown } from "../wire.js";
import type { Channel } from "./channel.js";
import { Command } from "./command.js";
import { Connection } from "./connection.js";
import { SandboxFiles } from "./files.js";
import { Job, type CommandResult } from "./job.js";
import { finalResult, forker, removeSnapshot, type Opened, type Status } from "./opening.js";
import { PythonResult } from "./python.js";
import { insist } from "./retries.js";

const DEFAULT_TIMEOUT_MS = 600_000;
const DEFAULT_SESSION = "main";

const quoted = (word: string) => `'${word.replaceAll("'", "'\\''")}'`;

/** A command's status but `ok` throws its own `OperationError`, unless `check` is false. An exit code never throws. */
export class Sandbox {
  /** `RUN/ID`, which is all that `Client.attach` needs. */
  readonly id: string;
  readonly files: SandboxFiles;
  readonly #opened: Opened;
  readonly #channel: Channel;
  readonly #sessions = new Map<string, Promise<void>>();
  /** The Python calls under way, oldest first, each with its context. */
  readonly #calls = new Map<Promise<{ job: Job }>, string>();
  #closing: Promise<Result> | undefined;
  #isClosed = false;

  /** @internal */
  constructor(opened: Opened) {
    [this.#opened, this.#channel] = [opened, opened.channel];
    this.id = `${this.opening.runId}/${this.opening.id}`;
    this.files = new SandboxFiles(this.#channel);
  }

  /** The signed read-back of the sandbox as it opened. */
  get opening(): Envelope {
    return this.#channel.opening;
  }

  /** The store of its run, which gets its outputs when it ends. */
  get outputs(): Files {
    return new Files(new Store(this.#channel.service, this.opening));
  }

  async run(argv: readonly string[], options: types.CommandOptions = {}): Promise<CommandResult> {
    return (await this.#launch(argv, { timeoutMs: DEFAULT_TIMEOUT_MS, ...defined(options) })).job.wait();
  }

  /** Its stdin stays open, unless `stdin` is given. */
  async start(argv: readonly string[], options: types.JobOptions = {}): Promise<Job> {
    const { job } = await this.#launch(argv, options, options.stdin === undefined);
    if (job.pid === undefined) await job.wait();
    return job;
  }

  /** A command by its id, with its output from the start, whichever process started it. */
  async job(id: string, options: types.SendOptions = {}): Promise<Job> {
    return new Job(await Command.start(this.#channel, id), options);
  }

  /** The ids of the commands that run now. */
  async jobs(): Promise<string[]> {
    return (await insist<Status>(this.#channel.service, "GET", this.#channel.route)).commands;
  }

  /** Runs `script` in a bash that lasts. With `cwd` or `env` it runs in a subshell, and changes nothing there. */
  async shell(script: string, options: types.ShellOptions = {}): Promise<CommandResult> {
    const { session = DEFAULT_SESSION, cwd, env, ...rest } = options;
    const steps = assignments(env).map((assignment) => `export ${quoted(assignment)}`);
    if (cwd !== undefined) steps.unshift(`cd -- ${quoted(cwd)}`);
    const whole = steps.length ? `(${steps.join(" && ")} && eval ${quoted(script)})` : script;
    await this.#startSession("shell-start", session);
    return this.run([TOOL, "shell", session, ...words(whole)], rest);
  }

  /** Runs `code` in a Python that keeps its variables. The code's own exception is the result's `error`. */
  async python(code: string, options: types.PythonOptions = {}): Promise<PythonResult> {
    const { context = DEFAULT_SESSION, venv, interpreter: named, check, ...rest } = options;
    if (venv !== undefined && named !== undefined) throw new TypeError("give `interpreter` or `venv`, not both");
    const interpreter = venv === undefined ? (named ?? "python3") : posix.join(venv, "bin/python");
    const argv = [TOOL, "python", context, interpreter, ...words(code)];
    const call = this.#startSession("python-start", context, interpreter).then(() => {
      return this.#launch(argv, { timeoutMs: DEFAULT_TIMEOUT_MS, ...defined(rest), check: false });
    });
    this.#calls.set(call, context);
    try {
      const { job, command } = await call;
      return checked(new PythonResult(command, await job.wait()), check);
    } finally {
      this.#calls.delete(call);
    }
  }

  /** Raises `KeyboardInterrupt` in the call that this object has under way in `context`. Its variables stay. */
  async interrupt(context = DEFAULT_SESSION): Promise<void> {
    const [call] = [...this.#calls].find(([, name]) => name === context) ?? [];
    await (await call?.catch(() => undefined))?.job.signal("SIGINT");
  }

  /** A socket to a port on the sandbox's loopback, whatever its network. */
  connect(port: number): Promise<Connection> {
    return Connection.open(this.#channel, port);
  }

  /** Keeps its files as they are now, beyond the sandbox and the daemon. */
  snapshot(): Promise<types.Snapshot> {
    return this.#channel.service.call("POST", `${this.#channel.route}/snapshots`);
  }

  /** New sandboxes with its files, state, options and `env`, and none of its processes. It gives all or none. */
  async fork(count = 1, changes: types.ForkOptions = {}): Promise<Sandbox[]> {
    if (!Number.isInteger(count) || count < 0) throw new RangeError(`${count} is not a number of forks`);
    const [openFrom, snapshot] = [forker(this.#opened, changes), await this.snapshot()];
    const attempts = await Promise.allSettled(Array.from({ length: count }, () => openFrom(snapshot)));
    const forks = attempts.flatMap((attempt) => (attempt.status === "fulfilled" ? [new Sandbox(attempt.value)] : []));
    // The forks matter more than the room.
    await removeSnapshot(this.#channel.service, this.opening.orgId, snapshot).catch(() => undefined);
    const failure = attempts.find((attempt) => attempt.status === "rejected");
    if (!failure) return forks;
    await Promise.allSettled(forks.map((fork) => fork.close()));
    throw failure.reason;
  }

  /** The verified receipts of all commands that have ended, in that order. */
  receipts(): Promise<Receipt[]> {
    return this.#channel.receipts();
  }

  /** Ends it and all its commands, and verifies the whole chain. Another call gives the same result. */
  async close({ check = true } = {}): Promise<Result> {
    this.#closing ??= this.#finish().catch((error) => {
      this.#closing = undefined;
      throw error;
    });
    return checked(await this.#closing, check);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (!this.#closing) await this.close();
  }

  async #finish(): Promise<Result> {
    const { service, route } = this.#channel;
    const raw = await service.verify(await insist(service, "POST", `${route}/close`), this.#opened.sent);
    this.#isClosed = true;
    await this.#channel.conclude(raw);
    return finalResult(raw, this.#opened.sent);
  }

  async #launch(argv: readonly string[], options: types.JobOptions, keepsStdin = false) {
    const { id = freshName("cmd"), cwd, env, stdin, timeoutMs, outputMaxBytes, mergeStreams, ...more } = options;
    const { terminal: size, check, signal, ...unknown } = more;
    refuseUnknown(unknown);
    checkArgv(argv);
    if (this.#isClosed) throw new SandboxEnded("sandbox_ended", "the sandbox was closed");
    const data = typeof stdin === "string" ? Buffer.from(stdin) : stdin;
    const large = data && data.length > INLINE_MAX_BYTES ? data : undefined;
    const terminal = size && ("rows" in size ? size : { rows: size[0], columns: size[1] });
    const request = {
      ...{ id, argv: [...underEnvironment({ ...this.#opened.env, ...env }, argv)], cwd, terminal },
      ...{ timeoutMs: timeoutMs ?? undefined, outputMaxBytes, mergeStreams },
      ...(large || keepsStdin ? { openStdin: true } : inlineInput(stdin)),
    };
    const command = await Command.start(this.#channel, request, signal);
    return { command, job: new Job(command, { check, signal }, large) };
  }

  /** Once for each session, and again after a failure. */
  #startSession(...verb: string[]): Promise<void> {
    const key = JSON.stringify(verb);
    const start = async () => {
      const result = await this.run([TOOL, ...verb]);
      if (result.exitCode !== 0) throw new OperationFailed(`cannot start the session: ${result}`, result);
    };
    const started = this.#sessions.get(key) ?? start();
    this.#sessions.set(key, started);
    started.catch(() => this.#sessions.delete(key));
    return started;
  }
}

/** So that an option that is `undefined` hides no default. */
function defined<T extends object>(options: T): T {
  return Object.fromEntries(Object.entries(options).filter(([, value]) => value !== undefined)) as T;
}

/** A development daemon of the client's own, which ends with it. */

import { spawn, type ChildProcess } from "node:child_process";
import { chmodSync, closeSync, mkdtempSync, openSync, readFileSync, rmSync } from "node:fs";
import { connect, type Socket } from "node:net";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { SetupError } from "./errors.js";

const START_TIMEOUT_MS = 120_000;
const running = new Set<PrivateDaemon>();
let watchingExit = false;

/** A socket that is there but closed to this user does not count. */
export function nothingListens(path: string): Promise<boolean> {
  return new Promise((answer) => {
    const probe = connect(path, () => {
      probe.destroy();
      answer(false);
    });
    probe.on("error", ({ code }: NodeJS.ErrnoException) => answer(code === "ENOENT" || code === "ECONNREFUSED"));
  });
}

/** A daemon that ended well has taken its log with it. */
function readLog(file: string): string {
  try {
    return readFileSync(file, "utf8").trimEnd();
  } catch {
    return "";
  }
}

export class PrivateDaemon {
  readonly #folder = mkdtempSync(resolve(tmpdir(), "sandbox-"));
  readonly socket = join(this.#folder, "socket");
  readonly #child: ChildProcess;
  readonly #ended: Promise<void>;
  #failure: string | undefined;

  private constructor(binary: string) {
    const logFile = join(this.#folder, "log");
    const log = openSync(logFile, "wx", 0o600);
    // Under root each operation has a uid of its own, which must pass through here.
    chmodSync(this.#folder, 0o711);
    const ending = ["--until-stdin-closes", "--remove-at-end", this.#folder];
    this.#child = spawn(binary, ["serve", "--development", "--socket", this.socket, ...ending], {
      env: { ...process.env, HUMANWORK_SANDBOX_ROOT: join(this.#folder, "root") },
      stdio: ["pipe", "ignore", log],
      // Ctrl-C is for the caller, who then needs the daemon to cancel.
      detached: true,
    });
    closeSync(log);
    this.#ended = new Promise<string>((end) => {
      this.#child.on("error", ({ code }: NodeJS.ErrnoException) => {
        end(`${code}; put it on PATH, or name it in SANDBOX_SUPERVISOR_BIN`);
      });
      this.#child.on("exit", () => end(`it ended\n${readLog(logFile)}`));
    }).then((why) => void (this.#failure = why));
  }

  static async start(binary: string): Promise<PrivateDaemon> {
    const [daemon, deadline] = [new PrivateDaemon(binary), performance.now() + START_TIMEOUT_MS];
    while (await nothingListens(daemon.socket)) {
      if (performance.now() > deadline) daemon.#child.kill("SIGKILL");
      if (daemon.#failure !== undefined) {
        await daemon.stop();
        throw new SetupError(`cannot start a private daemon (${binary}): ${daemon.#failure}`);
      }
      await sleep(5);
    }
    // A program that forgets `close` still ends, and leaves nothing.
    daemon.#child.unref();
    (daemon.#child.stdin as Socket).unref();
    running.add(daemon);
    if (!watchingExit) {
      watchingExit = true;
      process.on("beforeExit", () => running.forEach((left) => void left.stop()));
      process.on("exit", () => running.forEach((left) => left.#removeFolder()));
    }
    return daemon;
  }

  async stop(): Promise<void> {
    running.delete(this);
    this.#child.ref();
    this.#child.stdin?.destroy();
    await this.#ended;
    this.#removeFolder();
  }

  #removeFolder(): void {
    try {
      rmSync(this.#folder, { recursive: true, force: true });
    } catch {
      // What a program made unremovable stays in the temporary folder.
    }
  }
}

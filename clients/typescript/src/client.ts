/** The client of a supervisor, a worker or a gateway. */

import { ProtocolError } from "./errors.js";
import { Files } from "./files.js";
import { explain } from "./hints.js";
import { readObject } from "./http.js";
import { cancel, Operation } from "./operation.js";
import { execDispatch, newDispatch, type Names } from "./programs.js";
import { Result } from "./result.js";
import { pythonArgv } from "./script.js";
import { refusal, Service } from "./service.js";
import type * as types from "./types.js";
import { checkedId, freshName, own, refuseUnknown } from "./wire.js";

/**
 * Works in one run, whose operations share `files` and `state`.
 *
 * A status but `ok` throws its own `OperationError`, unless `check` is false. An exit code never throws.
 */
export class Client {
  #service: Service;
  readonly #names: Names;
  readonly #route: string;

  constructor(options: types.ClientOptions = {}) {
    const { org = "local", run = freshName("run") } = options;
    this.#service = new Service(options);
    this.#names = { orgId: checkedId("org", org), runId: checkedId("run", run) };
    this.#route = `runs/${org}/${run}`;
  }

  /** A client for another run of this org, by default a new one, on the same service. */
  forRun(run?: string): Client {
    const other = new Client({ org: this.#names.orgId, run });
    other.#service = this.#service;
    return other;
  }

  get runId(): string {
    return this.#names.runId;
  }

  /** The store that takes outputs and gives inputs. */
  get files(): Files {
    return new Files(this.#service, `${this.#route}/artifacts`);
  }

  /** The lasting folder that an operation with `state` sees at `/workspace/state`. */
  get state(): Files {
    return new Files(this.#service, `${this.#route}/state`);
  }

  async run(argv: readonly string[], { check, signal, ...options }: types.ExecOptions = {}): Promise<Result> {
    return this.dispatch(await this.prepare(argv, options), { check, signal });
  }

  /** Runs `code` as the script `/tmp/main.py`. */
  async python(code: string, options?: types.ExecOptions): Promise<Result> {
    return this.run(pythonArgv(code), options);
  }

  /** Starts a program or a prepared dispatch, and yields its output as it is written. */
  async stream(job: readonly string[] | types.Dispatch, options: types.ExecOptions = {}): Promise<Operation> {
    const { check, signal, ...rest } = options;
    const prepared = typeof job === "object" && "op" in job;
    if (prepared) refuseUnknown(rest);
    return Operation.start(this.#service, prepared ? job : await this.prepare(job, rest), true, { check, signal });
  }

  async browse(steps: types.BrowserStep[], options: types.BrowserOptions = {}): Promise<Result> {
    const { profile = "browser", timeoutMs, check, signal, ...unknown } = options;
    refuseUnknown(unknown);
    const browser = own(await this.#service.profiles(), profile)?.browser;
    const allowedExecutables = browser ? [browser] : [];
    const dispatch = newDispatch(this.#names, "browser_action", { steps, profile });
    return this.dispatch({ ...dispatch, timeoutMs, network: "proxy-only", allowedExecutables }, { check, signal });
  }

  /** The dispatch that `run` would send, with a fresh id and exact paths. */
  async prepare(argv: readonly string[], options: Omit<types.ExecOptions, keyof types.SendOptions> = {}) {
    return execDispatch(this.#names, argv, options, await this.#service.profiles());
  }

  /** Sends any dispatch, once. After a `TransportError` the same one can be sent again. */
  async dispatch(dispatch: types.Dispatch, options: types.SendOptions = {}): Promise<Result> {
    return (await Operation.start(this.#service, dispatch, false, options)).result();
  }

  cancel(id: string): Promise<types.CancelState> {
    return cancel(this.#service, this.#names, id);
  }

  async progress(id: string): Promise<types.Progress> {
    const route = `${this.#route}/ops/${checkedId("id", id)}`;
    const { state, result: unverified } = await this.#service.call<types.Progress>("GET", route);
    if (unverified == null) return { state, result: null };
    const raw = await this.#service.verify(unverified);
    if (raw.id !== id || raw.orgId !== this.#names.orgId || raw.runId !== this.runId) {
      throw new ProtocolError("the result is another operation's");
    }
    const result = new Result(raw);
    result.hints.push(...explain(raw));
    return { state, result };
  }

  /** Removes all that the run holds. */
  async deleteRun(): Promise<void> {
    await this.#service.call("DELETE", this.#route);
  }

  /** A NO_GO is an answer, not an error. */
  async health(): Promise<types.Health> {
    const answer = await this.#service.send("GET", "health");
    const health = await readObject(answer);
    if (!("status" in health)) throw refusal(health, answer.statusCode);
    return health as unknown as types.Health;
  }

  manifest(): Promise<types.ManifestView> {
    return this.#service.call("GET", "manifest");
  }

  keys(): Promise<types.Keys> {
    return this.#service.call("GET", "keys");
  }

  /** Closes the connections and ends any private daemon, for all clients of `forRun` too. */
  close(): Promise<void> {
    return this.#service.close();
  }
}

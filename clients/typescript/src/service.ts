/** One service, as all of a client's runs share it: connections, keys and the manifest. */

import type { IncomingMessage, OutgoingHttpHeaders } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";

import { EvidenceError, OperationCancelled, OperationDenied, ProtocolError } from "./errors.js";
import { RequestRefused, SandboxEnded, SetupError } from "./errors.js";
import { readObject, Transport, type Body } from "./http.js";
import { defaultPinFile, pin, readKeys, readPinned } from "./keys.js";
import { nothingListens, PrivateDaemon } from "./private.js";
import type { Envelope } from "./shape.js";
import { respell } from "./spelling.js";
import type { ClientOptions, Dispatch, Keys, ManifestView, Profile } from "./types.js";
import { Verifier, type Received } from "./verify.js";
import { isObject, refuseUnknown } from "./wire.js";

const DEFAULT_SOCKET = "/run/sandbox-supervisor/supervisor.sock";
const MANIFEST_LIFETIME_MS = 30_000;
const REPEATS_ANSWERED_MS = 600_000;
const PAUSE_MAX_SECONDS = 30;
const OPTIONS =
  "socket url token ca org run expire maxWaitMs trustedKeys pinFile manifest pins development binary verify".split(" ");

export function refusal({ error }: Record<string, unknown>, status?: number): Error {
  if (!isObject(error) || typeof error.code !== "string" || typeof error.message !== "string") {
    return new ProtocolError(`HTTP ${status}, with neither a result nor an error`);
  }
  const message = respell(error.message);
  // A gateway's own denial has no result.
  if (error.code === "denied") return new OperationDenied(message);
  if (error.code === "sandbox_ended") return new SandboxEnded(error.code, message);
  return new RequestRefused(error.code, message, typeof error.field === "string" ? error.field : null);
}

export class Service {
  /** Dispatches that no service has accepted yet, each with its org, run and id. A cancel aborts them. */
  readonly waiting = new Map<AbortController, string>();
  readonly maxWaitMs: number;
  readonly #discarded = new Map<string, number>();
  readonly #options: ClientOptions;
  readonly #pinFile: string | undefined;
  #transport: Transport;
  #closing = new AbortController();
  #private: Promise<PrivateDaemon | undefined> | undefined;
  #verifier: Verifier | undefined;
  #profiles: { fetched: number; byName: Record<string, Profile> } | undefined;

  constructor(options: ClientOptions) {
    // A misspelt `trustedKeys` would otherwise mean trusting whoever answers first.
    refuseUnknown(Object.fromEntries(Object.entries(options).filter(([key]) => !OPTIONS.includes(key))));
    const { url, socket, trustedKeys, pinFile } = options;
    if (url !== undefined && socket !== undefined) throw new SetupError("give `socket` or `url`, not both");
    this.#options = options;
    this.maxWaitMs = options.maxWaitMs ?? Infinity;
    this.#transport = new Transport(socket || process.env.HUMANWORK_SANDBOX_SUPERVISOR_SOCK || DEFAULT_SOCKET, options);
    if (trustedKeys !== undefined) this.#verifier = new Verifier(trustedKeys, options);
    else if (url !== undefined) this.#pinFile = pinFile ?? defaultPinFile(this.#transport.name);
  }

  /** Aborted by the next `close`. */
  get closing(): AbortSignal {
    return this.#closing.signal;
  }

  get isLocal(): boolean {
    return this.#options.url === undefined;
  }

  async #findDaemon(): Promise<PrivateDaemon | undefined> {
    const { url, development, binary } = this.#options;
    if (url !== undefined || development !== true || !(await nothingListens(this.#transport.name))) return undefined;
    const daemon = await PrivateDaemon.start(binary || process.env.SANDBOX_SUPERVISOR_BIN || "sandbox-supervisor");
    this.#transport = new Transport(daemon.socket, {});
    return daemon;
  }

  async send(method: string, route: string, headers: OutgoingHttpHeaders = {}, body: Body = "") {
    await (this.#private ??= this.#findDaemon());
    return this.#transport.send(method, `/v1/sandbox/${route}`, headers, body);
  }

  /** Posts a dispatch, and again for as long as the service says to come back later. */
  async sendInTurn(route: string, headers: OutgoingHttpHeaders, body: string, key: string): Promise<IncomingMessage> {
    const [giveUp, waiting] = [performance.now() + this.maxWaitMs, new AbortController()];
    this.waiting.set(waiting, key);
    try {
      for (let spread = 0.5; ; spread = Math.min(spread + 0.5, 3)) {
        const answer = await this.send("POST", route, headers, body);
        const seconds = answer.headers["retry-after"] ?? "";
        if (answer.statusCode === 200 || !/^\d+$/.test(seconds)) return answer;
        const [refused, left] = [await readObject(answer), giveUp - performance.now()];
        const isBusy = isObject(refused.error) && ["at_capacity", "org_limit"].includes(String(refused.error.code));
        if (!isBusy || left <= 0) throw refusal(refused, answer.statusCode);
        const pause = Math.min(Math.max(Number(seconds), 1), PAUSE_MAX_SECONDS) * 1000 * (1 + spread * Math.random());
        await sleep(Math.min(pause, left), undefined, waiting).catch(() => {
          throw new OperationCancelled("cancelled: it was still waiting for its turn");
        });
      }
    } finally {
      this.waiting.delete(waiting);
    }
  }

  /** Anything but a success is an error. */
  async expect(method: string, route: string, headers?: OutgoingHttpHeaders, body?: Body): Promise<IncomingMessage> {
    const answer = await this.send(method, route, headers, body);
    if (Number(answer.statusCode) >= 300) throw refusal(await readObject(answer), answer.statusCode);
    return answer;
  }

  async call<T>(method: string, route: string, headers?: OutgoingHttpHeaders, body?: Body): Promise<T> {
    return (await readObject(await this.expect(method, route, headers, body))) as T;
  }

  async profiles(): Promise<Record<string, Profile>> {
    if (!this.#profiles || performance.now() - this.#profiles.fetched > MANIFEST_LIFETIME_MS) {
      const { profiles } = await this.call<ManifestView>("GET", "manifest");
      this.#profiles = { fetched: performance.now(), byName: profiles };
    }
    return this.#profiles.byName;
  }

  async #listedKeys(): Promise<string> {
    const { keys } = await this.call<Keys>("GET", "keys");
    const pem = keys.flatMap(({ algorithm, publicKey }) => (algorithm === "ed25519" ? [publicKey] : [])).join("\n");
    readKeys(pem, "the service's keys");
    return pem;
  }

  /** Called before a dispatch too, so that trouble with keys shows before anything runs. */
  async verifier(): Promise<Verifier | undefined> {
    if (this.#options.verify === false) return undefined;
    if (!this.#verifier) {
      const file = this.#pinFile;
      const pinned = file && ((await readPinned(file)) ?? (await pin(file, await this.#listedKeys())));
      this.#verifier = new Verifier(pinned || (await this.#listedKeys()), this.#options);
    }
    return this.#verifier;
  }

  verify(raw: unknown, sent?: Dispatch, received?: Received): Promise<Envelope> {
    return this.#believe(raw, (verifier) => verifier.verify(raw, sent, received));
  }

  verifyOpening(raw: unknown, sent?: Dispatch): Promise<Envelope> {
    return this.#believe(raw, (verifier) => verifier.verifyOpening(raw, sent));
  }

  async #believe(raw: unknown, check: (verifier: Verifier) => Envelope): Promise<Envelope> {
    try {
      const verifier = await this.verifier();
      return verifier ? check(verifier) : (raw as Envelope);
    } catch (error) {
      const byNewKey = error instanceof EvidenceError && error.rule === "key";
      if (!byNewKey || this.#options.trustedKeys !== undefined) throw error;
      if (this.#options.url !== undefined) {
        const advice = `if the service's keys have changed, add it to ${this.#pinFile}`;
        throw new EvidenceError(error.rule, error.field, `${error.detail}; ${advice}`);
      }
      // The daemon has restarted with a new key.
      this.#verifier = new Verifier(await this.#listedKeys(), this.#options);
      return check(this.#verifier);
    }
  }

  /** Deletes these files, now or once no repeat can need them, and any that have come due. */
  async discard(routes: string[], afterRepeats: boolean): Promise<void> {
    const due = performance.now() + (afterRepeats ? REPEATS_ANSWERED_MS : 0);
    for (const route of routes) this.#discarded.set(route, due);
    await this.#deleteDue(performance.now());
  }

  async #deleteDue(now: number): Promise<void> {
    for (const [route, due] of this.#discarded) {
      // The caller has the content, so a failure costs only room.
      if (due <= now && this.#discarded.delete(route)) await this.call("DELETE", route).catch(() => undefined);
    }
  }

  async close(): Promise<void> {
    for (const waiting of this.waiting.keys()) waiting.abort();
    this.#closing.abort();
    this.#closing = new AbortController();
    await this.#deleteDue(Infinity);
    const daemon = await this.#private?.catch(() => undefined);
    this.#transport.close();
    await daemon?.stop();
  }
}

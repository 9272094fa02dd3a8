/** When a request that is safe to repeat is sent again. */

import type { IncomingMessage } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";

import { isRefusal, TransportError } from "../errors.js";
import { readObject, SENDING_JSON, type Body } from "../http.js";
import { refusal, type Service } from "../service.js";

const PAUSES_MS = [0, 100, 200, 400, 800, 1600, 3200, 6400, 12_800];
const BUSY_PAUSE_MAX_MS = 2000;

/** Anything but a success is an error. A load balancer's own page counts as a lost connection. */
export async function ask(service: Service, method: string, route: string, body?: Body): Promise<IncomingMessage> {
  const answer = await service.send(method, route, typeof body === "string" ? SENDING_JSON : {}, body);
  const status = Number(answer.statusCode);
  if (status < 300) return answer;
  if (status > 501 && !answer.headers["content-type"]?.includes("json")) {
    answer.resume();
    throw new TransportError(`HTTP ${status} from a proxy on the way`);
  }
  throw refusal(await readObject(answer), status);
}

export class Retries {
  readonly #closing: AbortSignal;
  readonly #since = performance.now();
  #losses = 0;

  constructor(readonly service: Service) {
    this.#closing = service.closing;
  }

  noteProgress(): void {
    this.#losses = 0;
  }

  /** Pauses before the next attempt, or throws `error` if there is to be none. */
  async after(error: unknown, mayRepeat = true): Promise<void> {
    const pause = this.#busyPause(error) ?? (mayRepeat && this.#isLoss(error) ? PAUSES_MS[this.#losses++] : undefined);
    if (pause === undefined || this.#closing.aborted) throw error;
    await sleep(pause);
    if (this.#closing.aborted) throw error;
  }

  #busyPause(error: unknown): number | undefined {
    const waited = performance.now() - this.#since;
    if (!isRefusal(error, "at_capacity", "org_limit") || waited >= this.service.maxWaitMs) return undefined;
    return Math.min(50 + waited / 4, BUSY_PAUSE_MAX_MS, this.service.maxWaitMs - waited) * (0.5 + Math.random() / 2);
  }

  /** A local daemon that no longer listens has taken its sandboxes with it. */
  #isLoss(error: unknown): boolean {
    if (error instanceof TransportError) return error.mayHaveBeenSent || !this.service.isLocal;
    return isRefusal(error, "worker_unavailable", "run_host_unavailable", "ledger_unavailable");
  }
}

/** The answer to a request that does no harm if it arrives twice. */
export async function insist<T>(service: Service, method: string, route: string, body?: Body): Promise<T> {
  for (const retries = new Retries(service); ; ) {
    try {
      return (await readObject(await ask(service, method, route, body))) as T;
    } catch (error) {
      await retries.after(error);
    }
  }
}

/** The way to one live sandbox: its route, its opening, and the receipts that have come along it. */

import { demand } from "../errors.js";
import { objects } from "../http.js";
import { Chain, liveOf } from "../receipts.js";
import type { Service } from "../service.js";
import type { Envelope, Receipt } from "../shape.js";
import type { CommandRequest } from "../types.js";
import type { Received } from "../verify.js";
import { ask, Retries } from "./retries.js";

/** With this many receipts beyond a gap it is fetched: another process's commands may have left it. */
const AHEAD_MAX = 1024;

export class Channel {
  readonly #chain: Chain;

  constructor(readonly service: Service, readonly route: string, readonly opening: Envelope) {
    this.#chain = new Chain(opening);
  }

  /** Verifies the receipt that ended a command's output. */
  async accept(raw: unknown, request: CommandRequest | undefined, received: Received): Promise<Receipt> {
    const [receipt, { ahead, end }] = [await this.#add(raw, request, received), this.#chain];
    // The command has its answer, and closing reports a gap that stays.
    if (ahead.size && ahead.size % AHEAD_MAX === 0) await this.#fetch(end.seq).catch(() => undefined);
    return receipt;
  }

  /** Every receipt so far, with all that this client has seen among them. */
  async receipts(): Promise<Receipt[]> {
    const seen = Math.max(this.#chain.end.seq, ...this.#chain.ahead.keys());
    const [fresh, receipts]: [Chain, Receipt[]] = [new Chain(this.opening), []];
    await this.#fetch(0, (receipt) => {
      fresh.add(receipt);
      receipts.push(receipt);
    });
    const isWhole = receipts.length >= seen && receipts.every(({ seq }, index) => seq === index + 1);
    demand(isWhole, "chain", "seq", "a receipt is missing");
    return receipts;
  }

  /** Demands that the verified final result binds the whole chain. */
  async conclude(result: Envelope): Promise<void> {
    if (!(await this.service.verifier())) return;
    if (Number(liveOf(result)?.receipts) > this.#chain.end.seq) await this.#fetch(this.#chain.end.seq);
    this.#chain.close(result);
  }

  async #add(raw: unknown, request?: CommandRequest, received?: Received): Promise<Receipt> {
    const verifier = await this.service.verifier();
    const receipt = verifier?.verifyReceipt(raw, this.opening, request, received) ?? (raw as Receipt);
    this.#chain.add(receipt);
    return receipt;
  }

  async #fetch(after: number, use?: (receipt: Receipt) => void): Promise<void> {
    for (const retries = new Retries(this.service); ; ) {
      try {
        const answer = await ask(this.service, "GET", `${this.route}/receipts?after=${after}`);
        for await (const line of objects(answer, true)) {
          const receipt = await this.#add(line);
          after = receipt.seq;
          use?.(receipt);
        }
        return;
      } catch (error) {
        await retries.after(error);
      }
    }
  }
}

/** The rules on a live sandbox's evidence: its opening, its receipts, and the chain that its result binds. */

import { demand } from "./errors.js";
import type { Envelope, Receipt } from "./shape.js";
import type { CommandRequest } from "./types.js";
import type { Received } from "./verify.js";
import { canonical, digest, isObject, signedBytes, STREAMS } from "./wire.js";

/** The last record of an unbroken chain. The opening has the `seq` 0. */
interface End {
  seq: number;
  link: string;
}

interface Place extends End {
  previous: string;
}

export const linkOf = (record: Envelope | Receipt) => digest(signedBytes(record));
export const liveOf = ({ extensions: { live } }: Envelope) => (isObject(live) ? live : undefined);

export function checkOpening(result: Envelope): void {
  demand(result.op === "open_sandbox", "live", "op", "must be open_sandbox");
  demand(liveOf(result)?.state === "open", "live", "extensions.live.state", "must be open");
  demand(result.status === "ok", "live", "status", "must be ok in an opening");
}

/** An opening is no result: it says nothing of how the sandbox ended, or of what is left of it. */
export function checkEnded(result: Envelope): void {
  const isBound = "live" in result.extensions;
  demand(!isBound || liveOf(result)?.state === "closed", "live", "extensions.live.state", "must be closed");
  const mustBind = result.op === "open_sandbox" && result.status === "ok";
  demand(isBound || !mustBind, "live", "extensions.live", "must bind the sandbox's receipts");
}

function ofThisSandbox<T extends object>(record: T, expected: Partial<T>): void {
  for (const [field, value] of Object.entries(expected)) {
    demand(record[field as keyof T] === value, "live", field, "is not this sandbox's");
  }
}

export function checkReceipt(found: Receipt, opening: Envelope, request?: CommandRequest, received?: Received): void {
  const { orgId, runId, id: sandboxId } = opening;
  ofThisSandbox(found, { orgId, runId, sandboxId, openingLink: linkOf(opening) });
  demand(found.seq > 0, "chain", "seq", "must be at least 1");
  if (request) {
    demand(found.id === request.id, "dispatch", "id", "is not this command's");
    demand(found.requestHash === digest(canonical(request)), "dispatch", "requestHash", "is not this command's");
  }
  for (const stream of received ? STREAMS : []) {
    demand(received?.[stream] === found[`${stream}Hash`], "content", stream, "does not match its signed hash");
  }
  const matches = digest(canonical({ message: found.message, payload: found.payload })) === found.detailsHash;
  demand(matches, "content", "detailsHash", "is not the hash of message and payload");
}

/** Takes a sandbox's verified receipts in any order. It remembers only how far they are unbroken, and those beyond. */
export class Chain {
  readonly end: End;
  readonly ahead = new Map<number, Place>();

  constructor(readonly opening: Envelope) {
    this.end = { seq: 0, link: linkOf(opening) };
  }

  /** A repeat changes nothing. */
  add(receipt: Receipt): void {
    const { end, ahead } = this;
    const place = { seq: receipt.seq, previous: receipt.previous, link: linkOf(receipt) };
    const known = place.seq === end.seq ? end : ahead.get(place.seq);
    demand(!known || known.link === place.link, "chain", "seq", `two receipts are number ${place.seq}`);
    if (place.seq > end.seq) ahead.set(place.seq, place);
    for (let next; (next = ahead.get(end.seq + 1)); ahead.delete(next.seq)) {
      demand(next.previous === end.link, "chain", "previous", `receipt ${next.seq} does not follow the one before`);
      [end.seq, end.link] = [next.seq, next.link];
    }
  }

  /** Holds a verified result to bind just the receipts that were added. One that a crash left binds none. */
  close(result: Envelope): void {
    const { opening, end, ahead } = this;
    const { id, orgId, runId, dispatchHash, signature } = opening;
    ofThisSandbox(result, { id, orgId, runId, dispatchHash });
    const live = liveOf(result);
    if (!live) return;
    demand(result.signature.keyId === signature.keyId, "live", "signature.keyId", "is not this sandbox's");
    demand(live.openingLink === linkOf(opening), "live", "extensions.live.openingLink", "is not this sandbox's");
    const detail = `is ${live.receipts}, and ${end.seq + ahead.size} were given, ${end.seq} without a gap`;
    demand(live.receipts === end.seq && !ahead.size, "chain", "extensions.live.receipts", detail);
    demand(live.head === end.link, "chain", "extensions.live.head", "is not the last record's link");
  }
}

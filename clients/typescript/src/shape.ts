/** Results and receipts have the shapes that the protocol's schema gives them. */

import type { ErrorObject } from "ajv";

import { EvidenceError } from "./errors.js";
import type { Envelope } from "./generated/envelope.js";
import type { Receipt } from "./generated/receipt.js";
import { validateEnvelope, validateReceipt } from "./generated/validate.js";
import { isArtifactPath, isObject } from "./wire.js";

export type { Envelope, Receipt };

/** An unknown field comes first, because it says most about one that was renamed. */
function explained(errors: [ErrorObject]): EvidenceError {
  const { instancePath, params, message } = errors.find(({ params }) => "additionalProperty" in params) ?? errors[0];
  const { missingProperty, additionalProperty } = params;
  const parent = instancePath.replace(/\/(\d+)(?=\/|$)/g, "[$1]").replaceAll("/", ".");
  const member: string | undefined = missingProperty ?? additionalProperty;
  if (member === undefined) return new EvidenceError("shape", parent.slice(1) || "result", String(message));
  const detail = missingProperty ? "is missing" : "is not a field here";
  return new EvidenceError("shape", `${parent}.${member.slice(0, 128)}`.slice(1), detail);
}

function checkShape(raw: unknown, validate: (raw: unknown) => boolean): void {
  // Another version has other fields, and its number says more than the first of them would.
  if (isObject(raw) && (raw.schemaVersion ?? 1) !== 1) throw new EvidenceError("shape", "schemaVersion", "must be 1");
  if (!validate(raw)) throw explained((validate as unknown as { errors: [ErrorObject] }).errors);
}

export function receipt(raw: unknown): Receipt {
  checkShape(raw, validateReceipt);
  if ((raw as Receipt).kind !== "command") throw new EvidenceError("shape", "kind", "must be command");
  // No signature would cover these.
  const unsigned = ["stdout", "stderr", "artifacts", "egress"].find((field) => field in (raw as Receipt));
  if (unsigned) throw new EvidenceError("shape", unsigned, "is not a field here");
  return raw as Receipt;
}

export function envelope(raw: unknown): Envelope {
  checkShape(raw, validateEnvelope);
  const index = (raw as Envelope).artifacts.findIndex(({ path }) => !isArtifactPath(path));
  if (index >= 0) throw new EvidenceError("shape", `artifacts[${index}].path`, "must be relative and normal");
  return raw as Envelope;
}

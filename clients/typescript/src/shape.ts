/** A result has the shape that the protocol's schema gives it. */

import type { ErrorObject } from "ajv";

import { EvidenceError } from "./errors.js";
import type { Envelope } from "./generated/envelope.js";
import { validate } from "./generated/validate.js";
import { isArtifactPath, isObject } from "./wire.js";

export type { Envelope };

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

export function envelope(raw: unknown): Envelope {
  // Another version has other fields, and its number says more than the first of them would.
  if (isObject(raw) && (raw.schemaVersion ?? 1) !== 1) throw new EvidenceError("shape", "schemaVersion", "must be 1");
  if (!validate(raw)) throw explained((validate as unknown as { errors: [ErrorObject] }).errors);
  const index = (raw as Envelope).artifacts.findIndex(({ path }) => !isArtifactPath(path));
  if (index >= 0) throw new EvidenceError("shape", `artifacts[${index}].path`, "must be relative and normal");
  return raw as Envelope;
}

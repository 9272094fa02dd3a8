/** All that can go wrong, with a class for each status but `ok`. */

import type { Result } from "./result.js";

export class SandboxError extends Error {
  override name = this.constructor.name;
}

/** An operation did not end `ok`. It lacks a `result` only if no supervisor was asked. */
export class OperationError extends SandboxError {
  constructor(message: string, readonly result?: Result) {
    super(message);
  }
}

/** Policy refused it. */
export class OperationDenied extends OperationError {}
/** A bare name is no program that the profile approves. */
export class ProgramNotFound extends OperationDenied {}
/** Its deadline passed, or its CPU time ran out. */
export class OperationTimedOut extends OperationError {}
export class OperationCancelled extends OperationError {}
/** The status `error`: it hit a limit, or the sandbox failed. */
export class OperationFailed extends OperationError {}

/** The request was refused with `code`, such as `not_found`, and there is no result. */
export class RequestRefused extends SandboxError {
  constructor(readonly code: string, message: string, readonly field: string | null = null) {
    super(`${message} (${code})`);
  }
}

/** A result came, and must not be believed: its `field` breaks `rule`. */
export class EvidenceError extends SandboxError {
  constructor(readonly rule: string, readonly field: string, readonly detail: string) {
    super(`the result does not verify: ${field}: ${detail}`);
  }
}

/** No whole answer came. With `mayHaveBeenSent`, an operation may have run or be running. */
export class TransportError extends SandboxError {
  constructor(message: string, readonly mayHaveBeenSent = true) {
    super(message);
  }
}

/** The answer is not one that the protocol allows. */
export class ProtocolError extends SandboxError {}
/** An option, a key or a private daemon is unusable. */
export class SetupError extends SandboxError {}

/** All that can go wrong, with a class for each status but `ok`. */

import type { Result } from "./result.js";

export class SandboxError extends Error {
  override name = this.constructor.name;
}

/** An operation or a command did not end `ok`. It lacks a `result` only if no supervisor was asked. */
export class OperationError<R = Result> extends SandboxError {
  constructor(message: string, readonly result?: R) {
    super(message);
  }
}

/** Policy refused it. */
export class OperationDenied<R = Result> extends OperationError<R> {}
/** A bare name is no program that the profile approves. */
export class ProgramNotFound extends OperationDenied {}
/** Its deadline passed, or its CPU time ran out. */
export class OperationTimedOut<R = Result> extends OperationError<R> {}
export class OperationCancelled<R = Result> extends OperationError<R> {}
/** The status `error`: it hit a limit, or the sandbox failed. */
export class OperationFailed<R = Result> extends OperationError<R> {}

/** The request was refused with `code`, such as `not_found`, and there is no result. */
export class RequestRefused extends SandboxError {
  constructor(readonly code: string, message: string, readonly field: string | null = null) {
    super(`${message} (${code})`);
  }
}

/** The live sandbox has ended. The message says why, and `close` still gives its result. */
export class SandboxEnded extends RequestRefused {}

/** A file or a port in a live sandbox failed with `code`, such as `ENOENT`, as it would in `node:fs`. */
export class SystemError extends SandboxError {
  constructor(readonly code: string, readonly errno: number, message: string, readonly path?: string) {
    super(`${code}: ${message}`);
  }
}

/** `Job.wait` gave up, and the job runs on. */
export class WaitTimedOut extends SandboxError {}

/** A result came, and must not be believed: its `field` breaks `rule`. */
export class EvidenceError extends SandboxError {
  constructor(readonly rule: string, readonly field: string, readonly detail: string) {
    super(`the result does not verify: ${field}: ${detail}`);
  }
}

export function demand(holds: unknown, rule: string, field: string, detail: string): asserts holds {
  if (!holds) throw new EvidenceError(rule, field, detail);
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

export const isRefusal = (error: unknown, ...codes: string[]): error is RequestRefused =>
  error instanceof RequestRefused && codes.includes(error.code);

/** Returns the result, or throws the error of its status. */
export function checked<R extends Result<unknown>>(result: R, check = true): R {
  if (!check || result.status === "ok") return result;
  const byStatus = {
    denied: OperationDenied,
    timeout: OperationTimedOut,
    cancelled: OperationCancelled,
    error: OperationFailed,
  };
  throw new byStatus[result.status as keyof typeof byStatus](String(result), result);
}

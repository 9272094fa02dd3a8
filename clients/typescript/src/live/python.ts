/** What a call to a lasting Python gives back. */

import { Result } from "../result.js";
import type { Receipt } from "../shape.js";
import { isObject, STREAMS, type Stream } from "../wire.js";
import type { Command } from "./command.js";
import { described, type CommandResult } from "./job.js";

/** One thing that the code showed, by MIME type. Images are in base64. */
export type Display = Record<string, unknown>;

export interface PythonError {
  name: string;
  message: string;
  traceback: string;
}

const text = (value: unknown) => (typeof value === "string" ? value : null);

/** The code can write anything here, and an output bound can cut a line, so what is no event is passed over. */
function* events(lines: Buffer): Generator<Record<string, unknown>> {
  for (const line of lines.toString().split("\n")) {
    try {
      const event: unknown = JSON.parse(line);
      if (isObject(event)) yield event;
    } catch {
      continue;
    }
  }
}

export class PythonResult extends Result<Receipt> {
  /** The `repr` of the last expression, if there is one and it is not `None`. */
  readonly value: string | null;
  /** Each figure and image, as a PNG. */
  readonly images: Buffer[];
  /** Of the last expression, or else of what was shown last. */
  readonly html: string | null;
  /** All that was shown, and then the last expression, in every form that it has. */
  readonly displays: Display[];
  /** The code's own exception, which is not thrown. */
  readonly error: PythonError | null;

  /** @internal */
  constructor(command: Command, { stdoutData, stderrData }: CommandResult) {
    const output: Record<Stream, Buffer[]> = { stdout: [], stderr: [] };
    const all = [...events(stdoutData)];
    for (const stream of STREAMS) output[stream] = all.map((event) => Buffer.from(text(event[stream]) ?? ""));
    output.stderr.push(stderrData);
    super(...described(command, output));
    const last = (kind: string) => all.map((event) => event[kind]).filter(isObject).at(-1);
    const forms = (type: string) => this.displays.flatMap((display) => text(display[type]) ?? []);
    this.displays = all.map(({ display, value }) => display ?? value).filter(isObject);
    this.value = text(last("value")?.["text/plain"]);
    this.images = forms("image/png").map((data) => Buffer.from(data, "base64"));
    this.html = forms("text/html").at(-1) ?? null;
    const error = last("error");
    const [name, message, traceback] = [error?.name, error?.message, error?.traceback].map(text);
    this.error = error ? { name: name ?? "", message: message ?? "", traceback: traceback ?? "" } : null;
  }

  /** @internal */
  protected override sections(): [string, Buffer][] {
    const error = this.error && (this.error.traceback || `${this.error.name}: ${this.error.message}`);
    return [...super.sections(), ["value", Buffer.from(this.value ?? "")], ["error", Buffer.from(error ?? "")]];
  }
}

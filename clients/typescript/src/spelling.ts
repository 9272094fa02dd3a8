/** Puts this client's names for its options into text that has the protocol's. */

import type { Dispatch } from "./types.js";
import { own } from "./wire.js";

const OPTIONS = { allowedExecutables: "`allow`", runExpireSeconds: "expire" };
const LIMITS = ["memoryMaxBytes", "pidsMax", "cpuTimeMs", "stackBytes"];
// Quoted text is somebody's file name, and a profile's keys are the manifest's.
const WORD = /"[^"]*"|profile's \w+|(?<![\w/-])(\w+)/g;

/** A limit that `sent` did not narrow can be raised only in the profile, so that is named. */
export function respell(text: string, sent?: Dispatch): string {
  return text.replace(WORD, (whole, word = "") => {
    const isProfiles = sent && LIMITS.includes(word) && own(sent.args.limits ?? {}, word) === undefined;
    return isProfiles ? `the profile's ${word}` : (own(OPTIONS, word) ?? whole);
  });
}

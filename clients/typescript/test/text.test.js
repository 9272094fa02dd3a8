// The text that goes to `python`, and the text that a result prints as.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { Result } from "../dist/result.js";
import { pythonArgv } from "../dist/script.js";
import { respell } from "../dist/spelling.js";

const raw = JSON.parse(readFileSync(new URL("../../vectors/results.json", import.meta.url), "utf8")).result;
const printed = (stdout, stderr = "") => String(new Result({ ...raw, stdout, stderr }));

test("code is never cut inside a surrogate pair", () => {
  assert.deepEqual(pythonArgv(`\n${"😀".repeat(30_000)}`).slice(3), [`\n${"😀".repeat(29_999)}`, "😀"]);
});

test("a result shows each stream that has output", () => {
  assert.equal(printed(""), "exit code 0");
  assert.equal(printed("a\tb\r\nhint: c\n", "d"), "exit code 0\nstdout:\n  a\tb\n  hint: c\nstderr:\n  d");
});

test("messages name this client's options", () => {
  const said = respell('raise pidsMax or cpuTimeMs; add "allowedExecutables" to allowedExecutables', {
    args: { limits: { pidsMax: 9 } },
  });
  assert.equal(said, 'raise pidsMax or the profile\'s cpuTimeMs; add "allowedExecutables" to `allow`');
});

test("a long stream shows its end", () => {
  const end = `${"😀".repeat(1999)}!`;
  assert.equal(printed(end), `exit code 0\nstdout:\n  ${end}`);
  assert.equal(printed(`😀${end}`), `exit code 0\nstdout (its end):\n  ${end}`);
});

test("output cannot steer a terminal", () => {
  const shown = printed("\x1b[2J\r\x00\x7f\x9b\u202e\u061cé").split("\n").at(-1);
  assert.equal(shown, "  \\x1b[2J\\r\\x00\\x7f\\x9b\\u202e\\u061cé");
});

// The verifier and the hints give the answers that Rust's do.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { staysInside } from "../dist/folders.js";
import { explain } from "../dist/hints.js";
import { EvidenceError, Verifier } from "../dist/index.js";
import { escapeName, unescapeName } from "../dist/names.js";
import { Chain } from "../dist/receipts.js";
import { digest } from "../dist/wire.js";

const load = (name) => JSON.parse(readFileSync(new URL(`../../vectors/${name}`, import.meta.url), "utf8"));
const results = load("results.json");

function verdict(check) {
  try {
    check();
    return [null, null];
  } catch (error) {
    if (!(error instanceof EvidenceError)) throw error;
    return [error.rule, error.field];
  }
}

test("each result breaks the rule and field that it names", () => {
  assert.ok(results.cases.length > 100);
  for (const { name, rule, field, development, pins, ...given } of results.cases) {
    const result = { ...results.result, ...given.result };
    given.without.forEach((key) => delete result[key]);
    const manifest = given.manifest ? results.manifest : undefined;
    const verifier = new Verifier(results.keys, { development, pins, manifest });
    const received = given.received && { stdout: digest(given.received.stdout), stderr: digest(given.received.stderr) };
    const method = given.signedPart ? "verifySignedPart" : "verify";
    const found = verdict(() => verifier[method](result, given.dispatch ?? undefined, received ?? undefined));
    assert.deepEqual([name, ...found], [name, rule, field]);
  }
});

test("each live sandbox's records break the rule and field that they name", () => {
  const { keys, manifest, dispatch, records, cases } = load("live.json");
  const verifier = new Verifier(keys, { manifest });
  // Only a gateway's ledger holds the signed parts of these records.
  for (const { name, rule, field, command, ...given } of cases.filter(({ signedPart }) => !signedPart)) {
    const found = verdict(() => {
      const chain = new Chain(verifier.verifyOpening(records[given.opening], dispatch));
      const received = command ? { stdout: digest(command.stdout), stderr: digest(command.stderr) } : undefined;
      for (const receipt of given.receipts) {
        chain.add(verifier.verifyReceipt(records[receipt], chain.opening, command?.request, received));
      }
      if (given.result) chain.close(verifier.verify(records[given.result], dispatch));
    });
    assert.deepEqual([name, ...found], [name, rule, field]);
  }
});

test("every field must be there with its type", () => {
  const [verifier, { result }] = [new Verifier(results.keys), load("results.json")];
  for (const outer of ["", "limits", "landlock", "observed", "cleanup", "usage", "signature"]) {
    const members = outer ? result[outer] : result;
    for (const [key, kept] of Object.entries(members)) {
      const expected = ["shape", outer ? `${outer}.${key}` : key];
      delete members[key];
      assert.deepEqual(verdict(() => verifier.verify(result)), expected);
      members[key] = 0.5;
      assert.deepEqual(verdict(() => verifier.verify(result)), expected);
      members[key] = kept;
    }
  }
});

test("hints", () => {
  const { result, dispatch, profile, cases } = load("hints.json");
  for (const given of cases) {
    const hints = explain({ ...result, ...given.result }, { ...dispatch, ...given.dispatch }, profile, given.stderr);
    assert.deepEqual(hints.map(({ text, guess }) => `${guess ? "guess" : "hint"}: ${text}`), given.hints);
  }
});

test("names and links", () => {
  const { names, links } = load("files.json");
  for (const { hex, text } of names) {
    assert.deepEqual([escapeName(Buffer.from(hex, "hex")), unescapeName(text).toString("hex")], [text, hex]);
  }
  assert.deepEqual(links.map(({ path, target }) => ({ path, target, made: staysInside(path, target) })), links);
});

test("keys read as people save them", () => {
  const saved = Buffer.from(`\ufeff# host a\n\n${results.keys}`.replaceAll("\n", " \r\n"));
  assert.equal(new Verifier(saved).verify(results.result).stdout, "42\n");
  assert.throws(() => new Verifier("evidence.pub"), /no `-----BEGIN/);
  assert.throws(() => new Verifier(results.keys.slice(0, 170)), /key 2 is not a whole/);
  assert.throws(() => new Verifier(results.keys.replaceAll("PUBLIC", "PRIVATE")), /private key/);
});

test("a manifest of another version is refused", () => {
  for (const schemaVersion of [2, 0, "1", true, null]) {
    const expected = { name: "SetupError", message: new RegExp(`schemaVersion ${JSON.stringify(schemaVersion)};`) };
    assert.throws(() => new Verifier(results.keys, { manifest: { schemaVersion } }), expected);
  }
  const unversioned = new Verifier(results.keys, { manifest: { profiles: {} } });
  assert.equal(verdict(() => unversioned.verify(results.result))[0], "manifest");
});

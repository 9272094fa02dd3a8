// What a sandbox sends as a folder is hostile.
import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, statSync, symlinkSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";

import * as tar from "tar-stream";

import { ProtocolError } from "../dist/index.js";
import { unpack } from "../dist/live/archive.js";

function folders(context) {
  const top = mkdtempSync(join(tmpdir(), "archive-"));
  context.after(() => rmSync(top, { recursive: true }));
  return ["root", "outside"].map((name) => mkdirSync(join(top, name), { recursive: true }));
}

function archive(...headers) {
  const packed = tar.pack();
  for (const header of headers) packed.entry(header, header.type ? "" : "content");
  packed.finalize();
  return buffer(packed);
}

const save = async (data, root) => unpack(Readable.from([await data]), root);

test("no name and no link leads out", async (context) => {
  const [root, outside] = folders(context);
  for (const name of ["../outside/f", "a/../../outside/f", `${outside}/f`]) {
    await assert.rejects(save(archive({ name }), root), ProtocolError);
  }
  symlinkSync(outside, join(root, "old"));
  const entries = [
    { name: "new", type: "symlink", linkname: outside },
    { name: "new/f" },
    { name: "old/f", mode: 0o6755 },
    { name: "up", type: "symlink", linkname: "../outside" },
    { name: "hard", type: "link", linkname: "absent" },
    { name: "device", type: "character-device" },
  ];
  const skipped = await save(archive(...entries), root);
  assert.deepEqual(skipped.map(({ reason }) => reason), ["not_regular", "not_regular", "conflict", "symlink"]);
  assert.deepEqual([readdirSync(outside), readdirSync(root).sort()], [[], ["new", "old"]]);
  assert.equal(statSync(join(root, "old/f")).mode & 0o7777, 0o755);
});

test("an archive that breaks off replaces nothing", async (context) => {
  const [root] = folders(context);
  await save(archive({ name: "f" }), root);
  await assert.rejects(save((await archive({ name: "f" })).subarray(0, 515), root), ProtocolError);
  await assert.rejects(save(Buffer.alloc(1024, "x"), root), ProtocolError);
  assert.deepEqual([readdirSync(root), readFileSync(join(root, "f"), "utf8")], [["f"], "content"]);
});

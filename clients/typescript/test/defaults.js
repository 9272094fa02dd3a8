// Nothing is lost by default. A scenario runs this beside a folder `tree`, and then compares the copies. $OPTIONS
// reach a service that runs one operation at a time, and refuses a second with the code $BUSY.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { mkdirSync, readdirSync, readFileSync, readlinkSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { test } from "node:test";

import * as sdk from "../dist/index.js";

const LINES = Array.from({ length: 100_000 }, (_, number) => `${number}é\n`).join("");
const WAIT = { allowAll: true, timeoutMs: 600_000 };
const read = (path) => readFileSync(path, "utf8");

function connect(context, options) {
  const client = new sdk.Client({ ...JSON.parse(process.env.OPTIONS), ...options });
  context.after(() => client.close());
  return client;
}

test("output is whole, and leaves nothing in the run", async (context) => {
  const sandbox = connect(context);
  const argv = ["tee", "/dev/stderr", "model.bin"];
  const result = await sandbox.run(argv, { stdin: LINES });
  assert.ok(result.stdout === LINES && result.stderr === LINES);
  assert.deepEqual([result.hints, result.artifacts.map(({ path }) => path)], [[], ["model.bin"]]);
  let said = "";
  for await (const { text } of await sandbox.stream(["cat"], { stdin: LINES })) said += text;
  assert.ok(said === LINES);
  assert.deepEqual(await sandbox.files.list(), result.artifacts);
  assert.match(String((await sandbox.progress(result.id)).result), /of stdout are missing/);
});

test("large input and output outlast a repeat", async (context) => {
  const [sandbox, stdin] = [connect(context), randomBytes(9 << 20)];
  const dispatch = await sandbox.prepare(["cat"], { stdin });
  const [first, again] = [await sandbox.dispatch(dispatch), await sandbox.dispatch(dispatch)];
  assert.ok(stdin.equals(first.stdoutData) && stdin.equals(again.stdoutData));
  assert.deepEqual(first.raw, again.raw);
  await sandbox.close();
  assert.deepEqual(await connect(context, { run: sandbox.runId }).files.list(), []);
});

test("all is allowed by one argument, streams merge, and losses are named", async (context) => {
  const sandbox = connect(context);
  const options = { allowAll: true, mergeStreams: true, timeoutMs: 3_600_000, outputs: ["absent"] };
  const dispatch = await sandbox.prepare(["bash", "-c", "ls -d /; echo 2 >&2; echo 3"], options);
  assert.deepEqual(dispatch.allowedExecutables, ["/usr/bin/bash"]);
  const result = await sandbox.dispatch(dispatch);
  assert.equal(result.stdout, "/\n2\n3\n");
  assert.match(String(result), /timeoutMs was lowered.*\nhint: "absent" was not stored/);
  assert.match((await sandbox.run(["nologin"], { allowAll: true })).stdout, /not available/);
});

test("partial outputs are saved, and replace nothing", async (context) => {
  const sandbox = connect(context);
  const script = "mkdir d; echo new >d/ckpt; echo new >kept; echo ready; sleep 600";
  const operation = await sandbox.stream(["bash", "-c", script], WAIT);
  await operation[Symbol.asyncIterator]().next();
  await operation.cancel();
  const { result } = await operation.result().catch((error) => error);
  writeFileSync("kept", "old\n");
  assert.deepEqual((await sandbox.downloadOutputs(result)).map(({ reason }) => reason), ["conflict"]);
  assert.deepEqual(["d/ckpt", "kept", result.partial[1].path].map(read), ["new\n", "old\n", "new\n"]);
});

test("a folder goes in and comes out", async (context) => {
  const sandbox = connect(context);
  for (const kind of ["files", "state"]) {
    const stored = await sandbox[kind].upload("tree");
    for (const file of [stored, "tree"]) assert.deepEqual(await sandbox[kind].download(file, `${kind}/`), []);
  }
  const result = await sandbox.run(["cp", "-a", "../input/tree/src", "."], { inputs: ["tree"] });
  await sandbox.downloadOutputs(result, "outputs");
  await sandbox.files.delete("tree");
  await assert.rejects(sandbox.files.download("tree"), { code: "not_found" });
});

test("no link leads a transfer out of its folder", async (context) => {
  const { files } = connect(context);
  for (const folder of ["from/d", "to", "outside"]) mkdirSync(folder, { recursive: true });
  for (const path of ["from/d/f", "from/f"]) writeFileSync(path, "new");
  writeFileSync("outside/f", "mine");
  const links = { "from/out": resolve("outside"), "from/d/up": "../..", "to/d": "../outside", "to/f": "../outside/f" };
  for (const [path, target] of Object.entries(links)) symlinkSync(target, path);
  assert.equal((await files.upload("from", ".")).bytes, 6);
  assert.deepEqual((await files.download(".", "to")).map(({ path }) => path), ["to/d/up", "to/out"]);
  assert.deepEqual(["to/d/f", "to/f", "outside/f"].map(read), ["new", "new", "mine"]);
  assert.deepEqual(readdirSync("to", { recursive: true }).sort(), ["d", "d/f", "f"]);
});

test("a file keeps its mode and time, and a link never becomes the target", async (context) => {
  const sandbox = connect(context);
  await sandbox.run(["bash", "-c", "touch -d @1000 tool; chmod 700 tool; ln -s .ssh link"], { allowAll: true });
  await sandbox.files.download("tool", "single/");
  const { mode, mtimeMs } = statSync("single/tool");
  assert.deepEqual([mode & 0o777, Math.floor(mtimeMs)], [0o700, 1_000_000]);
  assert.deepEqual((await sandbox.files.download("link", "single/out")).map(({ reason }) => reason), ["symlink"]);
  await sandbox.files.download("link", "single");
  assert.deepEqual([readdirSync("single").sort(), readlinkSync("single/link")], [["link", "tool"], ".ssh"]);
});

test("only a run named at random expires", async (context) => {
  async function expires(client) {
    await client.files.write("f", "x");
    return (await client.runs()).runs.find(({ runId }) => runId === client.runId).expiresAt !== null;
  }
  const sandbox = connect(context);
  assert.equal((await sandbox.prepare(["true"])).runExpireSeconds, 86_400);
  assert.deepEqual([await expires(sandbox), await expires(sandbox.forRun("named"))], [true, false]);
  await sandbox.setExpiry(null);
  assert.equal(await expires(sandbox), false);
  assert.equal(await expires(connect(context, { expire: null })), false);
  assert.equal(await expires(connect(context, { run: "chosen", expire: 600 })), true);
});

test("a call waits its turn, unless it is bounded or cancelled", async (context) => {
  const [sandbox, abort] = [connect(context), new AbortController()];
  const holder = await sandbox.stream(["bash", "-c", "echo ready; sleep 600"], WAIT);
  context.after(() => holder.cancel());
  await holder[Symbol.asyncIterator]().next();
  assert.deepEqual((await sandbox.operations()).operations.map(({ id }) => id), [holder.id]);
  const [patient, dropped] = [sandbox.run(["echo", "turn"]), await sandbox.stream(["true"], { signal: abort.signal })];
  for (const maxWaitMs of [0, 100]) {
    await assert.rejects(connect(context, { maxWaitMs }).run(["true"]), { code: process.env.BUSY });
  }
  abort.abort();
  await assert.rejects(dropped.result(), sdk.OperationCancelled);
  await holder.cancel();
  await assert.rejects(holder.result(), sdk.OperationCancelled);
  assert.equal((await patient).stdout, "turn\n");
});

// The client against the real daemon that $HUMANWORK_SANDBOX_SUPERVISOR_SOCK names. A scenario runs this.
import assert from "node:assert/strict";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { Readable } from "node:stream";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import * as sdk from "../dist/index.js";

const manifest = JSON.parse(readFileSync(process.env.MANIFEST, "utf8"));
const client = new sdk.Client({ development: true, manifest });
const WAIT = [["bash", "-c", "echo ready; sleep 600"], { allow: ["sleep"], timeoutMs: 600_000 }];
after(() => client.close());

async function collect(operation) {
  const pieces = [];
  for await (const { data } of operation) pieces.push(data);
  return Buffer.concat(pieces);
}

test("a program's input, output and exit code", async () => {
  const limits = { stackBytes: 1_000_000, cpuTimeMs: 200_000 };
  const result = await client.run(["cat"], { stdin: Buffer.from([255]), limits, state: true, cwd: "state" });
  assert.deepEqual([result.exitCode, [...result.stdoutData]], [0, [255]]);
  assert.equal(String(await client.run(["false"])), "exit code 1");
  assert.equal((await collect(await client.stream(["head", "-c", "3000000", "/dev/urandom"]))).length, 3_000_000);
  assert.equal((await client.health()).development, true);
});

test("each status has its own error", async () => {
  await assert.rejects(client.run(["/usr/sbin/nologin"]), sdk.OperationDenied);
  await assert.rejects(client.run(["no-such-program"]), sdk.ProgramNotFound);
  await assert.rejects(client.run(["no-such-program"]), /`sandbox-supervisor profiles default` lists/);
  await assert.rejects(client.run([]), /argv is empty/);
  await assert.rejects(client.run(["sleep", "600"], { timeoutMs: 50 }), sdk.OperationTimedOut);
  await assert.rejects(client.run(["yes"], { stdioMaxBytes: 100, onOutputCap: "kill" }), sdk.OperationFailed);
  assert.equal(await client.cancel("early"), "unknown");
  await assert.rejects(client.run(["true"], { id: "early" }), sdk.OperationCancelled);
  assert.equal((await client.run(["true"], { profile: "nope", check: false })).reason, "unknown_profile");
  await assert.rejects(client.run(["true"], { limits: { pidsMax: 1 } }), { field: "args.limits.pidsMax" });
  await assert.rejects(client.run(["true"], { environment: {} }), /no option environment/);
  assert.throws(() => new sdk.Client({ trustedKey: "" }), /no option trustedKey/);
});

test("a refused child is explained as a guess", async () => {
  const code = "import subprocess; subprocess.run(['ls'])";
  assert.match(String(await client.python(code)), /guess: \/usr\/bin\/ls is not on/);
  assert.equal(String(await client.python(code, { allowAll: true })), "exit code 0");
});

test("Python code runs as a script", async () => {
  assert.equal(String(await client.python("\ufeffprint(__file__)")), "exit code 0\nstdout:\n  /tmp/main.py");
  assert.match(String(await client.python("import nomod")), /import nomod\n.*No module named 'nomod'$/s);
  assert.equal((await client.python(`print(len('${"😀".repeat(260_000)}'))`)).stdout, "260000\n");
});

test("leaving a stream cancels, and so does a signal", async () => {
  const left = await client.stream(...WAIT);
  for await (const { data } of left) {
    assert.equal(String(data), "ready\n");
    break;
  }
  while ((await client.progress(left.id)).state !== "finished") await sleep(20);
  assert.equal((await client.progress(left.id)).result.status, "cancelled");

  const abort = new AbortController();
  const aborted = await client.stream(WAIT[0], { ...WAIT[1], signal: abort.signal });
  await aborted[Symbol.asyncIterator]().next();
  abort.abort();
  await assert.rejects(aborted.result(), sdk.OperationCancelled);
});

test("a repeat runs nothing again", async () => {
  const dispatch = await client.prepare(["date", "+%N"]);
  const { stdout } = await client.dispatch(dispatch);
  assert.equal(String(await collect(await client.stream(dispatch))), stdout);
});

test("a repeat delivers streamed output again", async () => {
  const dispatch = await client.prepare(["date", "+%N"]);
  const first = String(await collect(await client.stream(dispatch)));
  assert.match(first, /^\d{9}\n$/);
  assert.equal(String(await collect(await client.stream(dispatch))), first);
  assert.equal((await client.dispatch(dispatch)).stdout, first);
});

test("files", async () => {
  const sandbox = client.forRun();
  for (const files of [sandbox.files, sandbox.state]) {
    const stored = await files.write("a b/é?#%.sh", "echo", { executable: true });
    assert.deepEqual(await files.list(), [stored]);
    await files.download(stored);
    assert.ok(statSync("é?#%.sh").mode & 0o100);
    await files.write(stored.path, Readable.from([Buffer.from("other")]));
    await assert.rejects(files.download(stored), sdk.ProtocolError);
    assert.deepEqual(readdirSync(".").map((name) => readFileSync(name, "utf8")), ["echo"]);
    await files.delete(stored);
    await assert.rejects(files.download(stored.path), { code: "not_found" });
    await assert.rejects(files.read("../other"), { field: "path" });
  }
  writeFileSync("large", Buffer.alloc(8 << 20, "x"));
  assert.ok((await sandbox.files.read(await sandbox.files.upload("large"))).equals(readFileSync("large")));
  await assert.rejects(sandbox.files.write("larger", Buffer.alloc(32 << 20)), { code: "store_full" });
  await sandbox.deleteRun();
  assert.deepEqual(await sandbox.files.list(), []);
});

test("a download makes its folders, and its errors name the target", async () => {
  const { files } = client.forRun();
  await files.write("f", "kept");
  await files.download("f", "nodir/x/y");
  await files.download("f", "folder/");
  assert.deepEqual(["nodir/x/y", "folder/f"].map((path) => readFileSync(path, "utf8")), ["kept", "kept"]);
  const path = "n".repeat(300);
  await assert.rejects(files.download("f", path), { path, message: `ENAMETOOLONG: cannot write ${path}` });
});

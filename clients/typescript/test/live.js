// Live sandboxes. A scenario runs this beside a folder `tree`, and then compares the copy. $OPTIONS reach the service.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import http from "node:http";
import net from "node:net";
import { buffer, text } from "node:stream/consumers";
import { test } from "node:test";

import * as sdk from "../dist/index.js";

const OPTIONS = JSON.parse(process.env.OPTIONS);

async function open(context, options, clientOptions) {
  const client = new sdk.Client({ ...OPTIONS, ...clientOptions });
  const box = await client.open(options);
  context.after(() => box.close().finally(() => client.close()));
  return [box, client];
}

async function until(job, pattern) {
  let said = "";
  for await (const chunk of job) if (pattern.test((said += chunk.text))) return said;
  assert.fail(`it ended after ${said}`);
}

test("commands, and the evidence of all of them", async (context) => {
  const [box, client] = await open(context, { env: { A: "1", B: "2" } });
  const options = { cwd: "/usr", env: { B: "'3" }, stdin: Buffer.from([255]), id: "first" };
  const result = await box.run(["sh", "-c", "pwd; echo $A$B; cat >&2; exit 3"], options);
  assert.deepEqual([result.stdout, [...result.stderrData], result.exitCode], ["/usr\n1'3\n", [255], 3]);
  const many = await Promise.all(Array.from({ length: 8 }, (_, number) => box.run(["echo", String(number)])));
  assert.equal(many.map(({ stdout }) => stdout.trim()).join(""), "01234567");
  const large = randomBytes(1 << 20);
  assert.ok(large.equals((await box.run(["cat"], { stdin: large })).stdoutData));
  assert.equal((await box.run(["true"], { stdin: large })).exitCode, 0);
  assert.match(String(await box.run(["seq", "100000"], { outputMaxBytes: 1000 })), /cut.*raise outputMaxBytes/);
  await assert.rejects(box.run(["sleep", "600"], { timeoutMs: 50 }), sdk.OperationTimedOut);
  await assert.rejects(box.run(["true"], { id: "first" }), { code: "duplicate_id" });
  await assert.rejects(box.run(["true"], { env: { "A=": "" } }), /cannot be a variable's name/);
  await assert.rejects(box.run(["true"], { timeout: 1 }), /no option timeout/);
  const other = await client.attach(box.id);
  assert.equal((await other.run(["printenv", "A"])).stdout, "1\n");

  const final = await box.close();
  assert.equal(await box.close(), final);
  assert.deepEqual((await other.close()).raw, final.raw);
  await assert.rejects(box.run(["true"]), sdk.SandboxEnded);
  await assert.rejects(box.files.read("/etc/passwd"), sdk.SandboxEnded);
  const receipts = await box.receipts();
  const keys = (await client.keys()).keys.map(({ publicKey }) => publicKey).join("\n");
  const verifier = new sdk.Verifier(keys, { development: true });
  verifier.verifyChain(box.opening, receipts, final.raw);
  assert.throws(() => verifier.verifyChain(box.opening, receipts.slice(0, -1), final.raw), { rule: "chain" });
  assert.throws(() => verifier.verify(box.opening), { rule: "live" });
});

test("what cannot open or start is an error", async (context) => {
  const [box, client] = await open(context);
  await assert.rejects(client.open({ profile: "nope" }), sdk.OperationDenied);
  await assert.rejects(client.open({ lifetime: 1 }), /no option lifetime/);
  await assert.rejects(client.attach("no-run"), { field: "id" });
  await assert.rejects(client.attach("no/such"), { code: "not_found" });
  await assert.rejects(box.start(["no-such-program"]), sdk.OperationDenied);
  assert.equal((await box.run(["no-such-program"], { check: false })).reason, "executable_not_found");
  await assert.rejects(box.job("none"), { code: "not_found" });
});

test("a shell lasts", async (context) => {
  const [box] = await open(context, { env: { B: "2" } });
  await box.shell("cd /tmp && export A=1");
  assert.equal((await box.shell("echo $PWD $A $B")).stdout, "/tmp 1 2\n");
  assert.equal((await box.shell("echo $PWD $A", { cwd: "/usr", env: { A: "it's" } })).stdout, "/usr it's\n");
  assert.equal((await box.shell("echo $A", { session: "other" })).stdout, "\n");
  assert.equal((await box.shell("exit 4")).exitCode, 4);
  assert.equal((await box.shell(`echo ${"é".repeat(70_000)} $A`)).stdout, `${"é".repeat(70_000)} 1\n`);
});

test("a Python remembers, and can be interrupted", async (context) => {
  const [box] = await open(context);
  assert.equal((await box.python("x = 41")).value, null);
  const result = await box.python("import sys; print('out'); print('err', file=sys.stderr); x + 1");
  assert.deepEqual([result.value, result.stdout, result.stderr, result.error], ["42", "out\n", "err\n", null]);
  const failed = await box.python("x", { context: "other" });
  assert.equal(failed.error.name, "NameError");
  assert.match(String(failed), /error:\n.*NameError/s);
  const rich = await box.python("class A:\n _repr_html_ = lambda _: '<b>'\n _repr_png_ = lambda _: b'\\x89PNG'\nA()");
  assert.deepEqual([rich.html, rich.images], ["<b>", [Buffer.from("\x89PNG", "latin1")]]);
  const waiting = box.python("import time; open('/tmp/asleep', 'w').close(); time.sleep(600)");
  while (!(await box.files.exists("/tmp/asleep")));
  await box.interrupt();
  assert.equal((await waiting).error.name, "KeyboardInterrupt");
  assert.equal((await box.python("x")).value, "41");
});

test("jobs", async (context) => {
  const [box, client] = await open(context);
  const cat = await box.start(["cat"]);
  await Promise.all([cat.write("a"), cat.write(Buffer.from("é").subarray(0, 1))]);
  await until(cat, /^a$/);
  await assert.rejects(cat.wait({ timeoutMs: 1 }), sdk.WaitTimedOut);
  assert.deepEqual(await box.jobs(), [cat.id]);
  const found = await (await client.attach(box.id)).job(cat.id);
  await found.write(Buffer.from("é").subarray(1));
  await until(cat, /^é$/);
  await found.closeStdin();
  assert.deepEqual([(await cat.wait()).stdout, (await found.wait()).stdout], ["aé", "aé"]);
  await assert.rejects(cat.write("late"), { code: "command_ended" });

  const terminal = await box.start(["sh", "-c", "stty size; read a; stty size; exec cat"], { terminal: [24, 80] });
  await until(terminal, /24 80/);
  await terminal.resize(30, 100);
  await terminal.write("\n");
  await until(terminal, /30 100/);
  await terminal.signal("SIGKILL");
  assert.equal((await terminal.wait()).signal, 9);

  const abort = new AbortController();
  const aborted = await box.start(["sleep", "600"], { signal: abort.signal });
  abort.abort();
  await assert.rejects(aborted.wait(), sdk.OperationCancelled);
  const left = await box.start(["sleep", "600"]);
  await box.close();
  assert.notEqual((await left.wait({ check: false })).status, "ok");
});

test("a job loses no output with its connection", async (context) => {
  const url = OPTIONS.url && new URL(OPTIONS.url);
  const sockets = new Set();
  const relay = net.createServer((near) => {
    const far = url ? net.connect(url.port, url.hostname) : net.connect(OPTIONS.socket);
    for (const socket of [near, far]) sockets.add(socket.on("error", () => undefined));
    near.pipe(far).pipe(near);
  });
  await once(relay.listen("relay"), "listening");
  const [box] = await open(context);
  const client = new sdk.Client({ ...OPTIONS, url: undefined, socket: "relay" });
  const cut = () => sockets.forEach((socket) => socket.destroy());
  context.after(() => client.close().then(cut).then(() => relay.close()));
  const job = await (await client.attach(box.id)).start(["cat"]);
  const direct = await box.job(job.id);
  for (const word of ["one", "two", "three"]) {
    await direct.write(word);
    await until(job, new RegExp(`^${word}$`));
    cut();
  }
  await direct.closeStdin();
  assert.equal((await job.wait()).stdout, "onetwothree");
});

test("a port is a socket", async (context) => {
  const [box] = await open(context);
  await assert.rejects(box.connect(8000), { name: "SystemError", code: "ECONNREFUSED" });
  const code = `import http.server as s, shutil
class Handler(s.SimpleHTTPRequestHandler):
    def do_POST(self):
        self.wfile.write(b"HTTP/1.1 101 Go\\r\\nConnection: upgrade\\r\\nUpgrade: echo\\r\\n\\r\\n")
        shutil.copyfileobj(self.rfile, self.wfile)
server = s.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
print("ready", flush=True)
server.serve_forever()`;
  await until(await box.start(["python3", "-c", code]), /ready/);
  const data = randomBytes(1 << 19);
  await box.files.write("page", data);
  async function request(method, event) {
    const socket = await box.connect(8000);
    return once(http.request({ method, path: "/page", createConnection: () => socket }).end(), event);
  }
  assert.ok(data.equals(await buffer((await request("GET", "response"))[0])));
  const [, upgraded] = await request("POST", "upgrade");
  assert.ok(data.equals(await buffer(upgraded.end(data))));
  const plain = await box.connect(8000);
  assert.match(await text(plain.end("GET /none HTTP/1.0\r\n\r\n")), /^HTTP\/1.0 404/);
  (await box.connect(8000)).destroy();
});

test("files", async (context) => {
  const [{ files }] = await open(context);
  await files.write("/tmp/a/two\nlines", "x", { mode: 0o600 });
  const [folder, file] = (await files.list("/tmp/a/..", { depth: 2 })).filter(({ name }) => /^(a$|two)/.test(name));
  assert.deepEqual([folder.kind, file.kind, file.bytes, file.mode & 0o777], ["folder", "file", 1, 0o600]);
  await files.move(file.path, "/tmp/a/b");
  assert.equal(String(await files.read("/tmp/a/b")), "x");
  assert.deepEqual([await files.mkdir("/tmp/a/c/d"), await files.mkdir("/tmp/a/c/d")], [true, false]);
  await assert.rejects(files.mkdir("/tmp/a/b"), { code: "EEXIST" });
  await assert.rejects(files.read("/tmp/a"), { code: "EISDIR", path: "/tmp/a" });
  await assert.rejects(files.write("/usr/x", Buffer.alloc(4 << 20)), { code: /EROFS|EACCES/ });
  await files.remove("/tmp/a");
  assert.deepEqual([await files.exists("/tmp/a"), await files.exists("/tmp")], [false, true]);
  await assert.rejects(files.download("/tmp/a"), { code: "ENOENT" });

  writeFileSync("large", randomBytes(1 << 20), { mode: 0o700 });
  await files.upload("large");
  await files.download("large", "back/");
  assert.ok(readFileSync("large").equals(readFileSync("back/large")));
  assert.equal(statSync("back/large").mode & 0o777, 0o700);
  async function* failing() {
    yield Buffer.from("some");
    throw new Error("the source failed");
  }
  await assert.rejects(files.write("broken", failing()), /the source failed/);
});

test("a folder goes in and comes out, and no link leads out of it", async (context) => {
  const [box] = await open(context);
  assert.deepEqual(await box.files.upload("tree"), []);
  assert.deepEqual(await box.files.download("tree", "copy"), []);
  await box.shell("mkdir /tmp/d; cd /tmp/d; echo 1 >f; ln -s f near; ln -s /etc far; ln -s .. up");
  assert.deepEqual((await box.files.download("/tmp/d")).map(({ path }) => path).sort(), ["./d/far", "./d/up"]);
  assert.deepEqual(readdirSync("d").sort(), ["f", "near"]);
});

test("inputs, outputs and state", async (context) => {
  const client = new sdk.Client(OPTIONS);
  context.after(() => client.close());
  await client.files.write("in", "x");
  const box = await client.open({ inputs: ["in"], state: true });
  await box.shell("cp /workspace/input/in /workspace/output/out; echo y >/workspace/state/kept");
  await box[Symbol.asyncDispose]();
  assert.deepEqual([String(await box.outputs.read("out")), String(await client.state.read("kept"))], ["x", "y\n"]);
});

test("a one-shot operation takes a script and variables", async (context) => {
  const client = new sdk.Client(OPTIONS);
  context.after(() => client.close());
  assert.equal((await client.shell("echo $A | tr a b", { env: { A: "a a" } })).stdout, "b b\n");
  assert.equal((await client.shell(`: ${"x".repeat(200_000)}; echo $#`)).stdout, "0\n");
  assert.equal((await client.run(["printenv", "A"], { env: { A: "1" } })).stdout, "1\n");
  assert.equal((await client.shell("ls", { allow: [] })).exitCode, 126);
});

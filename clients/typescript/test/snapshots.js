// Snapshots, forks and shared data. A scenario runs this, and its $OPTIONS reach the service.
import assert from "node:assert/strict";
import { after, test } from "node:test";

import * as sdk from "../dist/index.js";

const client = new sdk.Client(JSON.parse(process.env.OPTIONS));
after(() => client.close());

async function open(context, options, from = client) {
  const box = await from.open(options);
  context.after(() => box.close());
  return box;
}

test("a snapshot outlives its sandbox, and can be mounted", async (context) => {
  const box = await open(context);
  await box.files.write("/home/user/d/f", "kept");
  const snapshot = await box.snapshot();
  await box.close();
  assert.ok((await client.snapshots()).some(({ id }) => id === snapshot.id));
  assert.equal((await client.run(["cat", "/home/user/d/f"], { snapshot })).stdout, "kept");
  assert.equal((await client.shell("cat $F", { snapshot, env: { F: "/home/user/d/f" } })).stdout, "kept");
  const reader = await open(context, { mounts: [{ snapshot, path: "/home/user/d", at: "/data" }] });
  const again = await open(context, { snapshot });
  await client.removeSnapshot(snapshot);
  assert.deepEqual([await reader.files.read("/data/f"), await again.files.read("d/f")].map(String), ["kept", "kept"]);
  await assert.rejects(client.open({ snapshot }), { name: "OperationDenied", message: /snapshot/ });
  await assert.rejects(client.open({ image: "none" }), { name: "OperationDenied", message: /image/ });
  assert.deepEqual(await client.images(), []);
  await assert.rejects(client.removeImage("no/such:1"), { code: "not_found" });
});

test("forks have its files, state and variables, and then go their own ways", async (context) => {
  const box = await open(context, { state: true, env: { A: "a" } }, client.forRun());
  await box.shell("echo 1 >/tmp/f; echo 2 >/workspace/state/f");
  const forks = await box.fork(2);
  context.after(() => Promise.all(forks.map((fork) => fork.close())));
  await forks[0].shell("echo 3 | tee /tmp/f /workspace/state/f");
  const said = await Promise.all([box, ...forks].map((one) => one.shell("echo $A $(cat /tmp/f /workspace/state/f)")));
  assert.deepEqual(said.map(({ stdout }) => stdout), ["a 1 2\n", "a 3 3\n", "a 1 2\n"]);
  assert.deepEqual(await client.snapshots(), []);
});

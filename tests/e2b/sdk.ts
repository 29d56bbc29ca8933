// Drives the server with the stock TypeScript SDK. test_sdks.py runs it.
import assert from "node:assert/strict";
import { CommandExitError, Sandbox } from "e2b";

assert.match(`${process.env.E2B_API_URL} ${process.env.E2B_SANDBOX_URL}`, /^(http:\/\/127\.0\.0\.1:\d+ ?){2}$/);

let box = await Sandbox.create({ envs: { A: "1" }, metadata: { sdk: "type script" } });
assert.equal((await box.commands.run("echo $A$B", { envs: { B: "é" } })).stdout, "1é\n");
await assert.rejects(box.commands.run("exit 3"), (e) => e instanceof CommandExitError && e.exitCode === 3);

const cat = await box.commands.run("cat", { background: true, stdin: true });
await cat.disconnect();
assert.deepEqual((await box.commands.list()).map((each) => each.pid), [cat.pid]);
const again = await box.commands.connect(cat.pid);
await box.commands.sendStdin(cat.pid, "typed");
await box.commands.closeStdin(cat.pid);
assert.equal((await again.wait()).stdout, "typed");

let shown = "";
const terminal = await box.pty.create({ cols: 80, rows: 24, onData: (data) => void (shown += Buffer.from(data)) });
await box.pty.resize(terminal.pid, { cols: 100, rows: 30 });
await box.pty.sendInput(terminal.pid, new TextEncoder().encode("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /30 100/);

await box.files.write("/tmp/one/a.txt", "a");
await box.files.write([{ path: "/tmp/one/b", data: "b" }, { path: "/tmp/one/é", data: new Blob(["c"]) }]);
await box.files.rename("/tmp/one", "/tmp/two");
assert.deepEqual((await box.files.list("/tmp/two")).map((each) => each.name), ["a.txt", "b", "é"]);
assert.equal(await (await fetch(await box.downloadUrl("/tmp/two/é"))).text(), "c");

await box.setTimeout(600_000);
assert.ok((await box.getInfo()).endAt.getTime() > Date.now() + 500_000);
assert.equal((await box.getMetrics())[0].cpuCount, 1);
await box.updateNetwork({ denyOut: ["0.0.0.0/0"] });
await assert.rejects(box.updateNetwork({ allowOut: ["example.com"] }), /does not allow/);

assert.equal(await box.pause(), true);
const paused = await Sandbox.list({ query: { state: ["paused"], metadata: { sdk: "type script" } } }).nextItems();
assert.deepEqual(paused.map((each) => each.sandboxId), [box.sandboxId]);
box = await Sandbox.connect(box.sandboxId);
const snapshot = await box.createSnapshot();
const [fork] = await box.fork();
for (const copy of [fork as Sandbox, await Sandbox.create(snapshot.snapshotId)]) {
  assert.equal(await copy.files.read("/tmp/two/a.txt"), "a");
  await copy.kill();
}
assert.equal(await Sandbox.deleteSnapshot(snapshot.snapshotId), true);
await box.kill();
assert.equal(await box.isRunning(), false);
console.log("passed");

"""Everyday programs under proxy-only, with no flags of their own."""

import hashlib
import io
import json
import tarfile
import zipfile

from harness import bash, command, exec_argv, host_only, needs, python, slow_in_guest
from harness.network import EGRESS, ORIGIN, NetworkScenario, decisions, online

BOTH = [f"http://{ORIGIN}", f"https://{ORIGIN}"]
REACHED = [(f"{ORIGIN}:80", True, None), (f"{ORIGIN}:443", True, None)]

NODE_CLIENTS = """
const get = (url) => new Promise((resolve, reject) => require(url.split(":")[0])
    .get(url, (answer) => answer.on("data", (data) => resolve(String(data)))).on("error", reject));
const own = require("http").createServer((_, answer) => answer.end("own\\n"));
own.listen(0, "127.0.0.1", async () => {
    for (const base of [...process.argv.slice(1), `http://127.0.0.1:${own.address().port}`]) {
        process.stdout.write(await get(`${base}/hello.txt`));
        process.stdout.write(await (await fetch(`${base}/hello.txt`)).text());
    }
    await get("https://unlisted.test/").catch((error) => console.log(error.code));
    await fetch("https://unlisted.test/").catch((error) => console.log(error.message));
    process.exit();
});
"""

JAVA_CLIENT = """
class Get { public static void main(String[] urls) throws Exception {
    new java.net.URL(urls[0]).openStream().transferTo(System.out);
} }
"""

OWN_SERVER = """
import http.server, subprocess, threading, urllib.request
server = http.server.ThreadingHTTPServer(("", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
urls = [f"http://{host}:{server.server_port}/" for host in ("localhost", "127.0.0.1", "sandbox")]
print(*(urllib.request.urlopen(url).status for url in urls))
subprocess.run(["curl", "-fsS", *urls], stdout=subprocess.DEVNULL, check=True)
"""


class Programs(NetworkScenario):
    def publish(self, path, content):
        file = self.host.site / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)

    def test_curl_and_the_evidence(self):
        fetch = online(exec_argv(["curl", "-fsS", *(f"{base}/hello.txt" for base in BOTH)]))
        result = self.run_ok(fetch, stdout="hello\n" * 2, effectiveNetwork="proxy-only")
        self.assertEqual(decisions(result), REACHED)
        self.assertTrue(all(r["bytesUp"] > 0 and r["bytesDown"] > 6 for r in result["egress"]))
        policy = json.dumps({"egress": EGRESS, "privateRanges": []}, separators=(",", ":"))
        digest = hashlib.sha256(policy.encode()).hexdigest()
        self.assertEqual(result["proxy"]["configHash"], f"sha256:{digest}")
        self.assertEqual(self.supervisor.health()["proxyOnly"], "GO")

    def test_urllib(self):
        code = f"from urllib.request import urlopen\nfor base in {BOTH}:\n"
        code += "    print(urlopen(base + '/hello.txt').read())"
        result = self.run_ok(online(python(code)), stdout="b'hello\\n'\n" * 2)
        self.assertEqual(decisions(result), REACHED)

    @needs("/usr/bin/pip")
    @slow_in_guest
    def test_pip(self):
        wheel = io.BytesIO()
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr("tiny.py", "print('installed')")
            about = "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n"
            archive.writestr("tiny-1.dist-info/METADATA", about)
            archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            archive.writestr("tiny-1.dist-info/RECORD", "")
        name = "tiny-1-py3-none-any.whl"
        self.publish(f"simple/tiny/{name}", wheel.getvalue())
        script = f"""set -e; cd /tmp
            pip -q download --disable-pip-version-check {BOTH[0]}/simple/tiny/{name}
            pip -q install --disable-pip-version-check --target lib -i {BOTH[1]}/simple tiny
            python3 lib/tiny.py"""
        result = self.run_ok(online(bash(script, allow=["pip", "python3"])), stdout="installed\n")
        self.assertEqual(decisions(result), REACHED)

    @host_only
    @needs("/usr/bin/git")
    def test_git(self):
        work = self.host.site / "repository"
        self.publish("repository/file", b"cloned\n")
        git = ["git", "-C", work, "-c", "user.name=Test", "-c", "user.email=test@example.test"]
        for words in ("init", "add file", "commit -m first", "update-server-info"):
            command(*git, *words.split())
        script = "; ".join(
            f"git clone -q {base}/repository/.git /tmp/{n} && cat /tmp/{n}/file"
            for n, base in enumerate(BOTH)
        )
        result = self.run_ok(online(bash(script, allow=["git", "cat"])), stdout="cloned\n" * 2)
        self.assertEqual(decisions(result), REACHED)

    @host_only
    @needs("/usr/bin/npm")
    def test_npm(self):
        about, packed = {"name": "tiny", "version": "1.0.0"}, io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            member = tarfile.TarInfo("package/package.json")
            member.size = len(content := json.dumps(about).encode())
            archive.addfile(member, io.BytesIO(content))
        self.publish("tiny.tgz", packed.getvalue())
        for number, base in enumerate(BOTH):
            versions = {"1.0.0": {**about, "dist": {"tarball": f"{base}/tiny.tgz"}}}
            self.publish("npm/tiny", json.dumps({"name": "tiny", "versions": versions}).encode())
            script = f"""cd /tmp; npm install --no-audit --no-update-notifier --fetch-retries 0 \
                --registry {base}/npm/ tiny >&2
                node -p 'require("tiny/package.json").version'"""
            result = self.run_ok(online(bash(script, allow=["npm", "node"])), stdout="1.0.0\n")
            self.assertEqual(decisions(result), [REACHED[number]])

    @needs("/usr/bin/node")
    @slow_in_guest
    def test_node(self):
        expected = "hello\n" * 4 + "own\n" * 2 + "ERR_PROXY_TUNNEL\nfetch failed\n"
        result = self.run_ok(
            online(exec_argv(["node", "-e", NODE_CLIENTS, *BOTH])), stdout=expected
        )
        self.assertEqual(decisions(result), [*REACHED, ("unlisted.test:443", False, "not_listed")])

    @host_only
    @needs("/usr/bin/javac")
    def test_java(self):
        script = f"cat >/tmp/Get.java; java /tmp/Get.java {BOTH[0]}/hello.txt"
        self.run_ok(
            online(bash(script, allow=["cat", "java"], stdin=JAVA_CLIENT)), stdout="hello\n"
        )

    def test_a_server_on_the_sandboxs_own_loopback_is_reached_directly(self):
        self.run_ok(online(python(OWN_SERVER, allow=["curl"])), stdout="200 200 200\n", egress=[])


@host_only
class Lists(NetworkScenario):
    def fetch(self, *hosts, **fields):
        urls = [f"http://{host}/hello.txt" for host in hosts]
        return online(exec_argv(["curl", "-sS", *urls], **fields))

    def test_a_dispatch_narrows_the_list(self):
        result = self.run_ok(self.fetch(f"www.{ORIGIN}", ORIGIN, egress=[f"WWW.{ORIGIN}.:80"]))
        self.assertRegex(result["stdout"], f"^hello\n.* {ORIGIN}:80 .*not_listed")
        expected = [(f"www.{ORIGIN}:80", True, None), (f"{ORIGIN}:80", False, "not_listed")]
        self.assertEqual(decisions(result), expected)

    def test_an_empty_list_allows_nothing(self):
        for fields in ({"egress": []}, {"profile": "default"}):
            result = self.run_ok(self.fetch(ORIGIN, **fields))
            self.assertEqual(decisions(result), [(f"{ORIGIN}:80", False, "not_listed")])

    def test_a_dispatch_cannot_widen_the_list(self):
        result = self.supervisor.run(self.fetch(ORIGIN, egress=[f"{ORIGIN}:80", "*.test:80"]))
        self.assert_result(result, status="denied", reason="network_not_permitted", proxy=None)
        self.assertIn("args.egress[1]", result["message"])
        answer = self.supervisor.post(self.fetch(ORIGIN, egress=[f"http://{ORIGIN}"]))
        self.assert_refused(answer, 400, "invalid_request", "args.egress[0]")

    def test_with_the_network_off_no_proxy_is_named(self):
        result = self.run_ok(exec_argv(["env"], profile="online"), proxy=None, egress=[])
        self.assertNotIn("proxy", result["stdout"].lower())

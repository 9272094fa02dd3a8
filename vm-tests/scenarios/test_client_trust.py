"""All three clients over TCP, behind a relay of the scenario's own that can lie or break."""

import json
import ssl
import sys
import threading
from collections import Counter
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

from harness import OPS, Scenario, cli, command, host_only, needs
from harness.clients import CLIENT_ENV, TYPESCRIPT_BUILD

TOKEN = "token-for-the-relay"
# Each streams `echo 42` from the URL in argv, with options as JSON, and exits 1 at an error.
PYTHON = """
import json, sys, sandbox_supervisor as sdk
url, token, keys, ca = json.loads(sys.argv[1])
try:
    sandbox = sdk.Client(url=url, token=open(token).read(), ca_file=ca, development=True,
                         trusted_keys=keys and open(keys).read())
    with sandbox.stream(["echo", "42"]) as operation:
        print("".join(chunk.text for chunk in operation), end="")
except sdk.SandboxError as error:
    sys.exit(str(error))
"""
NODE = f"""
import {{ readFileSync }} from "node:fs";
import {{ Client, SandboxError }} from {json.dumps(TYPESCRIPT_BUILD)};
const [url, ...files] = JSON.parse(process.argv[1]);
const [token, trustedKeys, ca] = files.map((file) => file ? readFileSync(file, "utf8") : undefined);
try {{
  const sandbox = new Client({{ url, token, trustedKeys, ca, development: true }});
  for await (const {{ data }} of await sandbox.stream(["echo", "42"])) process.stdout.write(data);
}} catch (error) {{
  if (error instanceof SandboxError) console.error(error.message);
  process.exitCode = 1;
}}
"""


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests[self.path] += 1
        server.connections.add(self.client_address)
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_error(401)
        accept = {"Accept": self.headers.get("Accept", "*/*")}
        answer = server.supervisor.request(self.command, self.path, body, accept)
        body = server.alter(answer.body) if self.path == OPS else answer.body
        if body is None:
            self.close_connection = True
            return
        self.send_response(answer.status)
        self.send_header("Content-Type", answer.headers["Content-Type"])
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class Cases:
    """`attempt(url, token, keys, ca)` runs one client."""

    @cached_property
    def home(self):
        home = self.folder()
        (home / "token").write_text(f"\ufeff{TOKEN}\r\n")
        return home

    def relay(self, alter=lambda body: body, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
        server.supervisor, server.alter = self.supervisor, alter
        server.requests, server.connections = Counter(), set()
        server.handle_error = lambda *_: None
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return server

    def ask(self, relay, keys=None, ca=None):
        env = CLIENT_ENV | {"XDG_STATE_HOME": str(self.home)}
        return self.attempt(env, relay.url, str(self.home / "token"), keys, ca)

    def assert_fails(self, done, says):
        self.assertNotEqual(done.returncode, 0)
        self.assertRegex(done.stderr, says)
        self.assertNotIn("Traceback", done.stderr)

    def test_keys_are_pinned_at_first_use(self):
        relay = self.relay()
        self.assertEqual(self.ask(relay).stdout, "42\n")
        self.assertLess(len(relay.connections), relay.requests.total(), "no connection was kept")
        pinned = self.home / f"sandbox-supervisor/keys/{quote(relay.url, safe='')}.pem"
        self.assertEqual(list(pinned.parent.iterdir()), [pinned])
        self.assertEqual(pinned.read_text(), (self.supervisor.root / "development.pub").read_text())
        relay.supervisor = self.start_supervisor()
        self.assert_fails(self.ask(relay), f"not a trusted key.*{pinned.name}")
        self.assertEqual(relay.requests["/v1/sandbox/keys"], 1)
        given = str(relay.supervisor.root / "development.pub")
        self.assertEqual(self.ask(relay, keys=given).stdout, "42\n")

    def test_a_lie_or_a_break_is_an_error_and_nothing_is_sent_again(self):
        for alter, says in (
            (lambda body: body.replace(b'"42', b'"41', 1), "does not verify: stdout"),
            (lambda body: body.splitlines(True)[-1], "does not verify: stdout"),
            (lambda body: body.replace(b'"exitCode":0', b'"exitCode":1'), "signature.value"),
            (lambda body: body.splitlines(True)[0], "without a result"),
            (lambda body: b"<html>\n", "JSON|expected value"),
            (lambda body: None, "answer from http://127.0.0.1"),
        ):
            with self.subTest(says):
                relay = self.relay(alter)
                keys = str(self.supervisor.root / "development.pub")
                self.assert_fails(self.ask(relay, keys), says)
                self.assertEqual(relay.requests[OPS], 1)

    @needs("openssl")
    def test_https_checks_the_certificate(self):
        certificate, key = self.home / "certificate.pem", self.home / "key.pem"
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=relay "
        request += "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        command("openssl", *request.split(), "-out", certificate, "-keyout", key)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        relay = self.relay(tls=tls)
        self.assert_fails(self.ask(relay), "certificate")
        self.assertEqual(relay.requests.total(), 0)
        done = self.ask(relay, ca=str(certificate))
        self.assertEqual(done.stdout, "42\n", done.stderr)


@host_only
class Rust(Cases, Scenario):
    def attempt(self, env, *values):
        flags = zip(("--url", "--token-file", "--public-key", "--ca-file"), values, strict=True)
        given = [f"{flag}={value}" for flag, value in flags if value]
        return cli("run", "--development", *given, "--", "echo", "42", env=env)


@host_only
class Python(Cases, Scenario):
    def attempt(self, env, *values):
        return command(sys.executable, "-c", PYTHON, json.dumps(values), env=env, check=False)


@host_only
@needs("node", TYPESCRIPT_BUILD)
class TypeScript(Cases, Scenario):
    def attempt(self, env, *values):
        argv = ["node", "--input-type=module", "-e", NODE, json.dumps(values)]
        return command(*argv, env=env, check=False)

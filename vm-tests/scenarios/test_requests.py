"""Bad requests get an error that names the field, and the daemon serves on."""

import http.client
import json
import socket

from harness import (
    MIB,
    OPS,
    Response,
    Scenario,
    artifact_read,
    artifact_write,
    exec_argv,
    host_only,
    run_path,
)

TRUE = "/usr/bin/true"


def true(**args):
    return exec_argv([TRUE], **args)


def answer_on(stream):
    answer = http.client.HTTPResponse(stream)
    answer.begin()
    return Response(answer.status, answer.headers, answer.read())


def post_head(*headers):
    return "\r\n".join([f"POST {OPS} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


@host_only
class BadRequests(Scenario):
    settings = {"config": {"admission": {"requestTimeoutSeconds": 3}}}

    def tearDown(self):
        self.run_ok(true())

    def invalid(self, *cases):
        for field, body in cases:
            with self.subTest(field, body=repr(body)[:200]):
                self.assert_refused(self.supervisor.post(body), 400, "invalid_request", field)

    def connect(self):
        return self.enterContext(self.supervisor.connect())

    def test_not_json(self):
        whole = json.dumps(true()).encode()
        bodies = [b"", b"nonsense", b"[]", b"null", b"\xff\xfe", whole[:-1], whole + b"{}"]
        self.invalid(*(("body", body) for body in bodies))

    def test_each_required_field(self):
        whole = true(timeoutMs=None)
        self.invalid(*((key, {k: v for k, v in whole.items() if k != key}) for key in whole))

    def test_wrong_types_and_values(self):
        self.invalid(
            ("timeoutMs", true(timeoutMs="30")),
            ("timeoutMs", true(timeoutMs=-1)),
            ("timeoutMs", true(timeoutMs=0)),
            ("timeoutMs", true(timeoutMs=1.5)),
            ("stdioMaxBytes", true(stdioMaxBytes=-1)),
            ("network", true(network="on")),
            ("args", true() | {"args": []}),
            ("args.argv", true() | {"args": {"argv": "/usr/bin/true"}}),
            ("args.argv", true() | {"args": {"argv": []}}),
            ("args.argv[1]", exec_argv([TRUE, "a\0b"])),
            ("args.argv[1]", exec_argv([TRUE, "x" * MIB])),
            ("args.stdin", true(stdin="!", stdinEncoding="base64")),
            ("args.cwd", true(cwd="/etc")),
            ("args.cwd", true(cwd="/workspace/../etc")),
            ("args.length", artifact_read("a", length=4 * MIB + 1)),
        )

    def test_unknown_and_repeated_keys_at_every_depth(self):
        text = json.dumps(true(limits={"pidsMax": 9}))

        def repeat(key, value):
            return text.replace(f'"{key}":', f'"{key}": {value}, "{key}":').encode()

        self.invalid(
            ("env", true() | {"env": {"A": "1"}}),
            ("args.env", true(env={"A": "1"})),
            ("args.shell", true(shell=True)),
            ("args.limits.cpuMax", true(limits={"cpuMax": "max"})),
            ("network", repeat("network", '"proxy-only"')),
            ("args.argv", repeat("argv", "[]")),
            ("args.limits.pidsMax", repeat("pidsMax", 9)),
        )

    def test_a_cwd_that_cannot_exist_and_a_step_in_another_form(self):
        self.assert_refused(
            self.supervisor.post(true(cwd="/workspace/new")), 400, "invalid_request", "args.cwd"
        )
        for step in (["goto", "http://a.invalid/"], {"action": 0, "url": "http://a.invalid/"}):
            request = {**true(), "op": "browser_action", "args": {"steps": [step]}}
            answer = self.supervisor.post(request)
            self.assert_refused(answer, 400, "invalid_request", "args.steps[0]")

    def test_bad_ids(self):
        bad = ["", ".", "..", "../x", "a/b", "-a", "a b", "a\n", "é", "a" * 129]
        fields = ["id", "orgId", "runId", "correlationId"]
        self.invalid(*((field, true() | {field: value}) for field in fields for value in bad))
        self.run_ok(true(id="a" * 128, org="0._-", run="Z" * 128))

    def test_bad_executable_paths(self):
        bad = ["true", "", "/usr/bin/*", "/usr/./bin/true", "/usr/bin/../bin/true", "/usr//bin/x"]
        lists = [[TRUE, path] for path in [*bad, "/usr/bin/"]]
        self.invalid(
            *(("allowedExecutables[1]", true() | {"allowedExecutables": paths}) for paths in lists),
            ("allowedExecutables", true() | {"allowedExecutables": [TRUE] * 8193}),
        )
        self.run_ok(exec_argv(["/usr/bin/[", "a", "]"]))

    def test_bad_artifact_paths(self):
        for path in ["", "/abs", "../up", "a/../b", "./a", "a//b", "a/", "a\nb", "a\0b"]:
            self.invalid(
                ("args.path", artifact_read(path)),
                ("args.path", artifact_write(path, "")),
                ("args.inputs[0]", true(inputs=[path])),
                ("args.outputs[0]", true(outputs=[path])),
            )
        self.invalid(("args.path", artifact_write(".logs/op/x", "")))

    def test_bad_ids_and_paths_in_routes(self):
        for method, path in [
            ("GET", run_path("%2e%2e") + "/artifacts"),
            ("DELETE", run_path("run", org="a%2Fb")),
            ("PUT", run_path("run") + "/artifacts/%2e%2e/x"),
            ("GET", run_path("run") + "/artifacts/%ff"),
            ("GET", run_path("run") + "/ops/-x"),
            ("POST", OPS + "/a%20b/cancel"),
        ]:
            with self.subTest(path):
                answer = self.supervisor.request(method, path)
                self.assertTrue(self.assert_refused(answer, 400, "invalid_request")["field"])

    def test_unknown_routes_and_methods_get_an_error_body(self):
        self.assert_refused(self.supervisor.get("/v2/nothing"), 404, "not_found")
        self.assert_refused(self.supervisor.get(run_path("run") + "/ops/absent"), 404, "not_found")
        wrong_method = self.supervisor.request("DELETE", OPS).expect(400, 404, 405)
        self.assertTrue(wrong_method.json["error"]["message"])

    def test_too_deep(self):
        body = json.dumps(true(stdin="HERE")).replace('"HERE"', "[" * 10**5 + "]" * 10**5)
        error = self.assert_refused(self.supervisor.post(body.encode()), 400, "invalid_request")
        self.assertIn("32", error["message"])

    def test_the_size_limit_is_exact(self):
        body = json.dumps(true()).encode().ljust(8 * MIB)
        self.assert_ok(self.supervisor.post(body).expect(200).json)
        self.assert_refused(self.supervisor.post(body + b" "), 413, "too_large", "body")

    def test_too_large_is_refused_before_it_is_sent(self):
        stream = self.connect()
        stream.sendall(post_head(f"Content-Length: {1 << 40}"))
        self.assert_refused(answer_on(stream), 413, "too_large", "body")

    def test_too_large_in_chunks(self):
        chunks = (b" " * MIB for _ in range(64))
        self.assert_refused(self.supervisor.request("POST", OPS, chunks), 413, "too_large", "body")

    def test_what_is_not_http_closes_only_its_connection(self):
        for garbage in [b"\x16\x03\x01\x00" * 9, post_head("Content-Length: x")]:
            stream = self.connect()
            stream.sendall(garbage)
            self.assertIn(b" 400 ", stream.recv(64))

    def test_a_body_that_ends_early_runs_nothing(self):
        request = true()
        body = json.dumps(request).encode()
        stream = self.connect()
        stream.sendall(post_head(f"Content-Length: {len(body) + 1}") + body)
        stream.shutdown(socket.SHUT_WR)
        while stream.recv(4096):
            pass
        self.assertIsNone(self.supervisor.state(request))

    def test_slow_requests_are_ended_and_hold_nobody_up(self):
        heads, bodies = ([self.connect() for _ in range(50)] for _ in range(2))
        for stream in heads:
            stream.sendall(post_head()[:20])
        for stream in bodies:
            stream.sendall(post_head("Content-Length: 1000") + b'{"id":')
        self.run_ok(true())
        for stream in bodies:
            self.assert_refused(answer_on(stream), 400, "invalid_request", "body")
        for stream in heads:
            while stream.recv(4096):
                pass

    def test_a_dispatch_as_an_editor_saves_it(self):
        text = "\ufeff" + json.dumps(true(), indent=2).replace("\n", "\r\n") + "\r\n\r\n"
        self.assert_ok(self.supervisor.post(text.encode()).expect(200).json)

    def test_one_connection_serves_good_and_bad_requests_in_turn(self):
        stream = self.connect()
        for request, status in [(true(), 200), (true(env={}), 400), (true(), 200)]:
            body = json.dumps(request).encode()
            stream.sendall(post_head(f"Content-Length: {len(body)}") + body)
            answer_on(stream).expect(status)

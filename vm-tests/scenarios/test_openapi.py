"""The daemon serves every route of its OpenAPI document, and answers as that says."""

import json
from collections import defaultdict

from harness import Scenario, bash, command, exec_argv, fresh, host_only, images, machine, needs
from harness.box import open_sandbox

VALIDATE = """
import json, sys
from jsonschema import Draft202012Validator
components, pairs = json.load(sys.stdin)
for schema, value in pairs:
    Draft202012Validator(schema | {"components": components}).validate(value)
"""


@host_only
@needs(str(machine.TOOLS_PYTHON))
class OpenApi(Scenario):
    settings = {}  # it reloads

    def setUp(self):
        self.document = self.supervisor.get("/v1/sandbox/openapi.json").expect(200).json
        self.routes = {
            operation["operationId"]: (method, path, operation)
            for path, item in self.document["paths"].items()
            for method, operation in item.items()
            if method != "parameters" and not operation["summary"].startswith("Gateway only")
        }
        self.names = defaultdict(lambda: fresh("name"), org="org", path="a")
        self.pairs, self.called = [], set()

    def call(self, name, body=b"", query="", **names):
        method, path, operation = self.routes[name]
        if isinstance(body, dict):
            self.pairs.append((operation["requestBody"]["content"]["application/json"], body))
        route = path.format_map(self.names | names if names else self.names)
        answer = self.supervisor.request(method.upper(), route + query, body)
        self.assertIn(str(answer.status), operation["responses"], (name, answer.body))
        content = operation["responses"][str(answer.status)]["content"]
        kind = answer.headers.get_content_type()
        self.assertIn(kind, content, name)
        if kind.endswith("json"):
            values = answer.body.splitlines() if kind.endswith("ndjson") else [answer.body]
            self.pairs += [(content[kind], json.loads(value)) for value in values]
        self.called.add(name)
        return answer

    def test_each_route_answers_by_its_schema(self):
        call, scope = self.call, {"org": "org", "run": self.names["run"]}
        waiting = exec_argv(["cat"], openStdin=True, **scope)
        answer = self.supervisor.submit(waiting)
        call("operationControl", {"resize": {"rows": 1, "columns": 1}}, id=waiting["id"])
        call("operationStdin", query="?close=true", id=waiting["id"])
        self.assert_ok(answer.result())
        call("dispatch", bash("echo >../state/a", state=True, id=self.names["id"], **scope))
        call("setExpiry", {"seconds": 60})
        call("copyState", {"from": scope["run"]}, run=fresh("run"))
        call("importImage", images.import_body([tar := images.layer(images.file("a"))]))
        call("presentLayers", {"layers": [images.digest(tar)]})

        self.names["id"] = fresh("box")
        call("open", open_sandbox(id=self.names["id"], **scope))
        request = {"id": self.names["command"], "argv": ["cat"], "openStdin": True}
        path = self.routes["command"][1].format_map(self.names)
        with self.supervisor.send("POST", path, request).getresponse() as lines:
            lines.readline()
        call("commandControl", {"signal": 18})
        call("commandStdin", b"text", "?close=true")
        call("command", request)
        self.names["snapshot"] = call("snapshot").json["id"]

        for method in ("put", "get", "post", "delete"):
            rest = [(path, name) for name, (verb, path, _) in self.routes.items() if verb == method]
            for _, name in sorted(rest, reverse=True):
                if name not in self.called:
                    call(name)
        pairs = [(content["schema"], value) for content, value in self.pairs]
        checked = json.dumps([self.document["components"], pairs])
        command(machine.TOOLS_PYTHON, "-c", VALIDATE, stdin=checked)
        self.assertEqual(self.called, set(self.routes))

"""The daemon serves every route of its OpenAPI document, and answers as that says."""

import json

from harness import Scenario, bash, command, fresh, host_only, machine, needs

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
    def test_each_route_answers_by_its_schema(self):
        def check(content, value):
            pairs.append((content["application/json"]["schema"], value))

        pairs = []
        document = self.supervisor.get("/v1/sandbox/openapi.json").expect(200).json
        run, name = fresh("run"), fresh("op")
        dispatch = bash("echo >a; echo >../state/a", org="org", run=run, id=name, state=True)
        bodies = {"dispatch": dispatch, "setExpiry": {"seconds": 60}}
        routes = [
            (method, path, item[method])
            for method in ("post", "put", "get", "delete")
            for path, item in sorted(document["paths"].items(), reverse=method == "delete")
            if method in item and not item[method]["summary"].startswith("Gateway only")
        ]
        self.assertGreater(len(routes), 15)
        for method, path, operation in routes:
            with self.subTest(operation["operationId"]):
                body = bodies.get(operation["operationId"], b"")
                if body:
                    check(operation["requestBody"]["content"], body)
                route = path.format(org="org", run=run, id=name, path="a")
                answer = self.supervisor.request(method.upper(), route, body)
                self.assertIn(str(answer.status), operation["responses"], answer.body)
                content = operation["responses"][str(answer.status)]["content"]
                self.assertIn(answer.headers.get_content_type(), content)
                if "application/json" in content:
                    check(content, answer.json)
        command(
            machine.TOOLS_PYTHON, "-c", VALIDATE, stdin=json.dumps([document["components"], pairs])
        )

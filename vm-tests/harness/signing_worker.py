"""A worker that runs nothing: it signs production results with its own key, and lies on request."""

import base64
import hashlib
import json
import subprocess
import tempfile
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from .dispatch import Json
from .settings import MIB

DETAILS = ("message", "payload", "artifacts", "egress")
UNSIGNED = ("stdout", "stderr", "signature", *DETAILS)
NAME = "signer"


def canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


ASSETS = {name: digest(name.encode()) for name in ("bwrap", "sandboxInit", "capabilityShell")}


def _openssl(*args: str | Path) -> bytes:
    return subprocess.run(["openssl", *args], capture_output=True, check=True).stdout


class Key:
    def __init__(self, folder: Path) -> None:
        self.secret, self.public = folder / "key.pem", folder / "key.pub"
        _openssl("genpkey", "-algorithm", "ed25519", "-out", self.secret)
        self.public.write_bytes(_openssl("pkey", "-in", self.secret, "-pubout"))
        self.id = digest(base64.b64decode(self.public.read_text().splitlines()[1])[-32:])

    def sign(self, result: Json) -> Json:
        with tempfile.NamedTemporaryFile() as message:
            message.write(canonical({k: v for k, v in result.items() if k not in UNSIGNED}))
            message.flush()
            value = _openssl(
                "pkeyutl", "-sign", "-rawin", "-inkey", self.secret, "-in", message.name
            )
        encoded = base64.b64encode(value).decode()
        return {**result, "signature": {"algorithm": "ed25519", "keyId": self.id, "value": encoded}}


def _confinement(dispatch: Json) -> Json:
    rates = {"rbps": 10 * MIB, "wbps": 10 * MIB, "riops": 1000, "wiops": 1000}
    return {
        "limits": {
            "timeoutMs": dispatch.get("timeoutMs", 30_000),
            "stdioMaxBytes": 262_144,
            "pidsMax": 64,
            "memoryMaxBytes": 512 * MIB,
            "cpuMax": "50000 100000",
            "ioMax": [{"major": 8, "minor": 0, **rates}],
            "workspaceMaxBytes": 1024 * MIB,
            "workspaceOutputMaxBytes": 256 * MIB,
            "workspaceLogsMaxBytes": 64 * MIB,
            "stateMaxBytes": None,
            "cpuTimeMs": None,
            "stackBytes": 8 * MIB,
        },
        "landlock": {
            **dict.fromkeys(("available", "enabled", "rulesetApplied"), True),
            "abi": 6,
            "reason": None,
        },
        "observed": {
            "hostUid": 61001,
            "noNewPrivs": True,
            "capabilities": [],
            "seccompMode": 2,
            "namespaces": {"user": 1},
        },
        "cleanup": {
            **dict.fromkeys(("processTreeReaped", "cgroupRemoved"), True),
            **dict.fromkeys(("workspaceTornDown", "quotaReleased"), True),
            "cgroupKilled": False,
        },
    }


def unsigned_result(dispatch: Json, build: str, manifest: Json) -> Json:
    """An `ok` that printed `42`, under the default limits."""
    details: Json = {"message": None, "payload": {"skipped": []}, "artifacts": [], "egress": []}
    return {
        "schemaVersion": 1,
        **{key: dispatch[key] for key in ("id", "orgId", "runId", "correlationId", "op")},
        "profile": dispatch["args"].get("profile", "default"),
        "status": "ok",
        "eventType": "sandbox.exec.finished",
        "sandboxBackend": "linux-bwrap-supervisor",
        "supervisorVersion": "0.1.0",
        "supervisorBuildId": build,
        "bwrapVersion": "0.12.0",
        "bwrapPath": "/usr/bin/bwrap",
        **{f"{name}Hash": value for name, value in ASSETS.items()},
        "operationManifestHash": digest(canonical(manifest)),
        **dict.fromkeys(("sandboxProfileHash", "seccompProfileHash", "inputsHash"), digest(b"")),
        "dispatchHash": digest(canonical(dispatch)),
        **dict.fromkeys(("requestedNetwork", "effectiveNetwork"), "off"),
        **dict.fromkeys(("reason", "proxy", "signal", "usage")),
        **_confinement(dispatch),
        "exitCode": 0,
        "startedAt": "2026-01-01T00:00:00.000Z",
        "durationMs": 1,
        "unenforced": [],
        "limitsHit": [],
        "truncated": False,
        "extensions": {},
        **dict.fromkeys(("stdoutEncoding", "stderrEncoding"), "utf8"),
        **{"stdout": "42\n", "stdoutBytes": 3, "stdoutHash": digest(b"42\n")},
        **{"stderr": "", "stderrBytes": 0, "stderrHash": digest(b"")},
        "detailsHash": digest(canonical(details)),
        **details,
    }


# An HTTP status and a body. A list is sent as NDJSON, and None ends the connection unanswered.
Answer = tuple[int, Json | list[Json] | bytes] | None


class SigningWorker(ThreadingHTTPServer):
    """Set `answer` to change what a dispatch gets. `dispatched` has the id of each that came."""

    request_queue_size = 128

    def __init__(self, folder: Path, build: str, manifest: Json) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.key, self.build, self.manifest = Key(folder), build, manifest
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.dispatched: list[str] = []
        self.results: dict[str, Json] = {}
        self.usage: Json = {"bytes": 0, "files": 0}  # of every run
        # By an operation's id, what answers the path and the body of every request about it.
        self.routes: dict[str, Callable[[str, Json], Answer]] = {}
        self.answer: Callable[[Json], Answer] = lambda dispatch: (200, self.honest(dispatch))
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def unsigned(self, dispatch: Json) -> Json:
        return unsigned_result(dispatch, self.build, self.manifest)

    def honest(self, dispatch: Json) -> Json:
        """A genuine result, which is also kept for `GET RUN/ops/{id}`."""
        self.results[dispatch["id"]] = self.key.sign(self.unsigned(dispatch))
        return self.results[dispatch["id"]]

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Scenarios kill the gateway in the middle of requests."""

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: SigningWorker

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def reply(self, status: int, body: Json | list[Json] | bytes) -> None:
        self.send_response(status)
        self.send_header("X-Sandbox-Host", NAME)
        if isinstance(body, list):
            self.send_header("Content-Type", "application/x-ndjson")
            body = b"".join(canonical(line) + b"\n" for line in body)
        content = body if isinstance(body, bytes) else canonical(body)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def is_routed(self, body: Json) -> bool:
        for id, route in list(self.server.routes.items()):
            if (id in self.path or id == body.get("id")) and (answer := route(self.path, body)):
                self.reply(*answer)
                return True
        return False

    def do_GET(self) -> None:
        if self.is_routed({}):
            return
        last = self.path.rsplit("/", 1)[1]
        if last == "host":
            self.reply(204, b"")
        elif last == "usage":
            self.reply(200, self.server.usage)
        elif result := self.server.results.get(last):
            self.reply(200, {"id": last, "state": "finished", "result": result})
        else:
            self.reply(404, {"error": {"code": "not_found", "message": "no", "field": None}})

    def do_POST(self) -> None:
        dispatch = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if self.is_routed(dispatch):
            return
        self.server.dispatched.append(dispatch["id"])
        if answer := self.server.answer(dispatch):
            self.reply(*answer)
        else:
            self.close_connection = True

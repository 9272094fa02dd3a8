"""A control folder with its workers and gateways. In production mode they run under their units."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from . import machine
from .api import Api, in_background, run_path
from .dispatch import ORG, Json, artifact_read, exec_argv, fresh
from .scenario import Scenario
from .servers import Haproxy, certificate
from .service import Child, Unit, cli, command, free_port
from .settings import build_manifest, merged, to_toml
from .signing_worker import ASSETS, UNSIGNED, SigningWorker, canonical, digest
from .supervisor import Supervisor
from .waiting import wait_for

# What a production supervisor's `config` needs, so that the worker's unit may use its socket.
SOCKET_GROUP: Json = {"socketGroup": "sandbox-supervisor"} if machine.production() else {}


@cache
def build_id() -> str:
    return cli("cutover", "build-id").stdout.strip()


@cache
def make_users() -> None:
    """NixOS has no such file: its module has made them."""
    if (users := machine.units() / "sysusers.conf").exists():
        command("systemd-sysusers", users)


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


class Server(Api):
    """A worker or a gateway on a port of its own, which it keeps across restarts."""

    def __init__(self, site: "Site", kind: str, flags: Sequence[str | Path], token: str) -> None:
        self.port = free_port()
        super().__init__(self.port, bearer(token))
        self.site, self.kind, self.url = site, kind, f"http://127.0.0.1:{self.port}"
        self.argv: list[str | Path] = [machine.binary(), kind, "--config", site.config_file]
        self.argv += ["--listen", f"127.0.0.1:{self.port}", *flags]
        self.service: Child | Unit
        self.start()

    def start(self) -> None:
        self.service = service = self.site.launch(self.kind, self.argv)
        wait_for(lambda: not service.running() or self.listening(), f"the {self.kind}'s port")
        assert service.running(), f"the {self.kind} did not start:\n{service.log()}"

    def stop(self, number: int) -> int:
        self.service.signal(number)
        return self.service.wait()

    def as_holder_of(self, token: str) -> Api:
        return Api(self.port, bearer(token))

    def events(self, dispatch: Json) -> list[Json]:
        """The events of this operation."""
        route = f"{run_path(dispatch['runId'], dispatch['orgId'])}/events"
        return [e for e in self.get(route).expect(200).json["events"] if e["id"] == dispatch["id"]]

    def trail(self, dispatch: Json) -> list[str]:
        return [event["type"].split(".")[1] for event in self.events(dispatch)]


class Site:
    """`gateway` holds changes to the configuration's table of that name."""

    def __init__(
        self, scenario: Scenario, manifest: Json | None = None, gateway: Json | None = None
    ) -> None:
        self.scenario, self.home = scenario, scenario.folder()
        self.manifest = manifest or build_manifest(None, None)
        self.control, self.ledger = self.home / "control", self.home / "gateway/ledger.sqlite"
        self.config_file, self.worker_token = (
            self.home / "config.toml",
            self.control / "worker-token",
        )
        (self.home / "manifest.json").write_text(json.dumps(self.manifest))
        self.ledger.parent.mkdir()
        self.assets = {**ASSETS, "manifest": digest(b"manifest")}  # what a made-up smoke saw
        self.config: Json = {}
        self.configure(controlDir=self.control, manifest=self.home / "manifest.json")
        self.configure(gateway=merged({"ledger": self.ledger}, gateway))
        self.must("token", "worker")
        self.token = self.new_token(ORG)

    def configure(self, **changes: Any) -> None:
        self.config = merged(self.config, changes)
        self.config_file.write_text(to_toml(self.config))

    def cli(self, name: str, *args: str | Path) -> subprocess.CompletedProcess[str]:
        return cli(name, "--config", self.config_file, *args)

    def must(self, name: str, *args: str | Path) -> str:
        """Runs a command that must succeed, and returns what it printed."""
        return command(machine.binary(), name, "--config", self.config_file, *args).stdout

    def new_token(self, org: str) -> str:
        return self.must("token", "new", "--org", org).strip()

    def file(self, content: str) -> Path:
        path = self.home / fresh("file")
        path.write_text(content)
        return path

    def launch(self, kind: str, argv: Sequence[str | Path]) -> Child | Unit:
        if not machine.production():
            return self.scenario.spawn(argv)
        make_users()
        own = [] if kind == "worker" else [f"ReadWritePaths={self.ledger.parent}"]
        if own:
            shutil.chown(self.ledger.parent, "sandbox-gateway")
            own += ["LoadCredential=", f"LoadCredential=worker-token:{self.worker_token}"]
        unit = Unit((machine.units() / f"sandbox-{kind}.service").read_text(), argv, None, own)
        self.scenario.addCleanup(unit.close)
        self.scenario.addCleanup(self.scenario._keep_log, kind, unit)
        return unit

    def trust(self, supervisor: Supervisor) -> None:
        keys = supervisor.get("/v1/sandbox/keys").expect(200).json["keys"]
        self.must("trust", "add", self.file("".join(key["publicKey"] for key in keys)))

    def start_worker(self, supervisor: Supervisor, *flags: str | Path) -> Server:
        """Also trusts the supervisor's keys."""
        self.trust(supervisor)
        token = self.worker_token.read_text().strip()
        return Server(self, "worker", ["--socket", supervisor.socket, *flags], token)

    def start_gateway(self, worker_url: str, *flags: str | Path) -> Server:
        return Server(self, "gateway", ["--worker", worker_url, *flags], self.token)

    def start_signing_worker(self) -> SigningWorker:
        worker = SigningWorker(self.scenario.folder(), build_id(), self.manifest)
        self.scenario.addCleanup(worker.close)
        self.must("trust", "add", worker.key.public)
        return worker

    def requirement_commands(self, build: str | None = None) -> dict[str, list[str | Path]]:
        """For each requirement, the arguments of `cutover` that record a made-up pass of it."""
        build = build or build_id()
        manifest = {"operationManifestHash": digest(canonical(self.manifest))}
        assets = {**self.assets, **manifest}

        def report(name: str, **fields: Any) -> list[str | Path]:
            common = {"schemaVersion": 1, "passed": True, "supervisorBuildId": build}
            return ["record", name, self.file(json.dumps({**common, **fields}))]

        return {
            "approval": ["approve", "--by", "test-approver", "--build", build],
            "ci": ["ci", "--passed", "test-run", "--build", build],
            "smoke": report("smoke", trustedKeys=True, assets=assets),
            "selftest": report("selftest", development=False, **manifest),
            "audit": report("audit", files=1),
            "pins": ["pins", "--from-smoke", "--build", build],
        }

    def cut_over(self, build: str | None = None, **real: list[str | Path]) -> None:
        """Writes a record from made-up requirements, but for those that are given."""
        for args in {**self.requirement_commands(build), **real}.values():
            self.must("cutover", *args)
        self.must("cutover", "--build", build or build_id())

    def accept(
        self, gateway: Server, *args: str | Path
    ) -> tuple[subprocess.CompletedProcess[str], Json]:
        """Runs `acceptance`, and also returns the record."""
        record, token = self.file("{}"), self.file(self.token)
        flags = ("--url", gateway.url, "--token-file", token, "--org", ORG, "--record", record)
        return self.cli("acceptance", *flags, *args), json.loads(record.read_text())


def assert_statuses_map(scenario: Scenario, gateway: Server, supervisor: Supervisor) -> None:
    """Each status has its HTTP code and its event. The cancel is of a running program."""
    for sent, status, http_status, code, event in [
        (exec_argv(["false"]), "ok", 200, None, "completed"),
        (artifact_read("absent"), "denied", 403, "denied", "blocked"),
        (exec_argv(["sleep", "600"], timeoutMs=200), "timeout", 408, "timeout", "failed"),
        (exec_argv(["sleep", "600"]), "cancelled", 409, "cancelled", "cancelled"),
        (exec_argv(["yes"], stdioMaxBytes=100), "error", 502, "operation_failed", "failed"),
    ]:
        call = in_background(gateway.post, sent)
        if status == "cancelled":
            supervisor.wait_for_program("sleep")
            scenario.assertEqual(gateway.cancel(sent), "cancelled")
        body = call.result().expect(http_status).json
        result = body["result"] if code else body
        scenario.assertEqual((result["status"], body.get("error", {}).get("code")), (status, code))
        scenario.assertEqual(gateway.trail(sent), ["requested", event])
        signed = {key: result[key] for key in result.keys() - UNSIGNED | {"signature"}}
        scenario.assert_result(gateway.events(sent)[1], code=code, evidence=signed)


def open_site(
    scenario: Scenario, supervisor: Supervisor, gateway: Json | None = None
) -> tuple[Site, Server, Server]:
    """A site, a worker and a development gateway in front of a development supervisor."""
    site = Site(scenario, supervisor.manifest, gateway)
    worker = site.start_worker(supervisor, "--name", "host-a")
    return site, worker, site.start_gateway(worker.url, "--development")


def open_balanced_site(
    scenario: Scenario, supervisor: Supervisor, gateway: Json | None = None
) -> tuple[Site, Server]:
    """A site and a development gateway that reaches its worker through HAProxy, with TLS."""
    site, (cert, key) = Site(scenario, supervisor.manifest, gateway), certificate(scenario.folder())
    worker = site.start_worker(supervisor, "--name", "host-a", "--tls-cert", cert, "--tls-key", key)
    haproxy = Haproxy(scenario, cert)
    haproxy.serve({"host-a": worker.port})
    return site, site.start_gateway(haproxy.url, "--development")

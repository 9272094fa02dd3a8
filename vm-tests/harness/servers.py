"""PostgreSQL and HAProxy, each on a loopback port of its own."""

import os
import re
import shutil
import signal
import tempfile
from collections.abc import Mapping
from pathlib import Path

from . import machine
from .api import Api
from .dispatch import fresh
from .scenario import Scenario
from .service import Child, command, free_port
from .waiting import wait_for

_DEBIAN = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
INITDB = str(_DEBIAN[-1]) if _DEBIAN else shutil.which("initdb") or "initdb"
PASSWORD = "test password"


def certificate(folder: Path) -> tuple[Path, Path]:
    """A self-signed certificate for 127.0.0.1 and `sandbox-worker`, and its key."""
    cert, key = folder / "tls.crt", folder / "tls.key"
    command(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-nodes", "-keyout", key, "-out", cert, "-subj", "/CN=sandbox-worker"),
        *("-addext", "subjectAltName=DNS:sandbox-worker,IP:127.0.0.1"),
        *("-addext", "basicConstraints=critical,CA:FALSE"),
    )
    return cert, key


class Postgres:
    """It asks for `PASSWORD` and offers TLS with `cert`."""

    def __init__(self) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="postgres-", dir=machine.plain_disk()))
        self.user = "nobody" if os.geteuid() == 0 else None
        self.port, self.programs = free_port(), Path(INITDB).resolve().parent
        self.password_file = self.home / "password"
        self.password_file.write_text(PASSWORD + "\n")
        self.cert, self.key = certificate(self.home)
        if self.user:
            command("chown", "-R", self.user, self.home)
        options = ("--no-sync", "--auth=scram-sha-256", f"--pwfile={self.password_file}")
        command(INITDB, "-U", "test", *options, self.home / "data", user=self.user, cwd=self.home)
        self.start()

    def start(self) -> None:
        argv: list[str | Path] = [self.programs / "postgres", "-D", self.home / "data", "-l", "-F"]
        argv += ["-h", "127.0.0.1", "-p", str(self.port), "-k", self.home]
        argv += [f"--ssl_cert_file={self.cert}", f"--ssl_key_file={self.key}"]
        self.child = Child(argv, self.home / "log", user=self.user)
        ready = (self.programs / "pg_isready", "-h", "127.0.0.1", "-p", str(self.port))
        wait_for(
            lambda: not self.child.running() or command(*ready, check=False).returncode == 0,
            "PostgreSQL",
        )
        assert self.child.running(), self.child.log()

    def stop(self) -> None:
        self.child.signal(signal.SIGINT)
        self.child.wait()

    def url(self, database: str) -> str:
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    def sql(self, url: str, script: str) -> str:
        psql = (self.programs / "psql", "-XqAt", "-v", "ON_ERROR_STOP=1", url)
        return command(*psql, stdin=script, env={"PGPASSWORD": PASSWORD}).stdout

    def new_ledger(self) -> dict[str, str | Path]:
        """The gateway's settings for an empty database."""
        name = fresh("ledger")
        self.sql(self.url("postgres"), f"CREATE DATABASE {name}")
        files = {"ledgerPasswordFile": self.password_file, "ledgerCa": self.cert}
        return {"ledger": self.url(name), **files}

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.home)


class Haproxy:
    """The shipped configuration, changing only its addresses, CA file and health check."""

    def __init__(self, scenario: Scenario, authority: Path) -> None:
        self.scenario, self.authority, self.port = scenario, authority, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.child: Child | None = None

    def serve(self, workers: Mapping[str, int]) -> None:
        """Starts, or starts again, with these workers' ports by their names."""
        if self.child:
            self.child.close()
        text = (machine.REPO / "deploy/haproxy/haproxy.cfg").read_text()
        text = re.sub(r"(?m)^ +(server|log|user|group|maxconn) .*\n", "", text)
        for shipped, ours in {
            "127.0.0.1:7402": f"127.0.0.1:{self.port}",
            "/etc/haproxy/sandbox-ca.pem": str(self.authority),
            # What HAProxy 3.3 does unless told otherwise, so that any version shows it.
            "retries 0": "retries 0\n    default-server sni req.hdr(host),field(1,:)",
            "expect status 200": "expect string DEVELOPMENT",
            "inter 2s": "inter 4s fastinter 200ms",  # `inter` also bounds the handshake
        }.items():
            assert shipped in text, shipped
            text = text.replace(shipped, ours)
        text += "".join(f"    server {name} 127.0.0.1:{port}\n" for name, port in workers.items())
        config = self.scenario.folder() / "haproxy.cfg"
        config.write_text(text)
        self.child = child = self.scenario.spawn(["haproxy", "-db", "-n", "200", "-f", config])
        wait_for(lambda: not child.running() or Api(self.port).listening(), "HAProxy")
        assert child.running(), child.log()

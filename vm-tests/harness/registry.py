"""Images that umoci and skopeo make, and a real registry on loopback that serves them."""

import json
import shutil
import socket
from pathlib import Path

from .dispatch import Json, fresh
from .scenario import Scenario
from .service import command, free_port
from .waiting import wait_for

LOGIN = "reader:secret"
_HTPASSWD = "reader:$2b$04$CyY86RdrBYeVLh8cDTBtK.Wgw2o0ZWduZwOCurMDi0tCbjtAeqAuO\n"


def skopeo(*args: str | Path) -> str:
    return command("skopeo", "--insecure-policy", *args).stdout


class Layout:
    """An OCI layout whose image `main` starts without a layer."""

    def __init__(self, scenario: Scenario) -> None:
        self.home = scenario.folder()
        self.path = self.home / "layout"
        self.image = f"{self.path}:main"
        command("umoci", "init", "--layout", self.path)
        command("umoci", "new", "--image", self.image)

    def add(self, tar: Path) -> None:
        command("umoci", "raw", "add-layer", "--image", self.image, tar)

    def add_folder(self, folder: Path) -> None:
        tar = self.home / fresh("layer")
        command("tar", "-cf", tar, "--sort=name", "--owner=0", "--group=0", "-C", folder, ".")
        self.add(tar)

    def add_files(self, files: dict[str, str]) -> None:
        top = self.home / fresh("files")
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(text)
        self.add_folder(top)

    def add_busybox(self) -> Path:
        """A root as Alpine lays it out, with no bash and no glibc."""
        top = self.home / "busybox"
        for name in ("bin", "etc", "root"):
            (top / name).mkdir(parents=True)
        shutil.copy(shutil.which("busybox") or "busybox", top / "bin")
        for applet in {*command("busybox", "--list").stdout.split()} - {"busybox", "bash"}:
            (top / "bin" / applet).symlink_to("/bin/busybox")
        (top / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (top / "etc/group").write_text("root:x:0:\n")
        self.add_folder(top)
        return top

    def configure(self, *flags: str) -> None:
        command("umoci", "config", "--image", self.image, *flags)

    def descriptor(self, tag: str = "main") -> Json:
        listed = json.loads((self.path / "index.json").read_text())["manifests"]
        return dict(next(one for one in listed if tag in one["annotations"].values()))

    def blob(self, digest: str) -> Path:
        return self.path / "blobs" / digest.replace(":", "/")

    def unpacked(self) -> Path:
        bundle = self.home / fresh("bundle")
        command("umoci", "unpack", "--rootless", "--image", self.image, bundle)
        return bundle / "rootfs"


class Registry:
    """Debian's docker-registry. A private one asks for LOGIN."""

    def __init__(self, scenario: Scenario, private: bool = False) -> None:
        self.home, self.port = scenario.folder(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        config: Json = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self.home)}},
            "http": {"addr": self.address},
        }
        if private:
            (self.home / "users").write_text(_HTPASSWD)
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(self.home / "users")}}
        (self.home / "config.yml").write_text(json.dumps(config))
        self.server = scenario.spawn(["docker-registry", "serve", self.home / "config.yml"])
        wait_for(self._listens, "the registry's port")

    def _listens(self) -> bool:
        assert self.server.running(), self.server.log()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def push(self, source: str, *flags: str) -> str:
        """Copies an image of a layout into a new repository, and gives its reference."""
        reference = f"{self.address}/tests/{fresh('image')}:1"
        to = ("--dest-tls-verify=false", "--dest-creds", LOGIN, f"docker://{reference}")
        skopeo("copy", "--quiet", *flags, f"oci:{source}", *to)
        return reference

    def digest(self, reference: str) -> str:
        flags = ("--tls-verify=false", "--creds", LOGIN, "--format", "{{.Digest}}")
        return skopeo("inspect", *flags, f"docker://{reference}").strip()

    def blob(self, digest: str) -> Path:
        name = digest.removeprefix("sha256:")
        return self.home / f"docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"

"""The tool's verbs for variables, files, tars and ports, as commands of a live sandbox."""

import errno
import io
import json
import random
import sys
import tarfile

from harness import command, host_only, needs
from harness.box import TOOL
from harness.live import InSandbox

# Prints a tree. Times that no tar gave are left out, and so is the root.
DESCRIBE = """
import json, os, stat, sys
found, folders = {}, [sys.argv[1]]
while folders:
    for entry in os.scandir(folders.pop()):
        status, content = os.lstat(entry), None
        if entry.is_symlink():
            content = os.readlink(entry)
        else:
            os.chmod(entry, status.st_mode | 0o700)
            if entry.is_dir():
                folders.append(entry.path)
            else:
                content = os.path.getsize(entry), status.st_nlink
        time = status.st_mtime_ns if status.st_mtime < 1e6 else None
        found.setdefault(os.path.relpath(entry, sys.argv[1]), [status.st_mode, content, time])
print(json.dumps(found))
"""
IPV6_SERVER = """
import socket
server = socket.create_server(("::1", 7000), family=socket.AF_INET6)
print("listening", flush=True)
with server.accept()[0] as connection:
    connection.sendall(connection.makefile("rb").read().upper())
"""
KINDS = {
    "file": tarfile.REGTYPE,
    "folder": tarfile.DIRTYPE,
    "symlink": tarfile.SYMTYPE,
    "link": tarfile.LNKTYPE,
    "device": tarfile.CHRTYPE,
}


def tar_of(*entries, style=tarfile.PAX_FORMAT):
    """Each entry is a kind, a name, and its content or target, and perhaps a mode."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=style) as tar:
        for time, (kind, name, content, *mode) in enumerate(entries):
            info = tarfile.TarInfo(name)
            info.type, info.mode, info.mtime = KINDS[kind], mode[0] if mode else 0o755, time + 0.5
            info.size, info.linkname = (len(content), "") if kind == "file" else (0, content)
            tar.addfile(info, io.BytesIO(content.encode(errors="replace")))
    return buffer.getvalue()


def random_layer(dice):
    entries = []
    for _ in range(12):
        parent = "".join(dice.choices(["a/", "a/", "b/", "s/", "../", "L" * 120 + "/"], k=2))
        mode = dice.choice([0o755, 0o555, 0o600, 0o1777, 0])
        file = ("file", parent + dice.choice("xy\udce9"), "x" * dice.randrange(900), mode)
        entries += dice.choice(
            [
                [file],
                [file, ("link", parent + "h", file[1])],
                [("folder", parent + dice.choice("abx"), "", mode)],
                [("symlink", dice.choice("sy"), dice.choice(["/a", "../../b", "a/new", "/"]))],
                [("file", parent + ".wh." + dice.choice("abxs"), "")],
                [("file", parent + ".wh..wh..opq", "")],
            ]
        )
    return tar_of(*entries, style=dice.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]))


class WithTool(InSandbox):
    def tool(self, *words, stdin=b""):
        result = self.box.run([TOOL, *words], stdin=stdin)
        self.assertEqual((result.exit_code, result.stderr), (0, ""))
        return result.stdout_data

    def lines(self, *words):
        return [json.loads(line) for line in self.tool(*words).splitlines()]

    def assert_fails(self, code, message, *words, stdin=b""):
        result = self.box.run([TOOL, *words], stdin=stdin)
        self.assertEqual(result.exit_code, code, result.stderr)
        self.assertRegex(result.stderr, rf"\A.*{message}.*\n\Z")

    def described(self, path):
        return json.loads(self.box.run(["python3", "-c", DESCRIBE, path]).stdout)


class Everywhere(WithTool):
    def test_a_folder_moves_between_mounts(self):
        entries = ("folder", "d", "", 0o555), ("file", "d/f", "text"), ("symlink", "l", "/etc")
        self.tool("unpack", "/tmp/from", stdin=tar_of(*entries))
        self.tool("move", "/tmp/from", "/dev/shm/new/to")
        self.assert_fails(errno.ENOENT, "No such file", "stat", "/tmp/from")
        listed = self.lines("list", "/dev/shm/new", "9")
        facts = [(entry["name"], entry["mode"], entry["modifiedNs"]) for entry in listed[1:]]
        times = "500000000", "1500000000", "2500000000"
        self.assertEqual(facts, list(zip("dfl", (0o555, 0o755, 0o777), times, strict=True)))
        self.assertEqual(self.tool("read", "/dev/shm/new/to/d/f"), b"text")


@host_only
class Files(WithTool):
    def test_env_looks_on_the_new_path(self):
        self.tool("write", "/tmp/bin/mine", "755", stdin='#!/bin/sh\necho "$A" "$1"')
        words = "A=0", "A=a b=c", "PATH=/none:/tmp/bin", "--", "mine", "--"
        self.assertEqual(self.tool("env", *words), b"a b=c --\n")
        self.assert_fails(127, "mine: No such file", "env", "--", "mine")
        self.assert_fails(126, "/tmp: Permission denied", "env", "--", "/tmp")

    def test_failures_give_their_errno(self):
        self.tool("write", "/tmp/d/file")
        for code, message, *words in [
            (errno.ENOENT, "/tmp/none: No such file", "read", "/tmp/none"),
            (errno.EISDIR, "Is a directory", "read", "/tmp/d"),
            (errno.ENOTDIR, "Not a directory", "list", "/tmp/d/file"),
            (errno.ENOTDIR, "Not a directory", "write", "/tmp/d/file/below"),
            (errno.EEXIST, "File exists", "mkdir", "/tmp/d/"),
            (errno.EROFS, "Read-only", "write", "/usr/new"),
            (errno.EINVAL, "Name the folder", "remove", "/tmp/d/.."),
            (errno.EINVAL, "Not a number", "write", "/tmp/d/file", "9"),
            (errno.EINVAL, "usage: tool move FROM TO", "move", "/tmp/d"),
            (errno.ECONNREFUSED, "port 7001: Connection refused", "connect", "7001"),
        ]:
            with self.subTest(words):
                self.assert_fails(code, message, *words)

    def test_odd_names_are_escaped_and_links_are_not_followed(self):
        odd = "caf\U0010fee9\U0010fe0a"
        self.box.shell("mkdir -p /tmp/d/b /tmp/e; cd /tmp/d; echo 1 > $'caf\\xe9\\n'")
        self.box.shell("touch /tmp/e/kept; ln -s /tmp/e a; touch b/c; chmod 555 b")
        listed = [(entry["path"], entry["kind"]) for entry in self.lines("list", "/tmp/d/", "5")]
        names = {"a": "symlink", "b": "folder", "b/c": "file", odd: "file"}
        self.assertEqual(listed, [(f"/tmp/d/{name}", kind) for name, kind in names.items()])
        self.assertEqual(self.tool("read", f"/tmp/d/{odd}"), b"1\n")
        for flags, name in ([], "caf\udce9\n"), (["--escaped"], odd):
            packed = self.tool("pack", "/tmp/d", *flags)
            with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
                self.assertEqual(tar.getnames(), ["a", "b", "b/c", name])
            self.tool("unpack", "/tmp/copy", *flags, stdin=packed)
            self.assertEqual(len(self.lines("list", "/tmp/copy", "5")), 4)
        self.tool("remove", "/tmp/d")
        self.assertEqual(self.box.shell("ls /tmp/d /tmp/e").stdout, "/tmp/e:\nkept\n")

    def test_watch_follows_new_folders(self):
        self.tool("mkdir", "/tmp/d/old")
        job = self.start_until([TOOL, "watch", "/tmp/d", "--recursive"], "ready")
        self.box.shell("cd /tmp/d; echo > old/f; chmod 600 old/f; mv old/f g; rm g; mkdir -p n/m")
        seen = ""
        while '"n/m"' not in seen:
            seen += job.read().text
        changes = [tuple(json.loads(line).values()) for line in seen.split()]
        expected = "create old/f,write old/f,chmod old/f,rename old/f,create g,remove g,create n"
        self.assertEqual(changes[:7], [tuple(change.split()) for change in expected.split(",")])

    def test_connect_reaches_ipv6_and_passes_on_the_end_of_input(self):
        self.start_until(["python3", "-c", IPV6_SERVER], "listening")
        result = self.box.run([TOOL, "connect", "7000"], stdin="x" * 500_000)
        self.assertEqual((result.stdout, result.stderr), ("X" * 500_000, "connected\n"))


@host_only
class Layers(WithTool):
    def test_a_hostile_layer_stays_in_its_tree(self):
        self.tool("write", "/tmp/outside/kept", stdin="kept")
        self.tool("mkdir", "/tmp/root")
        layer = tar_of(
            ("symlink", "out", "/tmp/outside"),
            ("file", "out/kept", "changed"),
            ("file", "../outside/.wh.kept", ""),
            ("symlink", "up", "../outside"),
            ("file", "up/.wh..wh..opq", ""),
            ("file", "up/new", ""),
            ("symlink", "last", "/tmp/outside/kept"),
            ("file", "last", "changed", 0o6755),
            ("device", "null", ""),
        )
        self.tool("unpack-layer", "/tmp/root", stdin=layer)
        stolen = tar_of(("link", "stolen", "../outside/kept"))
        self.assert_fails(errno.ENOENT, "hard link", "unpack-layer", "/tmp/root", stdin=stolen)
        tree = self.described("/tmp/root")
        names = "last out outside outside/new tmp tmp/outside tmp/outside/kept up"
        self.assertEqual((sorted(tree), tree["last"][0]), (names.split(), 0o100755))
        self.assertEqual(self.box.shell("cd /tmp/outside; ls; cat kept").stdout, "kept\nkept")

    def test_a_broken_tar_is_refused(self):
        whole = tar_of(("file", "f", "x" * 2000), style=tarfile.GNU_FORMAT)
        for message, tar in [
            ("truncated", whole[:1000]),
            ("checksum", b"g" + whole[1:]),
            ("checksum", bytes(512) + whole),
            ("more than 4095 bytes", tar_of(("file", "a/" * 3000, ""))),
            ("its own root", tar_of(("symlink", "a/..", "/"))),
            ("names no file", tar_of(("file", ".wh...", ""))),
        ]:
            with self.subTest(message):
                self.assert_fails(errno.EINVAL, message, "unpack-layer", "/dev/shm", stdin=tar)

    def test_an_upload_replaces_no_folder_and_has_no_whiteouts(self):
        self.tool("write", "/tmp/d/kept")
        self.tool("unpack", "/tmp/d", stdin=tar_of(("file", ".wh.kept", "")))
        self.assert_fails(errno.EISDIR, "", "unpack", "/tmp", stdin=tar_of(("file", "d", "")))
        self.assertEqual(sorted(self.described("/tmp/d")), [".wh.kept", "kept"])

    @needs("umoci")
    def test_random_layers_give_the_tree_that_umoci_gives(self):
        for seed in range(6):
            dice, folder, root = random.Random(seed), self.folder(), f"/tmp/{seed}"
            image = "--image", f"{folder}/layout:test"
            command("umoci", "init", "--layout", folder / "layout")
            command("umoci", "new", *image)
            self.tool("mkdir", root)
            for _ in range(3):
                (folder / "layer").write_bytes(layer := random_layer(dice))
                command("umoci", "raw", "add-layer", *image, folder / "layer")
                self.tool("unpack-layer", root, stdin=layer)
            unpack = "umoci", "raw", "unpack", "--rootless", *image, folder / "root"
            command("sh", "-c", 'umask 022; exec "$@"', "sh", *unpack)
            theirs = json.loads(command(sys.executable, "-c", DESCRIBE, folder / "root").stdout)
            ours = self.described(root)
            # umoci lets a folder's time slip when it makes or removes one deeper inside.
            for path, facts in theirs.items():
                facts[2] = facts[2] or ours.get(path, facts)[2]
            self.assertEqual(ours, theirs, seed)

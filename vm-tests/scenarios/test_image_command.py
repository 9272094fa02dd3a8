"""`image` and `snapshot`, with images from standard tools and a real registry on loopback."""

import base64
import hashlib
import json
import os
import socket
import stat
import tarfile
from functools import cached_property

from harness import (
    Scenario,
    cli,
    command,
    deadline,
    fresh,
    host_only,
    machine,
    needs,
    needs_root,
    slow,
)
from harness import clients as _  # noqa: F401 (it puts the client on the path)
from harness.images import digest
from harness.registry import LOGIN, Layout, Registry, skopeo

# isort: split
import sandbox_supervisor as sdk

# What a sandbox has of its own in place of the image's.
SANDBOXES_OWN = {".sandbox", "dev", "proc", "sys", "tmp", "workspace"}
ADDED = {"etc/hosts", "etc/apt/apt.conf.d/00sandbox", "etc/dpkg/dpkg.cfg.d/00sandbox"}


def facts(kind, mode, modified, content):
    """Folders get their times from what is put in them, and setuid bits are dropped."""
    if kind == "file":
        return kind, mode & 0o777, int(modified), hashlib.sha256(content).hexdigest()
    return (kind, mode & 0o777) if kind == "folder" else (kind, content)


def tree_of_folder(top):
    tree, names = {}, {}
    for path in top.rglob("*"):
        name, found = str(path.relative_to(top)), path.lstat()
        if stat.S_ISREG(found.st_mode):
            tree[name] = facts("file", found.st_mode, found.st_mtime, path.read_bytes())
            names.setdefault(found.st_ino, set()).add(name)
        elif stat.S_ISLNK(found.st_mode):
            tree[name] = facts("symlink", 0, 0, os.readlink(path))
        else:
            tree[name] = facts("folder", found.st_mode, 0, None)
    return tree, sorted(sorted(twins) for twins in names.values() if len(twins) > 1)


def tree_of_tar(path):
    tree, names = {}, {}
    with tarfile.open(path) as tar:
        for member in tar:
            if member.isreg() or member.islnk():
                content = tar.extractfile(member).read()
                tree[member.name] = facts("file", member.mode, member.mtime, content)
                names.setdefault(member.linkname or member.name, set()).add(member.name)
            else:
                kind = "symlink" if member.issym() else "folder"
                tree[member.name] = facts(kind, member.mode, 0, member.linkname)
    return tree, sorted(sorted(twins) for twins in names.values() if len(twins) > 1)


@host_only
@needs("umoci", "skopeo", "busybox")
class ImageCommand(Scenario):
    @cached_property
    def org(self):
        return fresh("org")

    @cached_property
    def layout(self):
        layout = Layout(self)
        self.root = layout.add_busybox()
        return layout

    @cached_property
    def client(self):
        client = sdk.Client(socket=self.supervisor.socket, development=True, org=self.org)
        return self.enterContext(client)

    def attempt(self, *args, **options):
        # The developer's own Docker credentials stay out of it.
        env = {"DOCKER_CONFIG": "/nonexistent", **options.pop("env", {})}
        return self.supervisor.cli(*args, "--org", self.org, "--development", env=env, **options)

    def must(self, *args, **options):
        done = self.attempt(*args, **options)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done

    def assert_refused(self, cause, *args, **options):
        done = self.attempt(*args, **options)
        self.assertEqual((done.returncode, done.stdout), (1, ""), done.stderr)
        self.assertRegex(done.stderr, cause)

    def names(self):
        return [
            image["name"]
            for image in json.loads(self.must("image", "ls", "--json").stdout)["images"]
            if not image["shared"]
        ]

    def shell(self, image, script):
        flags = ("--org", self.org, "--development", "--image", image)
        done = self.supervisor.cli("run", *flags, "--", "sh", "-c", script)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def assert_tree_is(self, image, top):
        expected, twins = tree_of_folder(top)
        tops = {name.split("/")[0] for name in expected} - SANDBOXES_OWN
        with self.client.open(image=image) as box:
            # A first look at a folder of an overlay can change its parent, and tar would complain.
            box.run(["find", "etc"], cwd="/")
            done = box.run(["tar", "-cf", "/tmp/tree", *tops], cwd="/", timeout=None)
            self.assertEqual(done.exit_code, 0, done)
            box.files.download("/tmp/tree", packed := self.folder() / "tree")
        found, found_twins = tree_of_tar(packed)
        wanted = {name: one for name, one in expected.items() if name.split("/")[0] in tops}
        differences = {*found.items()} ^ {*wanted.items()}
        self.assertEqual([one for one in sorted(differences) if one[0] not in ADDED], [])
        self.assertEqual(found_twins, twins)


@needs("docker-registry")
class Pulls(ImageCommand):
    @cached_property
    def registry(self):
        return Registry(self)

    def test_an_alpine_like_image_runs_with_its_settings_and_its_digest_is_evidence(self):
        passwd = "root:x:0:0::/root:/bin/sh\napp:x:1234:100::/srv/app:/bin/sh\n"
        self.layout.add_files({"etc/passwd": passwd, "etc/group": "staff:x:50:\n"})
        self.layout.add_files({"srv/app/greeting": "hello\n", "work/.keep": ""})
        self.layout.configure(
            "--config.user=app:staff", "--config.env=A=b c", "--config.workingdir=/work"
        )
        reference = self.registry.push(self.layout.image)
        # A proxy is for other hosts.
        deaf = self.enterContext(socket.socket())
        deaf.bind(("127.0.0.1", 0))
        env = {"HTTP_PROXY": f"http://127.0.0.1:{deaf.getsockname()[1]}", "NO_PROXY": "other"}
        pulled = self.must("image", "pull", reference, env=env)
        self.assertEqual(pulled.stdout, self.registry.digest(reference) + "\n")
        said = self.shell(reference, 'echo "$(id -u):$(id -g) $A $PWD"; cat ~/greeting')
        self.assertEqual(said, "1234:50 b c /work\nhello\n")
        root = self.client.run(["true"], image=reference).raw["extensions"]["root"]
        self.assertEqual(root["image"]["digest"], pulled.stdout.strip())
        self.assert_tree_is(reference, self.layout.unpacked())

    def test_thirty_layers_in_zstd_give_umocis_tree(self):
        for number in range(28):
            files = {f"stack/{number}/é and a space": str(number), "stack/top": str(number)}
            if number % 3 == 2:
                files[f"stack/.wh.{number - 1}"] = ""
            if number % 9 == 8:
                files |= {f"stack/{number - 2}/.wh..wh..opq": "", f"stack/{number - 2}/new": ""}
            self.layout.add_files(files)
        odd = self.folder() / "stack" / ("long" * 60)
        odd.mkdir(parents=True)
        (odd / os.fsdecode(b"caf\xe9")).write_text("twin")
        os.link(odd / os.fsdecode(b"caf\xe9"), odd.parent / "twin")
        (odd.parent / "top").symlink_to("../../../outside")
        self.layout.add_folder(odd.parents[1])
        reference = self.registry.push(self.layout.image, "--dest-compress-format=zstd")
        served = json.loads(self.registry.blob(self.registry.digest(reference)).read_text())
        self.assertEqual([one["mediaType"][-4:] for one in served["layers"]], ["zstd"] * 30)
        self.must("image", "pull", reference, "--name", "deep")
        self.assert_tree_is("deep", self.layout.unpacked())

    def test_an_index_gives_this_machines_image_and_present_layers_are_not_fetched(self):
        self.layout.configure("--tag=foreign", "--architecture=s390x")
        platform = json.loads(skopeo("inspect", f"oci:{self.layout.image}"))["Architecture"]
        both = [("foreign", "s390x"), ("main", platform)]
        manifests = [
            self.layout.descriptor(tag)
            | {"annotations": {}, "platform": {"os": "linux", "architecture": name}}
            for tag, name in both
        ]
        kind = "application/vnd.oci.image.index.v1+json"
        index = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": manifests}).encode()
        self.layout.blob(digest(index)).write_bytes(index)
        listing = json.loads((self.layout.path / "index.json").read_text())
        name = {"org.opencontainers.image.ref.name": "both"}
        listing["manifests"].append(
            {"mediaType": kind, "digest": digest(index), "size": len(index), "annotations": name}
        )
        (self.layout.path / "index.json").write_text(json.dumps(listing))
        reference = self.registry.push(f"{self.layout.path}:both", "--all")
        self.assertIn("0 of them already", self.must("image", "pull", reference).stderr)
        manifest = json.loads(self.layout.blob(manifests[1]["digest"]).read_text())
        self.registry.blob(manifest["layers"][0]["digest"]).write_bytes(b"")
        pinned = f"{reference.removesuffix(':1')}@{digest(index)}"
        self.assertEqual(self.must("image", "pull", pinned).stdout.strip(), digest(index))
        self.assertEqual(self.shell(pinned, "echo ran"), "ran\n")
        imported = self.must("image", "import", "nested", f"{self.layout.path}:both")
        self.assertEqual(imported.stdout.strip(), digest(index))
        self.assert_refused("it is for linux/s390x", "image", "import", "foreign", self.layout.path)

    def test_a_layer_with_another_digest_or_a_missing_image_leaves_nothing(self):
        reference = self.registry.push(self.layout.image)
        manifest = json.loads(self.registry.blob(self.registry.digest(reference)).read_text())
        # gzip's header has a time, which no checksum of its own covers.
        with self.registry.blob(manifest["layers"][0]["digest"]).open("r+b") as blob:
            blob.seek(4)
            blob.write(b"\1\2\3\4")
        self.assert_refused("layer 1.*(?i:invalid digest)", "image", "pull", reference)
        self.assert_refused("manifest unknown", "image", "pull", f"{reference}-absent")
        self.assertEqual(self.names(), [])

    def test_a_private_registry_takes_dockers_credentials(self):
        registry, config = Registry(self, private=True), self.folder()
        pull, env = (
            ("image", "pull", registry.push(self.layout.image)),
            {"DOCKER_CONFIG": str(config)},
        )

        def log_in(login):
            auths = {registry.address: {"auth": base64.b64encode(login.encode()).decode()}}
            (config / "config.json").write_text(json.dumps({"auths": auths}))

        self.assert_refused("wants credentials.*docker login", *pull, env=env)
        log_in("reader:wrong")
        self.assert_refused("refused Docker's credentials", *pull, env=env)
        log_in(LOGIN)
        self.must(*pull, env=env)
        self.assertEqual(self.names(), [pull[2]])

    @slow
    @deadline(1800)
    @needs_root
    @needs("mmdebstrap")
    def test_a_debian_image_gives_umocis_tree(self):
        layout, root = Layout(self), self.folder() / "root"
        command(machine.TESTS / "guest", "--bootstrap", root, "--variant=essential")
        layout.add_folder(root)
        self.must("image", "pull", self.registry.push(layout.image), "--name", "debian")
        self.assertEqual(
            self.shell("debian", "dpkg-query -Wf '${Status}' bash"), "install ok installed"
        )
        self.assert_tree_is("debian", layout.unpacked())


class Imports(ImageCommand):
    def test_each_kind_of_source_gives_the_same_root(self):
        here, image = self.folder(), f"oci:{self.layout.image}"
        os.link(self.root / "etc/group", self.root / "etc/group-")
        self.layout.add_folder(self.root)
        self.layout.add_folder(self.root)  # `docker save` keeps a repeated layer once
        skopeo("copy", "--quiet", image, f"oci-archive:{here}/oci.tar")
        skopeo("copy", "--quiet", image, f"docker-archive:{here}/saved.tar:saved:1")
        command("gzip", "-1", "--keep", here / "saved.tar")
        command("tar", "-cf", here / "root.tar", "-C", self.root, ".")
        command("tar", "-czf", here / "root.tar.gz", "-C", self.root, ".")
        for source in (self.layout.path, self.root, *sorted(here.iterdir())):
            with self.subTest(source.name):
                self.org = fresh("org")  # which has no layer yet
                self.__dict__.pop("client", None)
                self.must("image", "import", "same", source)
                self.assert_tree_is("same", self.root)

    @needs("xz", "bzip2", "zstd")
    def test_a_root_may_be_compressed_and_come_through_a_pipe(self):
        root = self.folder()
        (root / "greeting").write_text("hello")
        script = 'tar -c -C "$1" . | $2 | "$3" image import piped - --socket "$4" --org "$5"'
        for program in ("cat", "gzip", "zstd", "xz", "bzip2"):
            words = (root, program, machine.binary(), self.supervisor.socket, self.org)
            command("sh", "-c", script, "sh", *words)
            with self.client.open(image="piped") as box:
                self.assertEqual(box.files.read("/greeting"), b"hello")
            self.must("image", "rm", "piped")

    def test_bad_sources_are_named_and_leave_nothing(self):
        here, layout = self.folder(), self.layout
        (here / "text").write_text("\x1b[2J not a tar\n" * 100)
        (here / "empty").touch()
        command("tar", "-czf", here / "cut", "-C", self.root, ".")
        os.truncate(here / "cut", 100_000)
        layout.configure("--tag=stranger", "--config.user=stranger")
        manifest = json.loads(layout.blob(layout.descriptor()["digest"]).read_text())
        for source, cause in (
            (here / "absent", "absent: No such file"),
            (here / "text", "no tar that can be read"),
            (here / "empty", "it is empty"),
            (here / "cut", "cannot import .*cut: .*(end of file|incomplete|cut short)"),
            (layout.path, 'choose among .*"main"'),
            (f"{layout.path}:stranger", 'user "stranger" is not in its /etc/passwd'),
        ):
            self.assert_refused(cause, "image", "import", "bad", source)
        layer = layout.blob(manifest["layers"][0]["digest"])
        layer.unlink()
        layer.symlink_to(here / "text")
        self.assert_refused("no regular file within", "image", "import", "bad", layout.image)
        layer.unlink()
        command("tar", "-czf", layer, "-C", here, "text")
        self.assert_refused("the tar that was sent is", "image", "import", "bad", layout.image)
        layout.blob(manifest["config"]["digest"]).write_text("{}")
        self.assert_refused("does not have that digest", "image", "import", "bad", layout.image)
        self.assertEqual(self.names(), [])

    def test_shared_images_and_snapshots_are_listed_and_removed(self):
        name = fresh("shared")
        self.must("image", "import", name, self.layout.path, "--shared")
        self.org = fresh("org")
        self.assertRegex(self.must("image", "ls").stdout, rf"(?m)^{name} +sha256:\w+ .* 1 +yes")
        with self.client.open(image=name) as box:
            snapshot = box.snapshot()
        self.assertRegex(self.must("snapshot", "ls").stdout, rf"(?m)^{snapshot.id} +{name} +agent")
        self.assert_refused(f"cannot remove {name}", "image", "rm", name)
        self.must("image", "rm", name, "--shared")
        self.assertNotIn(name, self.must("image", "ls").stdout)
        self.assert_refused("cannot remove absent", "snapshot", "rm", "absent", snapshot.id)
        self.assertEqual(json.loads(self.must("snapshot", "ls", "--json").stdout)["snapshots"], [])

    def test_a_private_daemon_keeps_an_image_for_a_later_run(self):
        flags = ("--development", "--socket", self.folder() / "none")
        env = {"HUMANWORK_SANDBOX_ROOT": str(self.folder() / "root")}
        done = cli("image", "import", "kept", self.layout.path, *flags, env=env)
        self.assertEqual(done.returncode, 0, done.stderr)
        done = cli("run", *flags, "--image", "kept", "--", "echo", "ran", env=env)
        self.assertEqual(done.stdout, "ran\n", done.stderr)

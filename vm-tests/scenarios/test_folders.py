"""A folder goes in and comes out as it is: its times, modes, links, empty folders and names."""

from urllib.parse import quote, urlencode

from harness import (
    Scenario,
    artifact_read,
    artifact_write,
    bash,
    fresh,
    host_only,
    needs,
    run_path,
)

LATIN = "caf\U0010fee9"
NS = 1_000_000_000_123_456_789
SHOW = r"find t -printf '%p %y %m %T@ %l\n' | sort | cat -v"
TOOLS = ["cat", "chmod", "cp", "find", "git", "ln", "make", "mkdir", "rm", "sort", "touch"]


def put(api, run, path, body=b"", place="artifacts", **query):
    return api.request("PUT", f"{run_path(run)}/{place}/{quote(path)}?{urlencode(query)}", body)


def shell(script, run, **fields):
    return bash(f"set -e; {script}", allow=TOOLS, run=run, **fields)


class Trees(Scenario):
    def test_outputs_come_back_as_inputs_unchanged_and_a_copy_is_writable(self):
        run = fresh("run")
        make = r"""mkdir -p t/empty t/$'caf\xe9'; echo x >t/$'caf\xe9/two\nlines'; : >t/tool
                   chmod 755 t/tool; chmod 700 t/empty; ln -s $'caf\xe9' t/in; ln -s /no t/out
                   touch -h -d @1000000000.123456789 t/tool t/in t/empty t"""
        made = self.run_ok(shell(f"{make}; {SHOW}", run))
        self.assertIn("t/in l 777 1000000000.1234567890 cafM-i\n", made["stdout"])
        listing = self.supervisor.get(f"{run_path(run)}/artifacts").json
        self.assertEqual(
            listing, {"artifacts": made["artifacts"], "nodes": made["payload"]["nodes"]}
        )
        again = f"(cd ../input; {SHOW}); cp -a ../input/t .; {SHOW}; echo >>t/tool; rm -r t"
        self.run_ok(shell(again, run, inputs=["t"]), stdout=made["stdout"] * 2, stderr="")

    def test_uploads_keep_their_attributes_as_inputs_and_in_a_state(self):
        api, run = self.supervisor, fresh("run")
        for place, folder in (("artifacts", "input"), ("state", "state")):
            common = {"place": place, "modifiedNs": NS}
            file = put(api, run, f"t/{LATIN}", b"x", mode=0o755, **common).expect(200).json
            self.assert_result(file, executable=True, mode=0o755, modifiedNs=str(NS))
            link = put(api, run, "t/l", b"caf\xe9", kind="symlink", **common).expect(200).json
            expected = {"path": "t/l", "kind": "symlink", "target": LATIN, "modifiedNs": str(NS)}
            self.assertEqual(link, expected)
            top = put(api, run, "t", kind="folder", mode=0o750, **common).expect(200).json
            listing = api.get(f"{run_path(run)}/{place}?path=t").json
            self.assertEqual(listing, {"artifacts": [file], "nodes": [top, link]})
            time = "1000000000.1234567890"
            shown = f"t d 750 {time} \nt/cafM-i f 755 {time} \nt/l l 777 {time} cafM-i\nx"
            script = f"cd ../{folder}; {SHOW}; cat t/l"
            self.run_ok(shell(script, run, inputs=["t"], state=True), stdout=shown)
            api.request("DELETE", f"{run_path(run)}/{place}/t/l").expect(200)
            nodes = api.get(f"{run_path(run)}/{place}?path=t").json["nodes"]
            self.assertEqual([node["path"] for node in nodes], ["t"])

    @needs("/usr/bin/git")
    def test_a_repository_after_gc_is_one_as_an_input(self):
        run = fresh("run")
        commit = "git -c user.name=A -c user.email=a@example.org commit -qm first"
        self.run_ok(shell(f"git init -q r; cd r; echo >f; git add f; {commit}; git gc -q", run))
        script = "git -C ../input/r log --format=%s; cp -a ../input/r .; git -C r status --short"
        self.run_ok(shell(script, run, inputs=["r"], outputs=[]), stdout="first\n", stderr="")

    @host_only
    @needs("/usr/bin/make")
    def test_make_sees_which_target_is_stale(self):
        api, run = self.supervisor, fresh("run")
        rules = b"all: stale fresh\nstale fresh: source\n\t@touch $@\n"
        for name, age in (("source", 1), ("stale", 2), ("fresh", 0), ("Makefile", 3)):
            put(api, run, f"p/{name}", rules, modifiedNs=NS - age).expect(200)
        script = "cp -a ../input/p .; make -nsC p"
        self.run_ok(shell(script, run, inputs=["p"]), stdout="touch stale\n")


@host_only
class Rules(Scenario):
    def test_bad_uploads_are_refused_by_field(self):
        api, run = self.supervisor, fresh("run")
        for field, path, body, query in (
            ("mode", "f", b"", {"mode": 0o4755}),
            ("kind", "f", b"", {"kind": "fifo"}),
            ("modifiedNs", "f", b"", {"modifiedNs": "1.5"}),
            ("typo", "f", b"", {"typo": 1}),
            ("runExpireSeconds", "f", b"", {"runExpireSeconds": 0}),
            ("stagedFor", "f", b"", {"stagedFor": "op", "place": "state"}),
            ("body", "f", b"x", {"kind": "folder"}),
            ("body", "f", b"", {"kind": "symlink"}),
            ("body", "f", b"a\0b", {"kind": "symlink"}),
            ("path", "\U0010fec3\U0010fea9", b"", {}),
            ("path", ".partial", b"", {}),
        ):
            self.assert_refused(put(api, run, path, body, **query), 400, "invalid_request", field)
        self.assertEqual(api.get(f"{run_path(run)}/usage").json, {"bytes": 0, "files": 0})

    def test_nothing_is_read_through_a_stored_link_and_the_evidence_covers_it(self):
        api, run, canary = self.supervisor, fresh("run"), self.folder() / "canary"
        canary.write_text("secret")
        hashes = set()
        for target in (canary.parent, canary):
            put(api, run, "link", bytes(target), kind="symlink").expect(200)
            result = api.run(shell("cat ../input/link", run, inputs=["link"]))
            self.assertIn("No such file or directory", result["stderr"])
            hashes.add(result["inputsHash"])
        self.assertEqual(len(hashes), 2)
        self.assert_refused(api.artifact("GET", run, "link"), 404, "not_found")
        for request in (artifact_read("link", run=run), shell("cat", run, stdinFrom="link")):
            self.assert_result(api.run(request), reason="artifact_not_found")

    def test_a_link_to_an_input_does_not_replace_it(self):
        api, run = self.supervisor, fresh("run")
        api.upload(run, "data/a", b"kept")
        result = self.run_ok(shell("ln -s ../input/data .", run, inputs=["data"]))
        self.assert_result(result["payload"]["skipped"][0], path="data", reason="conflict")
        self.assertEqual(api.download(run, "data/a"), b"kept")

    def test_the_artifact_operations_take_escaped_names(self):
        run = fresh("run")
        self.run_ok(artifact_write(f"{LATIN}/{LATIN}", "text", run=run))
        self.assertEqual(self.supervisor.download(run, f"{LATIN}/{LATIN}"), b"text")
        read = self.run_ok(artifact_read(f"{LATIN}/{LATIN}", run=run))
        self.assert_result(read["payload"], content="text", size=4)

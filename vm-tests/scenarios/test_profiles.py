"""The shipped profiles, with an allowlist that names only what a caller would."""

import json
import re

from harness import (
    Scenario,
    bash,
    deadline,
    exec_argv,
    fresh,
    host_only,
    machine,
    needs,
    python,
    slow_in_guest,
)

STATE = "/workspace/state"
CPP = """#include <iostream>
#include <thread>
int main() { std::thread([] { std::cout << 42 << std::endl; }).join(); }
"""
EXTENSION = """#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", "42", -1};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""
SPAWNER = """public class Main {
    public static void main(String[] args) throws Exception {
        java.security.KeyStore.getInstance("JKS");
        javax.net.ssl.SSLContext.getDefault();
        new ProcessBuilder("echo", "42").inheritIO().start().waitFor();
    }
}
"""


def step(script, allow, profile, run=None, **fields):
    return bash(f"set -e; {script}", allow=allow, profile=profile, run=run, **fields)


@host_only
class Documented(Scenario):
    def test_the_sample_manifest_serves_and_gives_the_default_limits(self):
        page = (machine.REPO / "docs/profiles.md").read_text()
        sample = re.search(r"(?s)```json\n(.*?)```", page)[1]
        api = self.new_supervisor()
        api.manifest_file.write_text(sample)
        self.assert_ok(
            api.start().run(python("import os; print(os.environ['TZ'])")), stdout="UTC\n"
        )
        shipped = self.supervisor.get("/v1/sandbox/manifest").json["profiles"]["default"]
        self.assertEqual(json.loads(sample)["profiles"]["default"]["limits"], shipped["limits"])


class Helpers(Scenario):
    def test_debians_script_programs_get_their_interpreters(self):
        script = "echo a | gzip | zcat | egrep a; echo b | gzip | zgrep b; which bash; ldd /bin/sh"
        result = self.run_ok(
            step(script, ["gzip", "zcat", "egrep", "zgrep", "which", "ldd"], "default")
        )
        self.assertRegex(result["stdout"], r"(?s)^a\nb\n/usr/bin/bash\n.*libc\.so")

    @needs("/usr/bin/gcc")
    def test_a_helper_comes_only_with_its_driver(self):
        self.run_ok(step("as --version", ["gcc"], "build"))
        self.run_ok(bash("as --version; [ $? -ge 126 ]", profile="build"), stdout="")


@slow_in_guest
@deadline(900)
class Toolchains(Scenario):
    @needs("/usr/bin/g++", "/usr/bin/make")
    def test_make_builds_cpp_and_only_an_executable_root_runs_it(self):
        api, run = self.supervisor, fresh("run")
        api.upload(run, "main.cc", CPP.encode())
        script = "make -s -j2 VPATH=../input CXXFLAGS='-O2 -flto -pthread' main && ./main"
        built = step(script, ["make", "g++"], "build", run, inputs=["main.cc"])
        self.run_ok(built, stdout="42\n", stderr="")
        program = ["/workspace/input/main"]
        self.run_ok(exec_argv(program, run=run, inputs=["main"], profile="judge"), stdout="42\n")
        refused = api.run(exec_argv(program, run=run, inputs=["main"]))
        self.assert_result(refused, status="denied", reason="executable_not_allowed")

    @needs("/usr/bin/gcc")
    def test_sanitizers_and_static_linking(self):
        source = (
            "echo '#include <stdlib.h>\nint main() { return ((char *)malloc(1))[1]; }' >/tmp/a.c"
        )
        self.run_ok(step(f"{source}; cc -static /tmp/a.c; ./a.out", ["cc"], "build", outputs=[]))
        script = f"{source}; gcc -fsanitize=address /tmp/a.c; ./a.out"
        result = self.run_ok(step(script, ["gcc"], "build", outputs=[]), exitCode=1)
        self.assertIn("heap-buffer-overflow", result["stderr"])
        script = "gcc -fsanitize=address -x c -; ./a.out"
        self.run_ok(step(script, ["gcc"], "build", outputs=[], stdin="int main() {}"))

    @needs("/usr/bin/git")
    def test_git_clones_rebases_and_stashes(self):
        script = """cd /tmp; git config --global user.name A; git config --global user.email a@b.c
            git init -qb main a; git -C a commit -q --allow-empty -m 1; git clone -q a b
            git -C a commit -q --allow-empty -m 2; cd b; : >f; git add f; git stash -q
            git pull -q --rebase; git stash pop -q; git commit -qm 3; git gc -q
            git log --format=%s"""
        self.run_ok(step(script, ["git"], "build"), stdout="3\n2\n1\n", stderr="")

    @needs("/usr/bin/gcc", "/usr/bin/python3-config", "/usr/bin/pip")
    def test_python_loads_an_extension_from_its_state(self):
        run = fresh("run")
        script = "gcc -shared -fPIC $(python3-config --includes) -x c - -o native.so; pip --version"
        tools, place = ["gcc", "python3-config", "pip"], {"state": True, "cwd": STATE}
        self.run_ok(step(script, tools, "build", run, stdin=EXTENSION, **place), stderr="")
        argv = ["python3", "-c", "import native; print(native.__doc__)"]
        self.run_ok(exec_argv(argv, profile="python", run=run, **place), stdout="42\n")

    @needs("/usr/bin/npm")
    def test_npm_installs_a_package_and_runs_its_program(self):
        script = """mkdir tool app
            echo '{"name": "tool", "version": "1.0.0", "bin": "cli.js"}' >tool/package.json
            printf '#!/usr/bin/env node\nconsole.log(42)' >tool/cli.js
            cd app; echo '{"scripts": {"test": "tool"}}' >package.json
            npm install --silent --offline --no-audit ../tool; npm test --silent"""
        self.run_ok(step(script, ["mkdir", "npm"], "node", state=True, cwd=STATE), stdout="42\n")

    @needs("/usr/bin/javac")
    def test_java_compiles_finds_its_security_files_and_starts_a_child(self):
        run = fresh("run")
        self.supervisor.upload(run, "Main.java", SPAWNER.encode())
        script = (
            "cd /tmp; javac -d . /workspace/input/*; jar cfe a.jar Main *.class; java -jar a.jar"
        )
        tools = ["javac", "jar", "java", "echo"]
        self.run_ok(step(script, tools, "java", run, inputs=["Main.java"]), stdout="42\n")

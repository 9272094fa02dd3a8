"""A program's streams: what its children still write, their order, and output past the cap."""

from harness import MIB, Scenario, bash, fresh, host_only, machine, python, slow

LOGS_ITSELF = "exec > >(tee log); echo first; echo last"


class Children(Scenario):
    def logs_itself(self, runs):
        for _ in range(runs):
            result = self.run_ok(bash(LOGS_ITSELF, allow=["tee"]), stdout="first\nlast\n")
            self.assertEqual(result["artifacts"][0]["bytes"], 11)

    def test_a_script_that_logs_itself_loses_nothing(self):
        self.logs_itself(3 if machine.production() else 100)

    @slow
    def test_nor_in_a_hundred_runs(self):
        self.logs_itself(100)

    @host_only
    def test_a_filter_may_print_after_the_end(self):
        script = "exec > >(sleep .2; sort); echo b; echo a; exit 3"
        result = self.run_ok(bash(script, allow=["sleep", "sort"]), stdout="a\nb\n", exitCode=3)
        self.assertNotIn("killedProcesses", result["extensions"])

    @host_only
    def test_what_is_left_is_killed_and_counted_and_is_no_timeout(self):
        for script in ("sleep 600 & sleep 600 &", "sleep 600 &>/dev/null & sleep 600 &>log &"):
            for timeout_ms in (1000, 240_000):
                result = self.run_ok(bash(script, allow=["sleep"], timeoutMs=timeout_ms))
                self.assert_result(result["extensions"], killedProcesses=2)


class Standard(Scenario):
    def test_merged_streams_keep_their_order(self):
        script = "for i in 1 2 3; do echo o$i; echo e$i >&2; done"
        self.run_ok(bash(script, mergeStreams=True), stdout="o1\ne1\no2\ne2\no3\ne3\n", stderr="")
        answer = self.supervisor.post(bash(script, mergeStreams=True, stderrTo="log"))
        self.assert_refused(answer, 400, "invalid_request", "args.stderrTo")

    def test_stored_input_is_a_file_that_can_be_mapped_and_not_run(self):
        run = fresh("run")
        self.supervisor.upload(run, "in", b"3 4\n")
        code = (
            "import errno, mmap, os\n"
            "print(mmap.mmap(0, os.fstat(0).st_size, prot=mmap.PROT_READ)[:])\n"
            "print(os.listdir('../input'), os.readlink('/proc/self/fd/0').split('/')[1])\n"
            "try: mmap.mmap(0, 4, prot=mmap.PROT_READ | mmap.PROT_EXEC)\n"
            "except OSError as error: print(errno.errorcode[error.errno])"
        )
        expected = "b'3 4\\n'\n[] workspace\nEPERM\n"
        self.run_ok(python(code, run=run, stdinFrom="in"), stdout=expected)


class Overflow(Scenario):
    def test_the_rest_is_stored_and_the_program_finishes(self):
        run, script = fresh("run"), "seq 100000; echo the error >&2; echo x >model"
        request = bash(script, allow=["seq"], run=run, id="op", onOutputCap="store")
        result = self.run_ok(request, truncated=False, limitsHit=[])
        stored = {
            entry["path"]: self.supervisor.download(run, entry["path"]).decode()
            for entry in result["artifacts"]
        }
        whole = [
            result[name] + stored.get(f".overflow/op/{name}", "") for name in ("stdout", "stderr")
        ]
        self.assertEqual(whole, ["".join(f"{n + 1}\n" for n in range(100_000)), "the error\n"])
        self.assertEqual(stored["model"], "x\n")

    def test_the_output_quota_bounds_it_and_a_finished_file_stays(self):
        options = {"id": "op", "profile": "small", "onOutputCap": "store"}
        result = self.supervisor.run(bash("echo x >model; yes", allow=["yes"], **options))
        self.assert_result(
            result, reason="output_cap_exceeded", truncated=True, limitsHit=["stdio"]
        )
        rest, model = result["artifacts"]
        self.assertIn(rest["bytes"], range(3 * MIB, 4 * MIB + 1))
        self.assertEqual(model["path"], ".partial/op/model")

    def test_a_redirected_stream_shares_the_quota_with_the_outputs(self):
        script = "head -c 3M /dev/zero; head -c 3M /dev/zero >file; :"
        result = self.supervisor.run(bash(script, allow=["head"], profile="small", stdoutTo="out"))
        stored = sum(entry["bytes"] for entry in result["artifacts"])
        self.assertIn(stored, range(2 * MIB, 4 * MIB + 1))
        self.assertTrue("output" in result["limitsHit"] or result["payload"]["skipped"], result)

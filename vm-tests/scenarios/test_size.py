"""Programs see the operation's CPUs and memory, and not the host's."""

import os

from harness import MIB, Scenario, bash, guest_only, host_only, needs, python, slow_in_guest

CPUS = """
nproc; getconf _NPROCESSORS_ONLN; grep -c ^processor /proc/cpuinfo; grep -c '^cpu[0-9]' /proc/stat
lscpu | sed -n 's/^CPU(s): *//p'; ls -d /sys/devices/system/cpu/cpu[0-9]* | wc -l
"""
MEMORY = "free -b | awk '/^Mem/ { print $2 }'; cat /sys/fs/cgroup/memory.max"
JAVA = """echo 'class A { public static void main(String[] a) { var r = Runtime.getRuntime();
    System.out.print(r.availableProcessors() + " " + (r.maxMemory() >> 20)); } }' >/tmp/A.java
java /tmp/A.java"""
TWO = min(2, len(os.sched_getaffinity(0)))


class Size(Scenario):
    def lines(self, script, **fields):
        result = self.run_ok(bash(script, allowAll=True, **fields), stderr="")
        return [int(line) for line in result["stdout"].split()]

    def test_every_count_agrees_with_the_limits_also_after_a_narrower_operation(self):
        narrowed = {"pidsMax": 7, "memoryMaxBytes": 64 * MIB}
        for fields, cpus, memory in [
            ({}, 1, 512 * MIB),
            ({"profile": "roomy", "limits": narrowed}, 1, 64 * MIB),
            ({"profile": "roomy"}, TWO, 2048 * MIB),
        ]:
            self.assertEqual(self.lines(CPUS + MEMORY, **fields), [cpus] * 6 + [memory] * 2)

    @host_only
    def test_pythons_pool_and_the_age_of_a_process(self):
        code = "import multiprocessing as m, os; print(os.cpu_count(), m.Pool()._processes)"
        self.run_ok(python(code), stdout="1 1\n")
        script = 'echo $(( $(date +%s) - $(date +%s -d "$(ps -o lstart= $$)") < 300 ))'
        self.assertEqual(self.lines(script), [1])

    @host_only
    def test_no_sandbox_is_pinned_to_a_cpu(self):
        code = "import os; print(sorted(os.sched_getaffinity(0)))"
        self.run_ok(python(code), stdout=f"{sorted(os.sched_getaffinity(0))}\n")

    @host_only
    @needs("/usr/bin/node")
    def test_node(self):
        script = "node -p '[os.cpus().length, os.totalmem()].join(\" \")'"
        self.assertEqual(self.lines(script, profile="node"), [1, 1024 * MIB])

    @host_only
    @needs("/usr/bin/javac")
    def test_javas_heap_follows_a_narrowed_limit(self):
        fields = {"profile": "java", "limits": {"memoryMaxBytes": 512 * MIB}, "allowAll": True}
        cpus, heap = map(int, self.run_ok(bash(JAVA, **fields))["stdout"].split())
        self.assertEqual(cpus, 1)
        self.assertIn(heap, range(350, 385))

    @guest_only
    @slow_in_guest
    def test_sort_fits_its_buffer_to_the_limit(self):
        script = "seq 1000000 >/tmp/in; sort -r /tmp/in | tail -1"
        limits = {"memoryMaxBytes": 64 * MIB}
        self.assertEqual(self.lines(script, profile="judge", limits=limits), [1])

    @host_only
    def test_sorts_buffer_without_a_cgroup(self):
        code = """import resource as r, subprocess as s
s.run("seq 2000000 >/tmp/in; sort -r /tmp/in >/dev/null", shell=True, check=True)
assert r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss < 48 << 10"""
        self.run_ok(python(code, allowAll=True, limits={"memoryMaxBytes": 64 * MIB}), exitCode=0)

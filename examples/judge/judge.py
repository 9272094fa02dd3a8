"""Judges C programs on one problem: read a line of letters, and print it backwards."""

import argparse
import hashlib
import random
from dataclasses import dataclass
from pathlib import Path

from sandbox_supervisor import Client, Limits, Result

MIB = 1 << 20
LENGTHS = [2**power + 1 for power in range(19)] + [10_000_000]
VERDICTS = {
    "cpu_time_exceeded": "time limit exceeded",
    "timeout": "time limit exceeded",
    "memory_limit_exceeded": "memory limit exceeded",
    "pids_limit_exceeded": "runtime error",
    "output_cap_exceeded": "output limit exceeded",
    "workspace_quota_exceeded": "output limit exceeded",
}


@dataclass
class Problem:
    run: str  # holds the inputs, which every submission reads and none can change
    answers: dict[str, str]  # the hash of each input's answer, which no sandbox ever sees
    limits: Limits


def publish(store: Client, limits: Limits) -> Problem:
    letters, answers = bytes(ord("a") + byte % 26 for byte in range(256)), {}
    for number, length in enumerate(LENGTHS, 1):
        line = random.Random(number).randbytes(length).translate(letters)
        stored = store.files.write(f"{number:02}.in", line + b"\n")
        answers[stored.path] = "sha256:" + hashlib.sha256(line[::-1] + b"\n").hexdigest()
    return Problem(store.run_id, answers, limits)


def verdict_of(result: Result, answer: str) -> str:
    if result.status != "ok":
        if result.reason not in VERDICTS:
            raise SystemExit(f"the sandbox failed, and not the submission: {result}")
        return VERDICTS[result.reason]
    if result.exit_code != 0:
        return "runtime error"
    return "accepted" if result.raw["stdoutHash"] == answer else "wrong answer"


def judge(sandbox: Client, problem: Problem, source: Path) -> str:
    sandbox.files.upload(source, "main.c")
    compiler = ["gcc", "-O2", "-o", "main", "/workspace/input/main.c"]
    built = sandbox.run(compiler, profile="build", inputs=["main.c"], timeout=120, check=False)
    if built.exit_code != 0:
        return "compile error"

    cpu_us = memory = passed = 0
    for test, answer in problem.answers.items():
        result = sandbox.run(
            ["/workspace/input/main"],
            profile="judge",
            inputs=["main"],
            stdin_from={"path": test, "run": problem.run},
            stdout_to="answer",
            stderr_to="log",
            outputs=[],
            limits=problem.limits,
            timeout=120,
            check=False,
        )
        verdict = verdict_of(result, answer)
        cpu_us = max(cpu_us, result.usage["cpuUserUs"] + result.usage["cpuSystemUs"])
        memory = max(memory, result.usage["memoryPeakBytes"] or 0)
        if verdict != "accepted":
            break
        passed += 1
    score = f"{passed}/{len(problem.answers)}"
    return f"{verdict}, {score}, {cpu_us // 1000} ms, {memory / MIB:.1f} MiB"


def main() -> None:
    samples = sorted(Path(__file__).with_name("submissions").glob("*.c"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("submissions", nargs="*", type=Path, default=samples)
    parser.add_argument("--cpu-ms", type=int, default=1000)
    parser.add_argument("--memory-mib", type=int, default=64)
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()

    with Client(development=options.development) as store:
        limits = Limits(cpu_time_ms=options.cpu_ms, memory_max_bytes=options.memory_mib * MIB)
        problem = publish(store, limits)
        if "cgroup" in store.health()["unenforced"]:
            print("development mode: the memory limit is not enforced")
        for source in options.submissions:
            sandbox = store.for_run()
            print(f"{source.name}: {judge(sandbox, problem, source)}", flush=True)
            sandbox.delete_run()
        store.delete_run()


if __name__ == "__main__":
    main()

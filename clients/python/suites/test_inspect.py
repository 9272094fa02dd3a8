"""Inspect's own checks, unmodified, and a whole evaluation that finds the sandbox by its name."""

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import SandboxUserUnsupportedError, sandbox
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

NEED_SEPARATE_USERS = "test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"


@pytest.fixture(autouse=True)
def development(monkeypatch):
    monkeypatch.setenv("SANDBOX_SUPERVISOR_DEVELOPMENT", "1")


@pytest.fixture
async def sandbox_env(request):
    if request.node.originalname in NEED_SEPARATE_USERS:
        request.applymarker(pytest.mark.xfail(raises=SandboxUserUnsupportedError, strict=True))
    provider = registry_find_sandboxenv("supervisor")
    environments = await provider.sample_init("check", None, {})
    yield environments["default"]
    await provider.sample_cleanup("check", None, environments, False)


@solver
def shout():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["cat", "loud"])).stdout
        return state

    return solve


@pytest.mark.parametrize("configured", ["supervisor", ("supervisor", "agent")])
def test_an_evaluation(configured, tmp_path):
    setup = "tr a-z A-Z <quiet >loud"
    samples = [Sample("?", target=f"N{n}", files={"quiet": f"n{n}"}, setup=setup) for n in range(4)]
    task = Task(samples, solver=shout(), scorer=includes(ignore_case=False), sandbox=configured)
    (log,) = eval(task, model="mockllm/model", log_dir=str(tmp_path), display="none")
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1

"""LangChain's own suite, unmodified."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests
from sandbox_supervisor import Client
from sandbox_supervisor.deepagents import SupervisorSandbox


class TestSupervisorSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Client(development=True) as client, client.open() as box:
            yield SupervisorSandbox(box)

"""One run of one service: what the sync and the async client both do."""

from collections.abc import Mapping, Sequence
from typing import Any

from ._files import Store
from ._hints import explain
from ._operation import Running, cancel, checked_id
from ._programs import exec_dispatch, fresh_name, new_dispatch
from ._service import Service
from ._wire import Json
from .errors import ProtocolError
from .options import Argv, ExecOptions
from .result import CancelState, Progress, Result


class Run:
    def __init__(self, service: Service, org: str | None, name: str | None) -> None:
        self.service = service
        self.org = checked_id("org", "local" if org is None else org)
        self.name = checked_id("run", fresh_name("run") if name is None else name)
        self.route = f"runs/{self.org}/{self.name}"
        self.artifacts = Store(service, f"{self.route}/artifacts")
        self.state = Store(service, f"{self.route}/state")

    async def prepare(self, argv: Argv, options: ExecOptions) -> Json:
        return exec_dispatch(self.org, self.name, argv, options, await self.service.profiles())

    async def prepare_browser(
        self, steps: Sequence[Mapping[str, Any]], profile: str, timeout: float | None
    ) -> Json:
        args = {"steps": [dict(step) for step in steps], "profile": profile}
        options = {"network": "proxy-only", "timeout": timeout}
        browser = (await self.service.profiles()).get(profile, {}).get("browser")
        dispatch = new_dispatch(self.org, self.name, "browser_action", args, options)
        return dispatch | {"allowedExecutables": [browser] if browser else []}

    async def start(self, job: Argv | Json, options: ExecOptions, check: bool) -> Running:
        if isinstance(job, dict) and options:
            raise TypeError("a prepared dispatch takes no options")
        dispatch = job if isinstance(job, dict) else await self.prepare(job, options)
        return await Running.start(self.service, dispatch, True, check)

    async def dispatch(self, dispatch: Json, check: bool) -> Result:
        running = await Running.start(self.service, dispatch, False, check)
        try:
            return await running.result()
        except BaseException as error:
            await running.close(error)
            raise

    async def cancel(self, id: str) -> CancelState:
        return await cancel(self.service, self.org, self.name, id)

    async def progress(self, id: str) -> Progress:
        answer = await self.service.call("GET", f"{self.route}/ops/{checked_id('id', id)}")
        if (raw := answer["result"]) is None:
            return Progress(answer["state"], None)
        await self.service.verify(raw, None, None)
        if (raw["orgId"], raw["runId"], raw["id"]) != (self.org, self.name, id):
            raise ProtocolError("the result is another operation's")
        return Progress(answer["state"], Result.from_json(raw, explain(raw, None, None, "")))

"""One live sandbox: what the sync and the async client both do with it."""

import json
import os
import posixpath
import shlex
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, cast

from ._box_files import BoxFiles
from ._cells import python_result
from ._command import Command, checked
from ._operation import Turn, cancel, checked_id, whole_result
from ._place import Place, Retries
from ._programs import assignments, milliseconds, program_words, refuse_unknown
from ._run import Run
from ._script import pieces
from ._service import read_object, refusal
from ._wire import INLINE_MAX_BYTES, JSON_BODY, TOOL, Json, as_bytes, fresh_name, inline_stdin
from .chain import Chain
from .errors import OperationFailed, ProtocolError, RequestRefused, SandboxError
from .live import PythonResult, Snapshot
from .options import Argv, CommandOptions, LocalPath, OpenOptions
from .result import Result
from .verify import Verifier

_TIMEOUT_S = 600
_ENVIRONMENT = "/dev/shm/.environment"
_LIMITS = "memoryMaxBytes", "pidsMax", "cpuTimeMs", "stackBytes"


async def open_box(run: Run, options: OpenOptions) -> "Box":
    """A snapshot may lie on another host than the client's run, so it gets a new one if it can."""
    needs_run = run.is_named or any(map(options.get, ("state", "inputs", "outputs", "id")))
    return await _open(
        run if needs_run or not options.get("snapshot") else run.sibling(None), options
    )


async def _open(run: Run, options: OpenOptions) -> "Box":
    assignments(env := dict(options.get("env") or {}))
    sent = json.loads(json.dumps(await run.prepare_open(options), allow_nan=False))
    await run.service.verifier()
    try:
        box = await _from_status(run, await _dispatch(run, sent), sent["id"], sent)
        box.options, box.env = options, env
        if env:
            await box.files.write(_ENVIRONMENT, json.dumps(env), 0o600)
    except BaseException as error:
        if not isinstance(error, RequestRefused):  # then the id may be another sandbox's
            with suppress(SandboxError):
                await cancel(run.service, run.org, run.name, sent["id"])
        raise
    return box


async def _dispatch(run: Run, sent: Json) -> Json:
    service, body = run.service, json.dumps(sent).encode()
    turn, retries = Turn(service, sent), Retries(service)
    while True:
        try:
            with closing(await service.send("POST", "sandboxes", JSON_BODY, body)) as exchange:
                answer = await read_object(exchange)
        except SandboxError as error:
            if getattr(error, "may_have_been_sent", True) and await retries.pause_after(error):
                continue
            raise
        if exchange.status == 200 or answer.get("result"):
            return answer
        if not turn.is_put_off(exchange, answer):
            raise refusal(answer, exchange.status)
        await turn.pause()


async def attach_box(client: Run, id: str) -> "Box":
    run_name, slash, name = id.partition("/")
    if not slash:
        raise RequestRefused("invalid_request", "id: must be a sandbox's `id`, RUN/ID", "id")
    run = client.sibling(run_name)
    status = await run.service.call("GET", f"{run.route}/sandboxes/{checked_id('id', name)}")
    return await _from_status(run, status, name, None)


async def _from_status(run: Run, status: Json, id: str, sent: Json | None) -> "Box":
    if (opening := status.get("opening")) is None:
        await run.service.verify(raw := status.get("result"), sent, None)
        checked(await whole_result(run.service, cast(Json, raw)), True)
        raise ProtocolError("the sandbox has a result, but no opening")
    chain = await _begin_chain(run, opening, sent)
    if (opening["orgId"], opening["runId"], opening["id"]) != (run.org, run.name, id):
        raise ProtocolError("the opening is another sandbox's")
    return Box(run, Place(run.service, opening, chain), sent)


async def _begin_chain(run: Run, opening: Json, sent: Json | None) -> Chain | None:
    chains: list[Chain] = []

    def begin(verifier: Verifier) -> None:
        chains.append(verifier.verify_opening(opening, sent))

    await run.service.check(begin)
    return chains[0] if chains else None


class Box:
    def __init__(self, run: Run, place: Place, sent: Json | None) -> None:
        self.run, self.place, self._sent = run, place, sent
        self.id = f"{run.name}/{place.opening['id']}"
        self.files = BoxFiles(place)
        # An attached sandbox's are found out when they are needed.
        self.options: OpenOptions | None = None
        self.env: dict[str, str] | None = None
        self._sessions: set[tuple[str, ...]] = set()
        self._cells: dict[Command, str] = {}
        self._start_folder = ""
        self._result: Result | None = None

    async def _environment(self) -> dict[str, str]:
        if self.env is None:
            try:
                stored = json.loads(await self.files.read(_ENVIRONMENT))
                assignments(stored)
            except FileNotFoundError:
                stored = {}
            except (ValueError, TypeError, AttributeError):
                raise ProtocolError(f"the sandbox's code has damaged {_ENVIRONMENT}") from None
            self.env = stored
        return self.env

    async def _with_env(self, words: list[str], env: Mapping[str, str] | None) -> list[str]:
        variables = assignments({**await self._environment(), **(env or {})})
        return [TOOL, "env", *variables, "--", *words] if variables else words

    async def _command(self, words: list[str], options: CommandOptions, **more: object) -> Command:
        refuse_unknown(options, CommandOptions.__optional_keys__)
        request: Json = {"id": options.get("id") or fresh_name("cmd"), "argv": words, **more}
        if (timeout := options.get("timeout")) is not None:
            request["timeoutMs"] = milliseconds(timeout, "timeout", "timeoutMs")
        if (cwd := options.get("cwd")) is not None:
            request["cwd"] = await self._absolute(os.fspath(cwd))
        if (most := options.get("output_max_bytes")) is not None:
            request["outputMaxBytes"] = most
        if options.get("merge_streams"):
            request["mergeStreams"] = True
        if len(stdin := options.get("stdin") or "") <= INLINE_MAX_BYTES:
            request |= inline_stdin(stdin or None)
        else:
            request["openStdin"] = True
        return Command(self.place, request["id"], request)

    async def _absolute(self, path: str) -> str:
        if not path.startswith("/"):
            self._start_folder = self._start_folder or (await self.files.stat(".")).path
        return posixpath.join(self._start_folder, path)

    async def _finish(self, command: Command, options: CommandOptions, check: bool) -> Result:
        try:
            await command.start()
            if len(stdin := options.get("stdin") or "") > INLINE_MAX_BYTES:
                await command.feed(as_bytes(stdin), 0)
            result = await command.result(False)
        except BaseException:
            await command.abandon()
            raise
        return checked(result, check)

    async def execute(self, argv: Argv, options: CommandOptions, check: bool) -> Result:
        words = await self._with_env(program_words(argv), options.get("env"))
        options = CommandOptions(timeout=_TIMEOUT_S) | options
        return await self._finish(await self._command(words, options), options, check)

    async def start(
        self, argv: Argv, terminal: bool | tuple[int, int] | None, options: CommandOptions
    ) -> Command:
        """Its input stays open, unless `stdin` is all of it."""
        words = await self._with_env(program_words(argv), options.get("env"))
        more: Json = {"openStdin": True} if options.get("stdin") is None else {}
        if terminal:
            rows, columns = (24, 80) if terminal is True else terminal
            more = {"terminal": {"rows": rows, "columns": columns}}
        command = await self._command(words, options, **more)
        try:
            await command.start()
            if len(stdin := options.get("stdin") or "") > INLINE_MAX_BYTES:
                await command.feed(as_bytes(stdin), 0)
            if command.receipt and command.pid is None:
                await command.result(True)
        except BaseException:
            await command.abandon()
            raise
        return command

    async def job(self, id: str) -> Command:
        await (command := Command(self.place, id, None)).start()
        return command

    async def jobs(self) -> list[str]:
        return list((await self.place.repeat("GET", self.place.route))["commands"])

    async def _call(self, session: list[str], code: str, options: CommandOptions) -> Command:
        if (words := (f"{session[0]}-start", *session[1:])) not in self._sessions:
            result = await self.execute([TOOL, *words], {}, True)
            if result.exit_code != 0:
                raise OperationFailed(f"the session did not start: {result}", result)
            self._sessions.add(words)
        # A call that finds its session killed starts it again, and so needs the variables too.
        argv = await self._with_env([TOOL, *session, *pieces(code)], None)
        return await self._command(argv, options)

    async def shell(self, script: str, session: str, given: CommandOptions, check: bool) -> Result:
        options = CommandOptions(timeout=_TIMEOUT_S) | given
        cwd, env = options.pop("cwd", None), options.pop("env", None)
        steps = [] if cwd is None else [f"cd -- {shlex.quote(os.fspath(cwd))}"]
        steps += [f"export {shlex.quote(variable)}" for variable in assignments(env or {})]
        if steps:
            script = f"({' && '.join(steps)} && eval {shlex.quote(script)})"
        if len(script.encode()) > INLINE_MAX_BYTES:  # too long for argv
            path = f"/tmp/.{fresh_name('script')}"
            await self.files.write(path, f"{TOOL} remove {path}; {script}", 0o600)
            script = f". {path}"
        command = await self._call(["shell", session], script, options)
        return await self._finish(command, options, check)

    async def python(
        self,
        code: str,
        context: str,
        interpreter: LocalPath | None,
        venv: LocalPath | None,
        options: CommandOptions,
        check: bool,
    ) -> PythonResult:
        if venv is not None and interpreter is not None:
            raise TypeError("give `interpreter` or `venv`, not both")
        program = os.fspath(interpreter or "python3")
        program = program if venv is None else posixpath.join(venv, "bin/python")
        command = await self._call(["python", context, program], code, options)
        self._cells[command] = context
        try:
            result = python_result(await self._finish(command, options, False))
        finally:
            del self._cells[command]
        checked(result, check)
        return result

    async def interrupt(self, context: str) -> None:
        for command, its_context in self._cells.copy().items():
            if its_context == context:
                await command.start()
                return await command.control(signal=2)

    async def snapshot(self) -> Snapshot:
        return Snapshot.from_json(
            await self.run.service.call("POST", f"{self.place.route}/snapshots")
        )

    async def _options_in_evidence(self) -> OpenOptions:
        """The evidence does not hold an `egress` list, so such a fork has no network by default."""
        opening, limits = self.place.opening, self.place.opening["limits"]
        # Without quotas, as in development mode, no limit shows that it has a state.
        given = (await self.files.read("/proc/self/environ")).split(b"\0")
        return OpenOptions(
            profile=opening["profile"],
            limits=cast(Any, {key: limits[key] for key in _LIMITS if limits[key] is not None}),
            state=b"HOME=/workspace/state/.home" in given,
            lifetime=limits["timeoutMs"] / 1000,
            idle=opening["extensions"]["live"]["idleMs"] / 1000,
        )

    async def fork(self, count: int, changes: OpenOptions) -> list["Box"]:
        if count < 0:
            raise ValueError("the number of forks must not be negative")
        known = await self._options_in_evidence() if self.options is None else self.options
        own = "id", "correlation_id", "image"
        options = cast(OpenOptions, {key: known.get(key) for key in known if key not in own})
        options = options | OpenOptions(env=await self._environment()) | changes
        options["inputs"] = [
            {"run": self.run.name, **({"path": one} if isinstance(one, str) else one)}
            for one in options.get("inputs") or ()
        ]
        options["snapshot"] = snapshot = await self.snapshot()
        forks: list[Box] = []

        async def open_one(_: int) -> None:
            run = self.run.sibling(None)
            if options.get("state") and known.get("state"):
                await run.copy_state(self.run.name)
            forks.append(await _open(run, options))

        try:
            await self.run.service.waiter.each(open_one, range(count))
        except BaseException:
            for fork in forks:
                with suppress(SandboxError):
                    await fork.close(False)
            raise
        finally:
            with suppress(SandboxError):  # the forks matter more than the room
                await self.run.remove_snapshot(snapshot)
        return forks

    async def receipts(self) -> list[Json]:
        return await self.place.receipts(await _begin_chain(self.run, self.place.opening, None))

    async def close(self, check: bool) -> Result:
        if self._result is None:
            raw = await self.place.repeat("POST", f"{self.place.route}/close")
            await self.run.service.verify(raw, self._sent, None)
            await self.place.end(raw)
            self._result = await whole_result(self.run.service, raw)
        return checked(self._result, check)

    async def leave(self, cause: BaseException | None) -> None:
        """The end of a `with` block. It never hides the block's own exception."""
        if self._result is None:
            with suppress(*[SandboxError] * (cause is not None)):
                await self.close(True)

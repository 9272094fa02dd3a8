"""A live sandbox that a signing worker makes up, so that a scenario can change what it says."""

from collections.abc import Callable
from urllib.parse import parse_qs, urlsplit

from .dispatch import Json
from .signing_worker import UNSIGNED, Answer, SigningWorker, canonical, digest


def link(record: Json) -> str:
    return digest(canonical({key: record[key] for key in record.keys() - set(UNSIGNED)}))


class SignedSandbox:
    """It takes over the worker's live routes. Every command prints `42`.

    Set `lines` to change a command's answer, `listed` the list of receipts, and `bound` what the
    final result says of them.
    """

    def __init__(self, worker: SigningWorker, sent: Json) -> None:
        self.worker, self.sent = worker, sent
        opening = worker.unsigned(sent)
        opening["cleanup"] = dict.fromkeys(opening["cleanup"], False)
        opening["extensions"] = {"live": {"state": "open", "idleMs": sent["args"]["idleMs"]}}
        self.opening = worker.key.sign(opening)
        self.result: Json | None = None
        self.receipts: list[Json] = []
        self.is_cancelled = False
        self.lines: Callable[[list[Json]], list[Json]] = lambda lines: lines
        self.listed: Callable[[list[Json]], list[Json]] = lambda receipts: receipts
        self.bound: Json = {}
        worker.routes[sent["id"]] = self.answer

    def head(self) -> str:
        return link([self.opening, *self.receipts][-1])

    def run(self, request: Json) -> Json:
        """Adds a receipt that nobody has read."""
        details = {"message": None, "payload": {"argv": request["argv"], "cwd": "/"}}
        usage = ["queuedMs", "cpuUserUs", "cpuSystemUs", "memoryPeakBytes", "maxRssBytes"]
        usage += ["pidsPeak", "ioReadBytes", "ioWriteBytes", "workspaceBytes"]
        receipt = {
            **{"schemaVersion": 1, "kind": "command", "sandboxId": self.sent["id"]},
            **{key: self.sent[key] for key in ("orgId", "runId")},
            **{"id": request["id"], "requestHash": digest(canonical(request))},
            **{"seq": len(self.receipts) + 1, "previous": self.head()},
            **{"openingLink": link(self.opening), "status": "ok", "reason": None},
            **{"exitCode": 0, "signal": None, "startedAt": "2026-01-01T00:00:00.000Z"},
            **{"durationMs": 1, "usage": dict.fromkeys(usage, 1), "limitsHit": []},
            **{"truncated": False, "extensions": {}},
            **{"stdinBytes": 0, "stdinHash": digest(b"")},
            **{"stdoutBytes": 3, "stdoutHash": digest(b"42\n")},
            **{"stderrBytes": 0, "stderrHash": digest(b"")},
            **{"detailsHash": digest(canonical(details)), **details},
        }
        self.receipts.append(self.worker.key.sign(receipt))
        return self.receipts[-1]

    def end(self, ended_by: str = "close") -> Json:
        if not self.result:
            live: Json = {"state": "closed", "endedBy": ended_by, "openingLink": link(self.opening)}
            live |= {"receipts": len(self.receipts), "head": self.head(), **self.bound}
            unsigned = self.worker.unsigned(self.sent) | {"extensions": {"live": live}}
            self.result = self.worker.key.sign(unsigned)
        return self.result

    def answer(self, path: str, body: Json) -> Answer:
        url = urlsplit(path)
        match url.path.split("/")[-2:]:
            case [_, "commands"]:
                chunk = {"stream": "stdout", "data": "42\n", "encoding": "utf8"}
                lines: list[Json] = [{"started": {"pid": 2}}, chunk, {"receipt": self.run(body)}]
                return 200, self.lines(lines)
            case [_, "receipts"]:
                return 200, self.listed(self.receipts[int(parse_qs(url.query)["after"][0]) :])
            case [_, "close"]:
                return 200, self.end()
            case [_, "cancel"]:
                self.is_cancelled = True
                return 200, {"id": self.sent["id"], "state": "cancelled"}
            case ["ops", _]:
                state = "finished" if self.result else "running"
                return 200, {"id": self.sent["id"], "state": state, "result": self.result}
            case _:
                return 200, {"opening": self.opening, "result": self.result, "commands": []}

"""A sandbox's receipts follow one another without a gap, from its opening to its result."""

from collections.abc import Mapping
from threading import Lock
from typing import Any

from ._keys import Keys
from ._record import check_reason, check_signature, link_of, require
from ._shape import check_type
from ._wire import STREAMS, Json, json_digest
from .errors import EvidenceError

_FOREIGN = "is not this sandbox's"


class Chain:
    """The receipts of one live sandbox, from `Verifier.verify_opening`. Threads may share it.

    It keeps the end of the unbroken part, and the links of those that came out of order.
    """

    def __init__(self, key: Keys, opening: Json) -> None:
        self._key, self._opening, self._lock = key, opening, Lock()
        self._opening_link = self._head = link_of(opening)
        self._ahead: dict[int, tuple[str, str]] = {}
        self.length = 0

    @property
    def waiting(self) -> int:
        """How many receipts lie beyond a gap."""
        return len(self._ahead)

    def add(
        self, receipt: Any, request: Json | None = None, received: Mapping[str, str] | None = None
    ) -> None:
        """Checks a receipt, also against its request and the hashes of the output that came."""
        check_type(receipt, "Receipt")
        require(receipt["kind"] == "command", "shape", "kind", "must be command")
        for field in filter(receipt.__contains__, (*STREAMS, "artifacts", "egress")):
            raise EvidenceError("shape", field, "is not a field of a receipt")
        link = check_signature(receipt, self._key)
        check_reason(receipt)
        self._check_belonging(receipt, {"sandboxId": "id", "orgId": "orgId", "runId": "runId"})
        same = receipt["openingLink"] == self._opening_link
        require(same, "live", "openingLink", _FOREIGN)
        require(receipt["seq"] > 0, "chain", "seq", "must be at least 1")
        if request is not None:
            for field, value in (("id", request["id"]), ("requestHash", json_digest(request))):
                require(receipt[field] == value, "dispatch", field, "is not this command's")
        details = json_digest({field: receipt.get(field) for field in ("message", "payload")})
        detail = "is not the hash of message, payload"
        require(details == receipt["detailsHash"], "content", "detailsHash", detail)
        for stream in STREAMS:
            same = received is None or received[stream] == receipt[f"{stream}Hash"]
            require(same, "content", stream, "what was streamed does not match its signed hash")
        with self._lock:
            known = self._head if receipt["seq"] == self.length else link
            if receipt["seq"] > self.length:
                known = self._ahead.setdefault(receipt["seq"], (receipt["previous"], link))[1]
            require(known == link, "chain", "seq", f"two receipts are number {receipt['seq']}")
            while following := self._ahead.get(self.length + 1):
                detail = f"receipt {self.length + 1} does not follow the record before it"
                require(following[0] == self._head, "chain", "previous", detail)
                self._head, self.length = following[1], self.length + 1
                del self._ahead[self.length]

    def end(self, result: Json) -> None:
        """Checks that a verified final result binds exactly the receipts that were added."""
        same = ("id", "orgId", "runId", "dispatchHash")
        self._check_belonging(result, {field: field for field in same})
        if (live := result["extensions"].get("live")) is None:
            return  # the daemon crashed, and the status says so
        require(result["signature"]["keyId"] in self._key, "live", "signature.keyId", _FOREIGN)
        same = live.get("openingLink") == self._opening_link
        require(same, "live", "extensions.live.openingLink", _FOREIGN)
        with self._lock:
            whole = live.get("receipts") == self.length and not self._ahead
            detail = f"is {live.get('receipts')}, and the receipts are unbroken up to {self.length}"
            require(whole, "chain", "extensions.live.receipts", detail)
            detail = "is not the last record's link"
            require(live.get("head") == self._head, "chain", "extensions.live.head", detail)

    def _check_belonging(self, record: Json, fields: Mapping[str, str]) -> None:
        for field, there in fields.items():
            require(record[field] == self._opening[there], "live", field, _FOREIGN)

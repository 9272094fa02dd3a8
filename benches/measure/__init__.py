"""The sections of benches/compare."""

from collections.abc import Callable

from . import latency, memory, scale, throughput
from .common import Options

SECTIONS: dict[str, Callable[[Options], None]] = {
    "start": latency.start,
    "programs": latency.programs,
    "throughput": throughput.measure,
    "memory": memory.measure,
    "scale": scale.measure,
}

__all__ = ["SECTIONS", "Options"]

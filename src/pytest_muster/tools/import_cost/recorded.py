"""Import costs as metrics, and today's cost against those of another commit."""

from __future__ import annotations

import hashlib
import socket
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_muster.history.location import without_passwords
from pytest_muster.history.origin import has_uncommitted_changes
from pytest_muster.history.records import Metric
from pytest_muster.metrics.figures import LONGEST_TEXT, make_metric
from pytest_muster.tools.import_cost.cost import ImportCost
from pytest_muster.util.sizes import format_size

_SECONDS, _MEMORY = "import_seconds", "import_peak_memory"
# A rise counts as noise up to this share of the earlier figure plus this amount.
_TIME_NOISE = (0.10, 0.010)
_MEMORY_NOISE = (0.05, 2**20)


class Earlier(NamedTuple):
    seconds: float
    peak_memory_bytes: int
    same_host: bool


def as_metrics(cost: ImportCost, root: Path) -> list[Metric]:
    # The label keeps uncommitted work from becoming the figure that it is compared with.
    labels = _labels(cost.statement) | (
        {"tree": "modified"} if has_uncommitted_changes(root) else {}
    )
    return [
        make_metric(_SECONDS, cost.seconds, "s", labels),
        make_metric(_MEMORY, cost.peak_memory_bytes, "bytes", labels),
    ]


def _labels(statement: str) -> dict[str, str]:
    statement = without_passwords(statement)
    if len(statement) > LONGEST_TEXT:
        digest = hashlib.sha256(statement.encode()).hexdigest()
        statement = f"{statement[:200]}... {digest[:16]}"
    return {"python": "{}.{}".format(*sys.version_info), "statement": statement}


def earlier_cost(statement: str, figures: Sequence[Metric]) -> Earlier | None:
    """The medians of the matching `figures`: those of this host, if there are any."""
    labels, host = _labels(statement), socket.gethostname()
    matching = [m for m in figures if m.name in (_SECONDS, _MEMORY) and m.labels == labels]
    local = [m for m in matching if m.host == host]
    seconds, memory = (
        [m.value for m in local or matching if m.name == n] for n in (_SECONDS, _MEMORY)
    )
    if not (seconds and memory):
        return None
    return Earlier(statistics.median(seconds), round(statistics.median(memory)), bool(local))


def regressions(cost: ImportCost, earlier: Earlier, ref: str) -> list[str]:
    found = []
    # Noise only ever adds time, so even the quickest run has to be too slow.
    if _exceeds(min(cost.samples), earlier.seconds, *_TIME_NOISE):
        found.append(f"takes {cost.seconds:.3f} s, up from {earlier.seconds:.3f} s at {ref}")
    if _exceeds(cost.peak_memory_bytes, earlier.peak_memory_bytes, *_MEMORY_NOISE):
        now, then = format_size(cost.peak_memory_bytes), format_size(earlier.peak_memory_bytes)
        found.append(f"needs {now}, up from {then} at {ref}")
    return found


def _exceeds(now: float, then: float, share: float, amount: float) -> bool:
    return now > then * (1 + share) + amount

"""What a launch returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pytest_muster.tools.launch.logs import Log


@dataclass
class RankResult:
    rank: int
    _log: Log = field(repr=False)
    exit_code: int | None = None  # negative for a signal; None if another launcher hid it
    gpu: int | None = None  # the physical index, if a file placed the rank
    peak_memory_bytes: int | None = None  # with its descendants; None is unknown, as below
    peak_gpu_memory_bytes: int | None = None

    @property
    def log(self) -> Path:
        return self._log.path

    @property
    def output(self) -> str:
        """stdout and stderr together, of the last attempt."""
        return self._log.text()


@dataclass
class LaunchResult:
    log_dir: Path
    ranks: list[RankResult] = field(default_factory=list)  # those of this machine
    failure: str | None = None  # a headline, and then the evidence
    failed_rank: int | None = None
    timed_out: bool = False
    restarts: int = 0
    seconds: float = 0.0
    mapping: Path | None = None  # the file that automatic mapping wrote

    @property
    def ok(self) -> bool:
        return self.failure is None

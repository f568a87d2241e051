"""What a launch returns: the result of each rank, and its log."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pytest_muster.processes.output import read_range, size_of
from pytest_muster.tools.launch.request import LaunchError

_TAIL_BYTES = 16 * 1024
_TAIL_LINES = 60


@dataclass
class RankResult:
    rank: int
    _log: AttemptLog = field(repr=False)
    exit_code: int | None = None  # negative for a signal; None if another launcher hid it
    gpu: int | None = None  # the physical index, if a file placed the rank
    peak_memory_bytes: int | None = None  # with its descendants; None if unknown
    peak_gpu_memory_bytes: int | None = None

    @property
    def log(self) -> Path:
        return self._log.path

    @property
    def output(self) -> str:
        """The last attempt's stdout and stderr together."""
        return self._log.text()


@dataclass
class LaunchResult:
    log_dir: Path
    ranks: list[RankResult] = field(default_factory=list)  # only this machine's ranks
    failure: str | None = None  # a headline, and then the evidence
    failed_rank: int | None = None
    timed_out: bool = False
    restarts: int = 0
    seconds: float = 0.0
    mapping: Path | None = None  # the file that automatic mapping wrote

    @property
    def ok(self) -> bool:
        return self.failure is None


class AttemptLog:
    """One attempt's part of a log file. Files are appended to, so no launch erases another's."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
        except OSError as error:
            raise LaunchError(f"cannot write {path}: {error.strerror}") from None
        self._end: int | None = None
        self._start = self._followed = self.size()

    def size(self) -> int:
        return size_of(self.path) if self._end is None else self._end

    def close(self) -> None:
        self._end = self.size()

    def read_new(self) -> bytes:
        """Return what was added since the last call, up to 4 MiB at a time."""
        data = read_range(self.path, self._followed, min(self.size(), self._followed + 2**22))
        self._followed += len(data)
        return data

    def text(self) -> str:
        return read_range(self.path, self._start, self.size()).decode(errors="replace")

    def since(self, size: int) -> str:
        """Return the end of what was added after the file had that size."""
        end = self.size()
        return read_range(self.path, max(size, end - _TAIL_BYTES), end).decode(errors="replace")

    def last_lines(self, count: int = _TAIL_LINES) -> str:
        lines = self.since(self._start).splitlines()
        if len(lines) > count or self.size() - self._start > _TAIL_BYTES:
            lines = ["[...]", *lines[-count:]]
        return "\n".join(lines)

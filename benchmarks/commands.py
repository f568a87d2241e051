"""Runs one command under the same conditions as all others, and sees that nothing outlives it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness import CaseFailed

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_EXIT = 2
_NOT_INHERITED = re.compile(r"(PYTEST|G?OMP|KMP|MKL)_.*|.*_THREADS|PYTHONDONTWRITEBYTECODE")

Watcher = Callable[["subprocess.Popen[bytes]"], None]


@dataclass(frozen=True)
class Finished:
    seconds: float
    exit_code: int
    output: str

    def failure(self, problem: str) -> CaseFailed:
        last_lines = self.output.splitlines()[-20:]
        return CaseFailed("\n    ".join([problem, *last_lines]))


def adopt_orphans() -> None:
    """Keep every descendant below this process, so that those left behind can be found."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def with_loopback_only(command: Sequence[str]) -> list[str]:
    flags = "-n" if os.geteuid() == 0 else "-rn"
    script = 'ip link set lo up && GLOO_SOCKET_IFNAME=lo exec "$@"'
    return ["unshare", flags, "sh", "-c", script, "sh", *command]


def run(
    command: Sequence[str],
    folder: Path,
    variables: Mapping[str, str] | None = None,
    *,
    limit: float = 900,
    watch: Watcher | None = None,
    may_leave_a_server: bool = False,
) -> Finished:
    inherited = {key: text for key, text in os.environ.items() if not _NOT_INHERITED.fullmatch(key)}
    bystanders = _descendants()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        started = time.perf_counter()
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**inherited, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise CaseFailed(f"cannot start {command[0]}: {error}") from None
        # A timer, since `wait(timeout)` polls and would add up to 50 ms to the figure.
        deadline = threading.Timer(limit, process.kill)
        deadline.start()
        try:
            if watch:
                watch(process)
            process.wait()
            seconds = time.perf_counter() - started
        finally:
            deadline.cancel()
            process.kill()
            process.wait()
            left_behind = 0 if may_leave_a_server else _kill_lingering(_descendants() - bystanders)
        output.seek(0)
        finished = Finished(seconds, process.returncode, output.read())
    if seconds >= limit:
        raise finished.failure(f"still running after {limit:g} s")
    if left_behind:
        raise finished.failure(f"processes left behind: {left_behind}")
    return finished


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _kill_lingering(processes: set[psutil.Process]) -> int:
    _, alive = psutil.wait_procs(processes, _SECONDS_TO_EXIT)
    for process in alive:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(alive, _SECONDS_TO_EXIT)
    return len(alive)

"""Finding, adopting and ending the descendants of a process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_muster.processes import mpi_segments
from pytest_muster.util.clock import monotonic

PROC = "/proc"
TEMPLATE_NAME = "muster-template"  # of the idle processes from which tests' children are forked
_SECONDS_TO_DIE = 10.0
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME, _PR_GET_NAME = 15, 16
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_LIBC = ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Make descendants that detach themselves our children, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    _LIBC.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before := ctypes.c_int()), 0, 0, 0)
    adopt_orphans()
    try:
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, before.value)


def rename(name: str) -> str:
    """Set the name that `ps` shows for this process. Returns the one that it had."""
    _LIBC.prctl(_PR_GET_NAME, before := ctypes.create_string_buffer(16), 0, 0, 0)
    _LIBC.prctl(_PR_SET_NAME, os.fsencode(name), 0, 0, 0)
    return os.fsdecode(before.value)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def fork_quietly() -> int:
    """Fork without Python's warning about threads. The caller has checked for those."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def fork(main: Callable[[], int | None]) -> int:
    """Run `main` in a child that never returns to the caller, and return the child's pid."""
    if pid := fork_quietly():
        return pid
    code = 1
    try:
        code = main() or 0
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(code)


def children(pid: int) -> list[int]:
    if not _KERNEL_LISTS_CHILDREN:
        import psutil  # It scans every process, so it is far slower.

        with contextlib.suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children()]
        return []
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"{PROC}/{pid}/task"):
            with contextlib.suppress(OSError):
                found += map(int, Path(f"{PROC}/{pid}/task/{thread}/children").read_bytes().split())
    # gVisor lists the threads of each child beside it.
    return found if len(found) < 2 else [each for each in found if not _is_thread(each)]


def _is_thread(task: int) -> bool:
    with contextlib.suppress(OSError):
        group = re.search(
            rb"^Tgid:\s*(\d+)", Path(f"{PROC}/{task}/status").read_bytes(), re.MULTILINE
        )
        return group is not None and int(group[1]) != task
    return False


def threads() -> list[tuple[str, str]]:
    """Returns the name and the state of each thread of this process."""
    found = map(_name_and_state, Path(PROC).glob("self/task/*/stat"))
    return list(filter(None, found))


def is_alive(pid: int) -> bool:
    """A process that has ended is not alive, even if nobody has waited for it yet."""
    if sys.platform == "linux":
        found = _name_and_state(Path(f"{PROC}/{pid}/stat"))
        return found is not None and found[1] != "Z"
    import psutil  # Workers on Linux are spared this import.

    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _name_and_state(file: Path) -> tuple[str, str] | None:
    with contextlib.suppress(OSError):
        name, _, rest = os.fsdecode(file.read_bytes()).partition("(")[2].rpartition(") ")
        return name, rest[:1]
    return None


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for child in found:
        found += children(child)
    return found


def is_template(pid: int) -> bool:
    """Such a process is below a worker, but belongs to no test."""
    try:
        return Path(f"{PROC}/{pid}/comm").read_bytes().rstrip(b"\n") == TEMPLATE_NAME.encode()
    except OSError:
        return False


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def reap() -> list[tuple[int, int]]:
    """The pid and exit code of each child that has ended. A negative code is a signal."""
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return ended


def kill_descendants(*, after: float = 0) -> None:
    """The descendants have `after` seconds in which to end by themselves."""
    kill_at = monotonic() + after
    # The wait has a limit, because a process that is stuck in a driver call does not die.
    while (alive := descendants(os.getpid())) and monotonic() < kill_at + _SECONDS_TO_DIE:
        if monotonic() >= kill_at:
            mpi_segments.unlink(*alive)
            for pid in alive:
                send_signal(pid, signal.SIGKILL)
        time.sleep(0.002)
        reap()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name} ({signal.strsignal(-code)})"

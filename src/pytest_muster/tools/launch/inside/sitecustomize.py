"""Runs in each launched rank before its script, and then takes itself off the import path.

So the script is run by plain `python`, and the processes that it starts see nothing of this.
It imports nothing of muster's.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import json
import os
import signal
import sys
from types import FrameType, TracebackType

ORDERS = "MUSTER_LAUNCH_ORDERS"
STACKS_SIGNAL = signal.SIGWINCH  # harmless to a process that does not expect it
FOLDER = os.path.dirname(__file__)


def report(journal: str, rank: int, event: str, detail: object) -> None:
    with contextlib.suppress(OSError), open(journal, "ab", buffering=0) as file:
        file.write(json.dumps([rank, event, detail]).encode() + b"\n")


def _watch(journal: str, rank: int) -> None:
    pid, show_error = os.getpid(), sys.excepthook

    def on_error(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        show_error(kind, error, tb)
        # Said now, because the exit can be slow, or can wait for a thread for ever.
        if os.getpid() == pid and _has_ended_the_script(error):
            report(journal, rank, "raised", f"{kind.__name__}: {error}"[:1000])

    def on_exit() -> None:
        # A short script ends between two of the launcher's samples.
        if os.getpid() == pid:
            with contextlib.suppress(OSError, KeyError), open("/proc/self/status", "rb") as file:
                sizes = dict(line.split()[:2] for line in file if line.endswith(b" kB\n"))
                report(journal, rank, "peak", int(sizes[b"VmHWM:"]) - int(sizes[b"RssFile:"]) << 10)

    sys.excepthook = on_error
    atexit.register(on_exit)
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)
    report(journal, rank, "started", pid)


def _has_ended_the_script(error: BaseException) -> bool:
    """A program may also call `sys.excepthook` to print an error, and go on."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name in ("<module>", "_bootstrap"):
            return False
        frame = frame.f_back
    return getattr(sys, "last_value", None) is error


class _StoreAlarm:
    """Wakes torch's store as the script imports torch, so that the two imports overlap."""

    def __init__(self, address: str, port: int) -> None:
        self._store: tuple[str, int] | None = address, port

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "torch" and (store := self._store):
            import socket

            self._store = None
            with contextlib.suppress(OSError):
                socket.create_connection(store, timeout=1).close()


def _measure_coverage(project: str, arguments: str) -> None:
    import coverage

    if coverage.Coverage.current():  # the project's own settings measure subprocesses
        return
    here = os.getcwd()
    os.chdir(project)  # the settings' paths are relative to it
    measuring = coverage.Coverage(data_suffix=True, auto_data=True, **json.loads(arguments))
    config = measuring.config
    config.sigterm = True
    config.run_omit = [*config.run_omit, __file__]
    config.disable_warnings = [*config.disable_warnings, "no-data-collected", "module-not-imported"]
    measuring.start()
    os.chdir(here)


def _step_aside(python_path: str | None) -> None:
    if python_path is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = python_path
    sys.path.remove(FOLDER)
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this module hides
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _main() -> None:
    orders = json.loads(os.environ.pop(ORDERS))
    _watch(orders["journal"], orders["rank"])
    if orders["store"]:
        sys.meta_path.insert(0, _StoreAlarm(*orders["store"]))
    try:
        _step_aside(orders["python_path"])
    finally:
        if orders["coverage"]:
            _measure_coverage(*orders["coverage"])


if __name__ == "sitecustomize":
    _main()

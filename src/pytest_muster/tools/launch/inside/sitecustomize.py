"""Runs in each launched rank before its script, and then takes itself off the import path.

This lets plain `python` run the script, and the script's subprocesses see nothing of it.
This module must import nothing of muster's.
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

SETTINGS = "MUSTER_LAUNCH_SETTINGS"
STACKS_SIGNAL = signal.SIGWINCH  # A process that does not expect this signal ignores it.
FOLDER = os.path.dirname(__file__)


def report(journal: str, rank: int, event: str, detail: object) -> None:
    with contextlib.suppress(OSError), open(journal, "ab", buffering=0) as file:
        file.write(json.dumps([rank, event, detail]).encode() + b"\n")


def _watch(journal: str, rank: int) -> None:
    pid, show_error = os.getpid(), sys.excepthook

    def on_error(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        show_error(kind, error, tb)
        # The error is reported now, because the exit can be slow or can wait for a thread for ever.
        if os.getpid() == pid and _is_fatal(error):
            report(journal, rank, "raised", f"{kind.__name__}: {error}"[:1000])

    def on_exit() -> None:
        # The rank reports its own peak, because a short script can end between two samples.
        if os.getpid() == pid:
            with contextlib.suppress(OSError, KeyError), open("/proc/self/status", "rb") as file:
                sizes = dict(line.split()[:2] for line in file if line.endswith(b" kB\n"))
                report(journal, rank, "peak", int(sizes[b"VmHWM:"]) - int(sizes[b"RssFile:"]) << 10)

    sys.excepthook = on_error
    atexit.register(on_exit)
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)
    report(journal, rank, "started", pid)


def _is_fatal(error: BaseException) -> bool:
    """Whether the error ended the script, which may also call `sys.excepthook` and go on."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name in ("<module>", "_bootstrap"):
            return False
        frame = frame.f_back
    return getattr(sys, "last_value", None) is error


class _StoreTrigger:
    """Connects to torch's store as the script imports torch, so that both import it at once."""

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

    if coverage.Coverage.current():  # The project's own settings already measure subprocesses.
        return
    here = os.getcwd()
    os.chdir(project)  # Paths in the settings are relative to the project.
    measuring = coverage.Coverage(data_suffix=True, auto_data=True, **json.loads(arguments))
    config = measuring.config
    config.sigterm = True
    config.run_omit = [*config.run_omit, __file__]
    config.disable_warnings = [*config.disable_warnings, "no-data-collected", "module-not-imported"]
    measuring.start()
    os.chdir(here)


def _leave_import_path(python_path: str | None) -> None:
    if python_path is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = python_path
    sys.path.remove(FOLDER)
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # This finds the user's `sitecustomize`, which ours was hiding.
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _main() -> None:
    rank, journal, coverage, store, python_path = json.loads(os.environ.pop(SETTINGS))
    _watch(journal, rank)
    if store:
        sys.meta_path.insert(0, _StoreTrigger(*store))
    try:
        _leave_import_path(python_path)
    finally:
        if coverage:
            _measure_coverage(*coverage)


if __name__ == "sitecustomize":
    _main()

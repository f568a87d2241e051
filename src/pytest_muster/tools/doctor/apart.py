"""Calls a function in a new interpreter, where a suite may crash or hang as it loads."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from pytest_muster.keys import InitialState
from pytest_muster.processes import tree
from pytest_muster.processes.output import tail

T = TypeVar("T")
_SECONDS_FOR_EXIT_HANDLERS = 5
_SECONDS_FOR_STACK = 5
_MACHINERY = re.compile(r"<frozen |<string>|/(_pytest|pluggy|pytest_muster|importlib)/")


class Interrupted(KeyboardInterrupt):
    def __init__(self, stack: list[str]) -> None:
        self.stack = stack  # innermost first; empty if the process could not tell


class Call(Generic[T]):
    """The function gets a callback. `told` is the last value that it passed to that."""

    def __init__(
        self,
        function: Callable[[Callable[[T], None]], int | None],
        origin: InitialState,
        folder: Path,
        *,
        patience: float | None = None,
        cwd: Path | None = None,
    ) -> None:
        files = Path(tempfile.mkdtemp(dir=folder))
        (files / "call").write_bytes(pickle.dumps((function, os.getpid())))
        script = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"
        command = [sys.executable, "-c", script, str(files), *origin.path]
        self.code = -signal.SIGKILL.value
        with (files / "output").open("wb") as output:
            # A session of its own keeps Ctrl-C from it until it has said where it is.
            process = subprocess.Popen(
                command, env=origin.environment, cwd=cwd, start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            )  # fmt: skip
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.code = process.wait(patience)
        except KeyboardInterrupt:
            raise Interrupted(_stack_of(process, files / "stack")) from None
        finally:
            process.kill()
            process.wait()
        self.output = tail(files / "output")
        self.returned = (files / "returned").exists()
        if self.returned:
            self.code = int((files / "returned").read_text())
        told = files / "told"
        self.told: T | None = pickle.loads(told.read_bytes()) if told.exists() else None


def _stack_of(process: subprocess.Popen[bytes], path: Path) -> list[str]:
    process.send_signal(signal.SIGUSR2)
    for _ in range(_SECONDS_FOR_STACK):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
        # One that sleeps on has blocked the signal. Any other may only be waiting for a core.
        if process.returncode is not None or _sleeps(process.pid):
            break
    lines = path.read_text(errors="replace").splitlines()[1:] if path.exists() else []
    return [line.strip() for line in lines if not _MACHINERY.search(line)]


def _sleeps(pid: int) -> bool:
    import psutil  # not above, where the suite would find it loaded

    return psutil.Process(pid).status() == psutil.STATUS_SLEEPING


def serve() -> None:
    files, pid = Path(sys.argv[1]), os.getpid()
    function, parent = pickle.loads((files / "call").read_bytes())
    tree.die_with(parent)
    faulthandler.enable(os.dup(2))  # pytest captures the original, and has no handler at first
    stack = os.open(files / "stack", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR2, stack, all_threads=False, chain=True)

    def tell(value: object) -> None:
        (files / "telling").write_bytes(pickle.dumps(value))
        (files / "telling").replace(files / "told")

    code = function(tell) or 0
    if os.getpid() == pid:
        (files / "returned").write_text(str(int(code)))
        # Exit handlers remove what the suite has made. Its threads are not waited for.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_FOR_EXIT_HANDLERS)
        sys.stdout.flush()
        atexit._run_exitfuncs()
    os._exit(0)

"""One run of `muster test`, whose output passes through this process so that it can be cut off."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
import termios
import time
import tty
from collections.abc import Sequence

from pytest_muster.processes import tree
from pytest_muster.tools.watch import interrupts
from pytest_muster.util.clock import monotonic

# As with the `muster` script, the current folder must not be importable.
_MUSTER = (
    "import sys; sys.path[0] or sys.path.pop(0); sys.path.insert(0, sys.argv.pop(1)); "
    "from pytest_muster.cli.main import main; sys.exit(main())"
)
_TO_TEAR_DOWN, _TO_KILL_WORKERS, _TO_DIE, _TO_STOP = 3.0, 2.0, 10.0, 2.0  # in seconds


class WatchedRun:
    """Owns the run's process, which shares our input and job, and so gets Ctrl-C and Ctrl-Z."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._is_muted = False
        self._is_mid_line = False
        self._output, theirs = os.openpty() if os.isatty(1) else os.pipe()
        if os.isatty(theirs):
            tty.setraw(theirs)  # The real terminal translates the ends of lines.
            self.resize()
        us, scripts = os.getpid(), os.path.dirname(sys.argv[0])
        self._process = subprocess.Popen(
            [sys.executable, "-c", _MUSTER, scripts, "test", *arguments],
            stdout=theirs, stderr=theirs if os.path.sameopenfile(1, 2) else None,
            preexec_fn=lambda: tree.die_with(us),
        )  # fmt: skip
        os.close(theirs)

    def resize(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._output, termios.TIOCSWINSZ, size)

    def follow(self, seconds: float) -> bool:
        """Pass the output on for this long. Returns whether the run goes on."""
        deadline = monotonic() + seconds
        while (left := deadline - monotonic()) > 0:
            has_ended = self._process.poll() is not None
            if not self._pass_on(0 if has_ended else left):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(max(0, deadline - monotonic()))
                if has_ended:
                    return False
        return True

    def _pass_on(self, timeout: float) -> bool:
        data = b""
        with contextlib.suppress(OSError):  # A pseudo-terminal ends with an error.
            if select.select([self._output], [], [], timeout)[0]:
                data = os.read(self._output, 1 << 16)
        if data and not self._is_muted:
            self._is_mid_line = not data.endswith(b"\n")
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
        return bool(data)

    def wait_until_stopped(self) -> None:
        """Wait until Ctrl-Z has stopped the run, which may first have a terminal to restore."""
        deadline, states = monotonic() + _TO_STOP, os.WSTOPPED | os.WEXITED
        with contextlib.suppress(ChildProcessError, AttributeError):  # macOS may lack `waitid`.
            while monotonic() < deadline:
                if os.waitid(os.P_PID, self._process.pid, states | os.WNOHANG | os.WNOWAIT):
                    return
                time.sleep(0.01)

    def close(self, *, is_at_prompt: bool) -> None:
        """Cancel the run if it goes on. What it says about being interrupted is not shown."""
        self._is_muted = True
        # Only SIGINT lets pytest's own process clean up, but a debugger would take it for itself.
        first = signal.SIGTERM if is_at_prompt or interrupts.is_ignored() else signal.SIGINT
        steps = (
            (first, _TO_TEAR_DOWN),
            (signal.SIGTERM, _TO_KILL_WORKERS),
            (signal.SIGKILL, _TO_DIE),
        )
        for number, seconds in steps:
            self._process.send_signal(number)
            if not self.follow(seconds):
                break
        os.close(self._output)
        if self._is_mid_line:
            print(flush=True)

"""Tells whether a SIGTERM was sent to the job alone, or to each of its processes.

Slurm and systemd signal every process. If the job then passed its own signal on, pytest would take
it for a second one, and stop without a report.
"""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys

_SECONDS_TO_ARRIVE = 0.25  # The sender signals the processes one by one.


class Witness:
    """Owns an idle process, which has a session of its own as pytest has."""

    def __init__(self) -> None:
        # It ends when its input closes, so it cannot outlive a job that is killed.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"], start_new_session=True,
            stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
        )  # fmt: skip

    def also_got(self, number: signal.Signals) -> bool:
        if number != signal.SIGTERM:  # Ctrl-C and a hang-up reach only the terminal's session.
            return False
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_ARRIVE)
        return self._process.returncode == -number

    def close(self) -> None:
        with self._process:
            self._process.kill()

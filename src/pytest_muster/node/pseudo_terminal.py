"""The terminal that a worker's debugger sees. The controller joins it to the user's."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import termios

_MOST_READS = 64  # A writer that never pauses must not hold the agent up.


class DebuggersTerminal:
    """Owns both ends of a pseudo-terminal, so that keys typed ahead wait for the next prompt."""

    def __init__(self) -> None:
        self._ours, self._theirs = os.openpty()
        os.set_blocking(self._ours, False)
        self.device = os.ttyname(self._theirs)
        self._keys = b""

    def resize(self, columns: int, rows: int) -> None:
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def press(self, keys: bytes) -> None:
        """What does not fit now is written by a later call."""
        self._keys += keys
        with contextlib.suppress(BlockingIOError):
            self._keys = self._keys[os.write(self._ours, self._keys) :]

    def read(self) -> bytes:
        if self._keys:
            self.press(b"")
        data = b""
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MOST_READS):
                data += os.read(self._ours, 1 << 16)
        return data

    def close(self) -> None:
        os.close(self._ours)
        os.close(self._theirs)

"""Runs a command on a new pseudo-terminal, and plays the person who sits at it."""

import contextlib
import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time

CTRL_C, CTRL_D, CTRL_Z, UP = "\x03", "\x04", "\x1a", "\x1b[A"
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b[=>]|\r")
# A session's leader gains a controlling terminal by opening one. `preexec_fn` is unsafe in threads.
_TAKE_TERMINAL = 'exec <>"$0"; exec "$@"'


class PseudoTerminal:
    """Use it in a `with` block, which kills the command if it still runs and prints the screen."""

    def __init__(self, command, cwd, env, *, is_controlling=True, size=(40, 160)):
        """Without `is_controlling`, the command has the terminal only as descriptors 0 to 2."""
        self.raw = b""  # all that the command has written
        self._seen = 0
        self._keyboard, self._device = os.openpty()
        fcntl.ioctl(self._device, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
        self._first_settings = self.settings
        if is_controlling:
            command = ["sh", "-c", _TAKE_TERMINAL, os.ttyname(self._device), *command]
        self.process = subprocess.Popen(
            command, cwd=cwd, env={**env, "TERM": "xterm"}, start_new_session=True,
            stdin=self._device, stdout=self._device, stderr=self._device,
        )  # fmt: skip

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        sys.stdout.write(self.text[-20_000:])
        os.close(self._keyboard)
        os.close(self._device)

    @property
    def text(self):
        """All that the command has written, without colours and movements of the cursor."""
        return _ESCAPES.sub("", self.raw.decode(errors="replace"))

    @property
    def settings(self):
        return termios.tcgetattr(self._device)

    @property
    def is_restored(self):
        return self.settings == self._first_settings

    def send(self, keys):
        os.write(self._keyboard, keys.encode())

    def expect(self, pattern, seconds=60):
        """Wait for a regular expression in what follows the last match, and return the match."""
        deadline = time.monotonic() + seconds
        while True:
            has_ended = self.process.poll() is not None
            has_read = self._read(0)
            if found := re.compile(pattern).search(self.text, self._seen):
                self._seen = found.end()
                return found
            assert has_read or not has_ended, f"the command ended without writing {pattern!r}"
            assert time.monotonic() < deadline, f"{pattern!r} never appeared"
            self._read(0.05)

    def exit_code(self, seconds=60):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            assert time.monotonic() < deadline, "the command never ended"
            self._read(0.05)
        while self._read(0.05):
            pass
        return self.process.returncode

    def _read(self, seconds):
        poll = select.poll()
        poll.register(self._keyboard, select.POLLIN)
        data = os.read(self._keyboard, 1 << 16) if poll.poll(seconds * 1000) else b""
        self.raw += data
        return bool(data)

"""A program that serves this process. It runs below a guard, which ends it when we end."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from pytest_muster.processes import output, scripts, tree
from pytest_muster.processes.channel import Channel, adopt, socket_pair

_PATIENCE = 300  # seconds to start, on however busy a machine
_LONGEST_TEMP = 24  # Ray adds 80 bytes to reach its sockets, whose paths end at 107


class ServiceError(Exception):
    pass


def python(module: str) -> list[str]:
    """The command that calls `main` in one of muster's modules."""
    return [sys.executable, "-c", scripts.calling(f"pytest_muster.{module}", "main")]


def call_owner(folder: str) -> Connection:
    """The program's end of `Service.connection`."""
    with socket.socket(socket.AF_UNIX) as end:
        end.connect(f"{folder}/door")
        return Connection(end.detach())


class Service:
    """The program's last argument is a private folder, which it passes to `call_owner`."""

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._name = name
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP
        folder = tempfile.mkdtemp(prefix="muster-", dir=None if is_short else "/tmp")
        self._log = Path(folder, "output")
        self._resources = resources = contextlib.ExitStack()
        self.output = resources.enter_context(contextlib.closing(output.Follower(self._log)))
        self._door = resources.enter_context(socket.socket(socket.AF_UNIX))
        self._door.bind(f"{folder}/door")
        self._door.listen()
        ours, theirs = socket_pair()
        self._line = Channel(resources.enter_context(ours))
        with theirs, self._log.open("ab") as log:
            self._guard = subprocess.Popen(
                [*python("processes.guard"), str(theirs.fileno()), *command, folder],
                env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=log,
                stderr=log, start_new_session=True,
            )  # fmt: skip

    def introduce(self, settings: object) -> Any:
        """Send the program its settings, and return its answer. If none comes, stop it."""
        try:
            self._await(self._door)
            self.connection = Connection(adopt(self._door.accept()[0].detach()).detach())
            self._resources.enter_context(self.connection)
            self.connection.send(settings)
            self._await(self.connection)
            return self.connection.recv()
        except BaseException as error:
            try:
                if isinstance(error, EOFError | OSError):
                    raise ServiceError(f"{self._name} did not start: {self._fate()}") from None
                raise
            finally:
                self.stop()

    def _await(self, source: socket.socket | Connection) -> None:
        if source not in wait([source, self._line.socket], _PATIENCE):
            raise EOFError

    def remove_at_end(self, path: str) -> None:
        self._line.try_send(path)

    def has_ended(self, within: float = 0) -> bool:
        return bool(wait([self._line.socket], within))

    def last_output(self) -> str:
        return output.tail(self._log).rstrip()

    def _fate(self) -> str:
        codes = self._line.drain() if self.has_ended(within=5) else []
        ending = tree.describe_exit(codes[0]) if codes else "did not answer"
        return f"it {ending}\n{self.last_output()}"

    def kill(self) -> None:
        """End the program and all that it started. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._line.socket.shutdown(socket.SHUT_WR)  # closing would leave it to forked children
        self._guard.wait()

    def stop(self) -> None:
        with self._resources:
            self.kill()

"""Finds and starts the templates that a process's children come from.

Forks share their hash seed, so each child of one test needs a template of its own. What is known
of the templates is in a folder, since a worker's launchers come and go, and use them too.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import re
import shutil
from _posixsubprocess import fork_exec
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_muster.children import variables
from pytest_muster.children.records import ChildRequest
from pytest_muster.machine import limits
from pytest_muster.processes import folders, python
from pytest_muster.processes.channel import Channel, Socket
from pytest_muster.processes.inheritance import inheritance
from pytest_muster.util.digest import short_digest

MOST_IN_A_TEST = 9  # eight ranks, and a manager
_MOST_TEMPLATES = 12
_SPARE_RAM = 4  # No template is added unless one part in so many of the RAM is available.
# The graph must exist before any other import, and the names in `__main__` are removed later.
_SOURCE = f"""import sys
start = set(sys.modules), sys.path[:]
sys.path[:] = [{python.PACKAGE_PARENT!a}]
import pytest_muster
sys.path[:] = [*filter(None, start[1]), *sys.path]
from pytest_muster.children.graph import ImportGraph
graph = ImportGraph()
from pytest_muster.children.server import serve
serve(graph, *start)"""


class NoTemplateError(Exception):
    """The child has to start cold, for this reason."""


class ChildTemplates:
    """Owns the folder's sockets, and the marks of those that the running test has used."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.started: set[int] = set()  # the templates that are this process's children

    def begin_test(self) -> None:
        shutil.rmtree(self._folder / "used", ignore_errors=True)

    def connect(self, request: ChildRequest, usual: Sequence[Any], expected: int) -> Channel:
        """Returns a connection to an unused template, and sets those for later children to load.

        `usual` are the arguments for a cold start, and `expected` is the test's number of children.
        """
        for folder in self._folder, self._folder / "used":
            folders.restore(folder)
        names = [f"{_digest(request, usual)}-{index}" for index in range(MOST_IN_A_TEST)]
        if _has_fixed_seed(request):
            return self._reach(names[0], request, usual)
        index = next((at for at, name in enumerate(names) if self._claim(name)), None)
        if index is None:
            raise NoTemplateError(f"a test had started {MOST_IN_A_TEST} already")
        channel = self._reach(names[index], request, usual)
        # A template takes seconds to load, so they do it side by side. Ranks come in powers of 2.
        last = expected or (max(2, 1 << index.bit_length()) if request.imports else 0)
        for name in names[index + 1 : last] if not (expected and index) else ():
            with contextlib.suppress(NoTemplateError, OSError):
                later = self._reach(name, request, usual)
                later.try_send(request._replace(descriptors=None))
                later.close()
        return channel

    def _claim(self, name: str) -> bool:
        with contextlib.suppress(FileExistsError):
            (self._folder / "used" / name).touch(exist_ok=False)
            return True
        return False

    def _reach(self, name: str, request: ChildRequest, usual: Sequence[Any]) -> Channel:
        with contextlib.suppress(FileNotFoundError, ConnectionError):
            return self._connect(name)
        self._make_room()
        with Socket(_socket.AF_UNIX) as listener, self._address(name) as address:
            (self._folder / name).unlink(missing_ok=True)
            listener.bind(address)
            listener.listen()
            self.started.add(_start(listener.fileno(), request, usual))
            return self._connect(name)

    def _connect(self, name: str) -> Channel:
        with self._address(name) as address, contextlib.ExitStack() as on_error:
            connection = on_error.enter_context(Socket(_socket.AF_UNIX))
            connection.setblocking(True)
            connection.connect(address)
            os.utime(address)
            on_error.pop_all()
        return Channel(connection)

    @contextlib.contextmanager
    def _address(self, name: str) -> Iterator[str]:
        """A socket's path may have only about a hundred bytes."""
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{folder}/{name}"
        finally:
            os.close(folder)

    def _make_room(self) -> None:
        for pid in list(self.started):
            with contextlib.suppress(ChildProcessError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    continue
            self.started.remove(pid)
        sockets = sorted(self._folder.glob("*-*"), key=lambda each: each.stat().st_mtime_ns)
        total, available = limits.memory()
        if len(sockets) < _MOST_TEMPLATES and available > total // _SPARE_RAM:
            return
        oldest = next((s for s in sockets if not (self._folder / "used" / s.name).exists()), None)
        if oldest is None:
            raise NoTemplateError("there was no room for another template")
        with contextlib.suppress(ConnectionError):
            channel = self._connect(oldest.name)
            channel.try_send(None)
            channel.close()
        oldest.unlink()


def _has_fixed_seed(request: ChildRequest) -> bool:
    is_ignored = any(re.fullmatch("-[^WX]*[EIR].*", flag) for flag in request.command.flags)
    return request.environment.get("PYTHONHASHSEED", "").isdigit() and not is_ignored


def _digest(request: ChildRequest, usual: Sequence[Any]) -> str:
    """A template serves only children that would have inherited all that it has inherited."""
    command, given = request.command, request.environment
    has_relative_path = any(p[:1] != os.sep for p in given.get("PYTHONPATH", "/").split(os.pathsep))
    inherited = [
        command.executable, command.words[0], command.flags, usual[RESTORES_SIGNALS],
        sorted(item for item in given.items() if variables.may_be_read_unseen(item[0])),
        has_relative_path and request.folder,
        request.is_adopted, request.group is None or os.getsid(0),
        inheritance(),
    ]  # fmt: skip
    return short_digest(inherited)


# These are places among the arguments of `fork_exec`, which are the same in every version.
STREAMS, ERROR_PIPE, RESTORES_SIGNALS, STARTS_SESSION = 6, 12, 14, 15


def _start(listener: int, request: ChildRequest, usual: Sequence[Any]) -> int:
    command, given = request.command, request.environment
    words = [command.words[0], *command.flags, "-c", _SOURCE, str(listener)]
    entries = [f"{n}={v}" for n, v in given.items() if not n.startswith(variables.COVERAGE)]
    nothing, pipe = os.open(os.devnull, os.O_RDWR), os.pipe()
    try:
        pid: int = fork_exec(
            words, [os.fsencode(command.executable)], True, tuple(sorted((listener, pipe[1]))),
            request.folder, list(map(os.fsencode, entries)), nothing, -1, -1, nothing, -1, nothing,
            *pipe, usual[RESTORES_SIGNALS], False, *usual[STARTS_SESSION + 1 :],
        )  # fmt: skip
    finally:
        for descriptor in nothing, *pipe:
            os.close(descriptor)
    return pid

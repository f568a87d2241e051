"""Takes over the call with which multiprocessing and subprocess start a program."""

from __future__ import annotations

import _posixsubprocess
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from pytest_muster.children import commands, records, variables
from pytest_muster.children.commands import FORK_SERVER, SPAWN, PythonCommand
from pytest_muster.children.lessons import Lesson
from pytest_muster.children.records import ChildContext, ChildRequest, TemplateRefuses
from pytest_muster.children.templates import (
    ERROR_PIPE,
    STARTS_SESSION,
    STREAMS,
    ChildTemplates,
    NoTemplateError,
)
from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel
from pytest_muster.startup.fork_safety import open_descriptors
from pytest_muster.startup.imports import Import
from pytest_muster.util.clock import monotonic

_TO_LOAD = 300.0  # seconds
_MOST_DESCRIPTORS = 250
# These variables are about an interpreter's start itself.
_ABOUT_THE_START = (
    "PYTHONPROFILEIMPORTTIME",
    "PYTHONTRACEMALLOC",
    "PYTHONVERBOSE",
    "PYTHONINSPECT",
)
_POOLS = b"multiprocessing.pool", b"concurrent.futures.process"
_HAS_GROUP = sys.version_info >= (3, 11)


class Starter:
    """Owns the hook, and for a launcher the children that are not really its own.

    A process can adopt only its descendants, and a launcher is younger than the templates. So the
    template waits for a launcher's ranks, and `Popen` gets their status from there.
    """

    def __init__(self, context: ChildContext, *, is_launcher: bool = False) -> None:
        self.templates = ChildTemplates(context.folder)
        self.is_enabled = True
        self.loading = 0.0  # the seconds spent waiting for templates, since this was last reset
        self.spawn_kind = ""
        self.test_module = ("", "")  # its name and its file
        self.before_start: Callable[[], object] = str
        self.fork_server: tuple[int, Sequence[Import] | None] | None = None  # None if it is cold
        self._context = context
        self._is_launcher = is_launcher
        self._serves_muster = False
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._fork_exec: Any = _posixsubprocess.fork_exec
        self._watched: dict[int, Channel] = {}

    def install(self) -> None:
        vars(_posixsubprocess)["fork_exec"] = self._start
        if self._context.mode == "all":
            vars(subprocess).update(_fork_exec=self._start, _USE_POSIX_SPAWN=False)
        if self._is_launcher:
            self._patch_waiting(subprocess.Popen)

    @contextlib.contextmanager
    def for_own_use(self) -> Iterator[None]:
        """Serve muster's own code for the length of the block."""
        usual = dict(vars(subprocess))
        self.install()
        self._serves_muster = True
        try:
            yield
        finally:
            vars(subprocess).update(usual)
            vars(_posixsubprocess)["fork_exec"] = self._fork_exec
            self._serves_muster = False

    def lesson(self, kind: str) -> Lesson:
        return self._context.lessons.setdefault(kind, Lesson())

    def _start(self, *usual: Any) -> Any:
        __tracebackhide__ = True
        caller, command = sys._getframe(1), None
        with contextlib.suppress(Exception):  # A test's mocks may raise anything.
            folder = os.path.join(os.getcwd(), os.fsdecode(usual[4] or ""))
            command = self._command(usual, folder, caller)
        if command is None:
            return self._fork_exec(*usual)
        pid, imports = None, None
        try:
            self.before_start()
            if self.is_enabled:
                with self._lock:
                    began = monotonic()
                    request = self._request(command, os.path.realpath(folder), usual, caller)
                    pid, imports = self._start_warm(request, usual), request.imports
                    self.loading += monotonic() - began
        except Exception as error:
            reason = str(error) if isinstance(error, NoTemplateError) else "a template failed"
            records.log(self._context.folder, "cold", "", reason)
        pid = pid or self._fork_exec(*usual)
        if command.multiprocessing_part == FORK_SERVER:
            self.fork_server = pid, imports
        return pid

    def _command(
        self, usual: Sequence[Any], folder: str, caller: FrameType
    ) -> PythonCommand | None:
        """Returns None for a process that is none of our business."""
        by_module = caller.f_globals.get("__name__")
        is_wanted = self._context.mode == "all" or by_module == "multiprocessing.util"
        if (
            os.getpid() != self._pid
            or not is_wanted
            or (_is_ours(caller) and not self._serves_muster)
        ):
            return None
        if self._is_launcher and by_module != "subprocess":
            return None
        words, executables = (list(map(os.fsdecode, each)) for each in usual[:2])
        command = commands.parse(executables, words, folder) if os.path.isdir(folder) else None
        is_tracker = command and command.multiprocessing_part not in ("", SPAWN, FORK_SERVER)
        return None if is_tracker else command

    def _request(
        self, command: PythonCommand, folder: str, usual: Sequence[Any], caller: FrameType
    ) -> ChildRequest:
        given = variables.of_this_process() if usual[5] is None else variables.parse(usual[5])
        group, *rest = usual[STARTS_SESSION + 1 :] if _HAS_GROUP else (-1, *usual[16:])
        if tuple(rest[:5]) != (None, None, None, -1, None):
            raise NoTemplateError("they were given a user, a umask or a preexec_fn")
        if any(map(given.get, _ABOUT_THE_START)):
            raise NoTemplateError("their start is being measured")
        kind, guess = self._describe(command, folder, caller)
        lesson, context = self.lesson(kind), self._context
        if not lesson.imports:
            imports = Lesson({m: {} for m in guess}, lesson.left_out, [], lesson.credit).wanted()
        else:
            imports = lesson.wanted()
        return ChildRequest(
            command, given, folder, sys.argv if command.multiprocessing_part else command.argv,
            kind, imports, context.excluded | lesson.excluded(),
            context if command.is_launcher else context._replace(lessons={}), self._pid,
            is_adopted=not self._is_launcher,
            group=None if usual[STARTS_SESSION] else os.getpgrp() if group < 0 else group,
            implied=frozenset(n for each in imports for n in lesson.brings.get(each.module, ())),
            of_others=frozenset(name for each in context.lessons.values() for name in each.imports),
        )  # fmt: skip

    def _describe(
        self, command: PythonCommand, folder: str, caller: FrameType
    ) -> tuple[str, list[str]]:
        """Returns the child's kind, and a guess at its first imports."""
        if command.multiprocessing_part == FORK_SERVER:
            return FORK_SERVER, []
        if not command.multiprocessing_part:
            return commands.describe(command, folder)
        # What the child is to unpickle names the modules that it will import first.
        unpickled = caller.f_back.f_locals.get("fp") if caller.f_back else None
        pickled = getattr(unpickled, "getvalue", bytes)()
        name, file = self.test_module
        kind = self.spawn_kind + (", pool" if any(map(pickled.count, _POOLS)) else "")
        is_to_guess = name and name.encode() in pickled and not self.lesson(kind).imports
        return kind, commands.first_imports_of(file) if is_to_guess else []

    def _start_warm(self, request: ChildRequest, usual: Sequence[Any]) -> int:
        descriptors = _descriptors(usual)
        if len(descriptors) > _MOST_DESCRIPTORS or any(os.isatty(descriptors[n]) for n in range(3)):
            raise NoTemplateError("they were given a terminal, or hundreds of descriptors")
        request = request._replace(descriptors=list(descriptors))
        is_single = request.kind == FORK_SERVER or request.command.is_launcher
        expected = 1 if is_single else self.lesson(request.kind).count
        with contextlib.ExitStack() as ending:
            channel = self.templates.connect(request, usual, expected)
            ending.callback(channel.close)
            channel.send(request)
            if not channel.readable(_TO_LOAD):
                self.is_enabled = False
                raise NoTemplateError("a template hung in an import")
            if isinstance(answer := channel.receive()[0], TemplateRefuses):
                raise NoTemplateError(answer.reason)
            with tree.adopting_orphans() if request.is_adopted else contextlib.nullcontext():
                channel.send(None, list(descriptors.values()))
                pid: int = channel.receive()[0]
            if not request.is_adopted:
                self._watched[pid] = channel
                ending.pop_all()
        return pid

    def _patch_waiting(self, popen: Any) -> None:
        try_wait, internal_poll, watched = popen._try_wait, popen._internal_poll, self._watched

        def our_try_wait(process: Any, flags: int) -> Any:
            if (channel := watched.get(process.pid)) is None:
                return try_wait(process, flags)
            if flags & os.WNOHANG and not channel.readable():
                return 0, 0
            status = int(signal.SIGKILL)  # Without its watcher, nothing says that it did well.
            with contextlib.suppress(EOFError):
                status = channel.receive()[0]
            watched.pop(process.pid).close()
            return process.pid, status

        def our_internal_poll(process: Any, *arguments: Any, **options: Any) -> Any:
            if process.pid not in watched:
                return internal_poll(process, *arguments, **options)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process._wait(0)
            return process.returncode

        popen._try_wait, popen._internal_poll = our_try_wait, our_internal_poll


def _is_ours(frame: FrameType | None) -> bool:
    """muster's own tools measure or supervise the interpreters that they start."""
    while frame and frame.f_globals.get("__name__") == "subprocess":
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("pytest_muster.")


def _descriptors(usual: Sequence[Any]) -> dict[int, int]:
    """Returns the descriptor of ours that each of the child's would be a copy of."""
    closes_others, kept = usual[2:4]
    stdin, _, _, stdout, _, stderr, *error_pipe = usual[STREAMS : ERROR_PIPE + 2]
    numbers = {*kept}
    if not closes_others:
        numbers |= {number for number, _, _ in open_descriptors() if os.get_inheritable(number)}
    streams = {n: n if given < 0 else given for n, given in enumerate((stdin, stdout, stderr))}
    return {number: number for number in sorted(numbers - {*error_pipe})} | streams

"""What passes between the controller, a worker, its templates and its children."""

from __future__ import annotations

import contextlib
import marshal
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any, Literal, NamedTuple

from pytest_muster.children.commands import PythonCommand
from pytest_muster.children.lessons import Lesson
from pytest_muster.startup.imports import Import

# These do nothing to a process that has not imported them, and most children import them.
HARMLESS_PACKAGES = frozenset({"pytest", "_pytest"})


class ChildSettings(NamedTuple):
    """What the controller tells a worker."""

    mode: str = "off"
    lessons: dict[str, Lesson] = {}  # noqa: RUF012
    cold_tests: frozenset[int] = frozenset()
    peculiar_tests: frozenset[int] = frozenset()  # Their children import less than their file's.
    # These tests have failed on a wrong guess, which their next warm attempts must repeat.
    guesses: dict[int, dict[str, Lesson]] = {}  # noqa: RUF012


@dataclass
class ChildReport:
    """What a worker says of one test's children."""

    warm: int = 0
    cold: dict[str, int] = field(default_factory=dict)  # by reason
    loading: float = 0.0  # the seconds for which it has waited for templates
    had_forks: bool = False  # A fork of a template has taken part in the test.
    # If what was imported ahead may have decided the result, these are the lessons behind it.
    wrong_guess: dict[str, Lesson] | None = None
    is_peculiar: bool = False
    lessons: dict[str, Lesson] = field(default_factory=dict)  # those that it has added to


class ChildContext(NamedTuple):
    """What a process needs in order to start warm children. A launcher is given it too."""

    folder: str  # for the templates' sockets and the log
    mode: str
    lessons: dict[str, Lesson]
    excluded: frozenset[str]  # the project's own packages
    stack_signal: int


class ChildRequest(NamedTuple):
    """A template is to load these imports and, if `descriptors` is given, to start the child."""

    command: PythonCommand
    environment: dict[str, str]
    folder: str
    argv: list[str]  # as the child's libraries will see it
    kind: str
    imports: Sequence[Import]
    excluded: frozenset[str]
    context: ChildContext
    parent: int
    is_adopted: bool  # Otherwise the template waits for the child, and passes its status on.
    group: int | None  # 0 for its own process group, and None for its own session
    descriptors: Sequence[int] | None = None
    implied: frozenset[str] = frozenset()  # `imports` are known to load these too.
    of_others: frozenset[str] = frozenset()  # what other kinds import


class TemplateReady(NamedTuple):
    """The template waits for the descriptors. The child then sends its id."""


class TemplateRefuses(NamedTuple):
    reason: str


# "began" has the child's id and the packages that are imported ahead, "used" one of those and the
# id, "working" the id of one that runs the project's code, and "cold" a reason. The others have a
# module, and then its variables, a reason, or the modules that it has brought along.
EventName = Literal["began", "working", "cold", "used", "imported", "brought", "stale", "unsafe"]


def log(folder: str, name: EventName, kind: str, *details: Any) -> None:
    """The file is opened each time, because a child must have no descriptor of ours."""
    with contextlib.suppress(OSError):
        descriptor = os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            os.write(descriptor, marshal.dumps((name, kind, details)))
        finally:
            os.close(descriptor)


class LogReader:
    def __init__(self, folder: str) -> None:
        self._path = f"{folder}/log"
        self._file, self._position = 0, 0  # A test may remove the file, with its folder.

    def new_events(self) -> Iterator[tuple[EventName, str, Any]]:
        try:
            with open(self._path, "rb") as file:
                found = os.fstat(file.fileno())
                if found.st_ino != self._file or found.st_size < self._position:
                    self._file, self._position = found.st_ino, 0
                start = file.seek(self._position)
                data = BytesIO(file.read())
        except OSError:
            return
        with contextlib.suppress(EOFError, ValueError):
            while True:
                event = marshal.load(data)
                self._position = start + data.tell()
                yield event

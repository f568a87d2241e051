"""What a test can depend on. A mark is a subject, such as a file, and a detail of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

Mark = tuple[str, str]

# A file's subject is its real path. The detail is a function's name, or one of these.
LOADED, READ, COLLECTED = "<module>", "<read>", "<collected>"
# A variable's subject is "$" and its name. The detail says whose code has read it.
BY_PROJECT, BY_LIBRARY = "project", "library"
ALL_VARIABLES = "$="  # No variable can have this name.
# Python does not tell which files are only looked at. The detail says what the code asks of them.
SOME_FILE, STATUS, PRESENCE = "*", "status", "presence"
NATIVE_CODE = "%"  # The detail is the path of a program or a shared library in the process.
# The detail of these two is a reason. The record has a gap, so the test runs after any change to
# the project, or it has used something outside the record, so it always runs.
ANY_CHANGE, ALWAYS = "?", "!"
_AFTER_A_PROCESS = (ANY_CHANGE, "a process that was started before it leaves no record")


class Trace(NamedTuple):
    """What one process has seen of one test."""

    process: str
    own: list[Mark]
    shared: list[Mark]  # These hold for this test, and for all later ones in the process.
    opens: Counter[str]  # how often Python has opened each file
    written: list[str]
    teardowns: list[
        tuple[list[str], list[Mark]]
    ]  # of wide fixtures, each with the tests that used it


def inherited(used: Iterable[Mark]) -> set[Mark]:
    """A later test does not use a process itself, only what may have come from it."""
    return {_AFTER_A_PROCESS if mark[0] == ALWAYS else mark for mark in used}


def is_file(subject: str) -> bool:
    return subject.startswith("/")

"""What a test can depend on. A mark is a subject, such as a file, and a detail of it."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

Mark = tuple[str, str]

# A file's subject is its real path. The detail is a function's name, or one of these.
LOADED, READ, COLLECTED = "<module>", "<read>", "<collected>"
# A variable's subject is "$" and its name. The detail says whose code has read it.
BY_PROJECT, BY_LIBRARY = "project", "library"
ALL_VARIABLES = "$="  # No variable can have this name.
# The detail of these two is a reason. The record has a gap, so the test runs after any change to
# the project, or it has used something outside the record, so it always runs.
ANY_CHANGE, ALWAYS = "?", "!"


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


def is_file(subject: str) -> bool:
    return subject.startswith("/")

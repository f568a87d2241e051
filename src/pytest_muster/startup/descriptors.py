"""Gives a fork the descriptors and streams of the process that it stands in for."""

from __future__ import annotations

import fcntl
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from pytest_muster.startup.fork_safety import open_descriptors


def above(number: int, descriptor: int) -> int:
    """Returns a copy of the descriptor with a number higher than this one."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, number + 1)


def place(numbers: Sequence[int], received: Sequence[int]) -> bool:
    """Give each descriptor its number. Returns False if that has closed a library's file."""
    moved = [above(max(numbers), each) for each in received]
    for each in received:
        os.close(each)
    is_taken = any(number in numbers for number, _, _ in open_descriptors())
    for each, number in zip(moved, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)
    return not is_taken


def reopen_streams() -> None:
    """Libraries hold on to these objects, so they stay and learn of their new files."""
    streams: list[Any] = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    for number, text in enumerate(streams):
        # Only the raw file has to be new, because it never forgets whether it could seek.
        raw = buffer = io.FileIO(number, "wb" if number else "rb", closefd=False)
        raw.name = text.name
        if hasattr(text.buffer, "raw"):
            (buffer := text.buffer).__init__(raw)
        is_by_line = text.line_buffering or (raw.isatty() and not text.write_through)
        text.__init__(buffer, text.encoding, text.errors, "\n", is_by_line, text.write_through)

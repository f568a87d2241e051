"""The kinds of file that muster writes where a user says. Each replaces only its own kind."""

from __future__ import annotations

import codecs
import errno
import os
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pytest_muster.util.files import atomic_write

_HEAD_BYTES = 2**16


class OutputKind(NamedTuple):
    name: str
    beginning: str  # a regular expression for how every such file starts


JUNIT = OutputKind(
    "a JUnit report",
    r"(?:\s|<\?[^>]*>|<!--(?:(?!-->).)*-->|<!DOCTYPE[^>]*>)*<(?:\w+:)?testsuites?\b",
)
PAGE = OutputKind("a report page", r"<!doctype html>.{0,600}<title>muster report</title>")
TRACE = OutputKind("a trace", r'\{"displayTimeUnit":"ms","traceEvents":')
DURATIONS = OutputKind(
    "a durations file",
    # The last form is pytest-split's, which has only ids and seconds.
    r'\s*\{\s*(?:\}|"version"\s*:\s*\d+\s*,\s*"durations"|"durations"\s*:|"[^"]*::[^\n]*?"\s*:\s*\d)',
)
PROFILE = OutputKind(
    "a table of parallel factors", r"[^\n]*\bunittest_case_name\b[^\n]*\bparallel_factor\b"
)
METRICS = OutputKind("a table of metrics", "recorded,name,value,")


def is_stream(path: Path) -> bool:
    """A pipe, a terminal or an open descriptor holds no earlier output, and can take only one."""
    if re.match(r"/dev/(std(out|err)$|fd/)|/proc/self/fd/", os.path.abspath(path)):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def check_output(path: Path, kind: OutputKind) -> None:
    """Raise an OSError if writing `path` would destroy anything but an earlier `kind`."""
    if not os.path.isfile(path):
        return
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = head.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    # mktemp makes an empty file to be filled, but an empty `__init__.py` is source.
    is_blank = not text.strip() and path.suffix != ".py"
    if not (is_blank or re.match(kind.beginning, text, re.DOTALL)):
        cause = f"the file that is there is not {kind.name}; name another, or delete it"
        raise OSError(errno.EPERM, cause, str(path))


def write_output(path: Path, kind: OutputKind) -> AbstractContextManager[BinaryIO]:
    """Use this for every file that a user names."""
    check_output(path, kind)
    return atomic_write(path)

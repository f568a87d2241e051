"""The line grammar that waive files and test lists share:

[full:PLATFORM/]NAME [SKIP|XFAIL|UNSTABLE [(reason)]] [TIMEOUT (minutes)] [ISOLATION] [# comment]
"""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_muster.compat.pytest_collection import expression_filter
from pytest_muster.util.files import FileError, read_text

MAX_LINE_LENGTH = 10_000
MAX_ENTRIES = 200_000
VERDICTS = ("SKIP", "XFAIL", "UNSTABLE")
MARKERS = (*VERDICTS, "TIMEOUT", "ISOLATION")

_WORD = rf"(?i:{'|'.join(MARKERS)})(?=[\s(#,]|$)"
_NOT_A_VALUE = r"(?<!\s-[kmpr])(?<=\S)"  # In `-m timeout`, the word belongs to the name.
_END_OF_NAME = re.compile(rf"#|\s(?<=\S\s)(?<!\s-[kmpr]\s)\s*{_WORD}")
_MARKER = re.compile(rf"[\s,]*({_WORD})\s*")
_LAST_WORD = re.compile(rf"{_NOT_A_VALUE}\s+([A-Za-z]*)\s?(\(.*\))?$")
_PLATFORM = re.compile(r"(?i:full):\s*([^/\s]+)\s*/\s*")
_BALANCED = r"\[[^][]*(?:\[[^][]*(?:\[[^][]*\][^][]*)*\][^][]*)*\]"
# Parameters may hold anything, even a lone bracket. Quotes only count at the start of a value.
_ENCLOSED = re.compile(
    rf"""(?:{_BALANCED}|\[.*?\])(?=[\s#/.]|$)|\[.*"""
    r"""|"(?<![^\s=]")(?:[^"\\]|\\.)*"?|'(?<![^\s=]')[^']*'?"""
)
_TEMPLATE = "this is template code, and a list is data that is never executed; render it first"
_FLAGS = ("-k", "-m", "--ignore", "--ignore-glob", "--deselect")
_OPTION = re.compile(r"(--[\w-]+|-[A-Za-z])=?(.+)?")


class Entry(NamedTuple):
    name: str
    markers: Mapping[str, str]  # each marker in upper case, with its reason or minutes, or ""
    platform: str | None
    file: Path
    line: int


def read_entries(file: Path) -> list[Entry]:
    """The entries of a text list, in order. Raises FileError."""
    return parse_entries(file, read_text(file))


def parse_entries(file: Path, text: str) -> list[Entry]:
    lines = text.split("\n")
    if len(lines) > MAX_ENTRIES + 1:
        raise FileError(file, None, f"is over the limit of {MAX_ENTRIES:,} lines")
    entries = (parse_entry(line, file, number) for number, line in enumerate(lines, 1))
    return [entry for entry in entries if entry]


def parse_entry(text: str, file: Path, line: int) -> Entry | None:
    """One line's entry, or None if it is blank or a comment."""
    text = text.strip()
    if not text or text.startswith("#"):
        return None
    try:
        name, rest = _split(text)
        platform = _PLATFORM.match(name)
        name = name[platform.end() :] if platform else name
        if name[:5].lower() == "full:" or not name:
            raise ValueError("expected full:PLATFORM/NAME")
        return Entry(name, _parse_markers(rest), platform[1] if platform else None, file, line)
    except ValueError as error:
        raise FileError(file, line, str(error)) from None


def outline(text: str) -> str:
    """The text with everything inside brackets and quotes blanked out, at the same length."""
    return _ENCLOSED.sub(_blank, text)


def _blank(enclosed: re.Match[str]) -> str:
    text = enclosed[0]
    is_closed = len(text) > 1 and text[-1] == text[0].replace("[", "]")
    return text[0] + "_" * (len(text) - 2) + text[-1] if is_closed else "\0" * len(text)


def _split(text: str) -> tuple[str, str]:
    if len(text) > MAX_LINE_LENGTH:
        raise ValueError(f"the line is over the limit of {MAX_LINE_LENGTH:,} characters")
    if "\0" in text:
        raise ValueError("is not UTF-8 text; save it as UTF-8")
    shape = outline(text)
    if end := _END_OF_NAME.search(shape):
        shape = shape[: end.start()].rstrip()
    if text.startswith(("%", "<%", "</%")) or "${" in shape or "<%" in shape:
        raise ValueError(_TEMPLATE)
    if text.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        raise ValueError("this is an unresolved merge conflict")
    if "\0" in shape:
        raise ValueError(f"a {text[shape.index(chr(0))]} is never closed")
    if shape.partition("(")[0].strip() in MARKERS:
        raise ValueError("expected a test's name before the marker")
    if len(shape.split()) > 1:
        _reject_misspelt_marker(shape)
    return text[: len(shape)], text[len(shape) :]


def _reject_misspelt_marker(shape: str) -> None:
    if last := _LAST_WORD.search(shape):
        word, reason = last.groups()
        if close := difflib.get_close_matches(word.upper(), MARKERS, 1, 0.7):
            raise ValueError(f"unknown marker {word}; did you mean {close[0]}?")
        if word.isupper() or (reason and ".py" in shape):
            found = word or reason
            raise ValueError(f"expected one of {', '.join(MARKERS)}, but found {found}")


def _parse_markers(text: str) -> dict[str, str]:
    markers: dict[str, str] = {}
    after_reason = False
    while found := _MARKER.match(text):
        marker, value, text = found[1].upper(), "", text[found.end() :]
        if text.startswith("("):
            end = _closing_parenthesis(text)
            value, text = text[1:end].strip(), text[end + 1 :]
            if not value:
                raise ValueError(f"the parentheses after {marker} are empty")
        if marker == "TIMEOUT" and not re.fullmatch("[0-9]{1,6}", value):
            raise ValueError("expected whole minutes, as in TIMEOUT (30)")
        markers[marker] = value
        after_reason = bool(value) and marker != "TIMEOUT"
    extra = text.partition("#")[0].strip()
    if "${" in extra or "<%" in extra:
        raise ValueError(_TEMPLATE)
    # Existing lists have remarks after the reason, such as a second link.
    if extra and not after_reason:
        raise ValueError(f"unexpected {extra!r}; a reason goes in parentheses, a comment after #")
    return markers


def _closing_parenthesis(text: str) -> int:
    depth = 0
    for parenthesis in re.finditer("[()]", text):
        depth += 1 if parenthesis[0] == "(" else -1
        if depth == 0:
            return parenthesis.start()
    if ")" not in text:
        raise ValueError("a ( is never closed")
    return text.index(")")


@dataclass
class Arguments:
    """An entry that consists of pytest arguments, such as `unit/ops unit/nn -k "small"`."""

    names: list[str] = field(default_factory=list)
    # As on pytest's command line, only the last -k and the last -m count.
    expressions: dict[str, Callable[[pytest.Item], bool]] = field(default_factory=dict)
    exclusions: list[tuple[str, str]] = field(default_factory=list)  # flag and value


def parse_arguments(entry: Entry) -> Arguments | None:
    """What the entry's words mean, or None if it is one name. Raises FileError."""
    if " " not in entry.name and entry.name.isprintable() and not entry.name.startswith("-"):
        return None
    try:
        words = split_words(entry.name)
        return None if words == [entry.name] and entry.name[0] != "-" else _parse(words)
    except ValueError as error:
        raise FileError(entry.file, entry.line, str(error)) from None


def only_selects(entry: Entry) -> bool:
    """False for a line with an option such as -x, which only a case of a CI job may have."""
    shapes = (_OPTION.fullmatch(word) for word in outline(entry.name).split())
    return all(option[1] in _FLAGS for option in shapes if option)


def split_words(text: str) -> list[str]:
    # A shell would split parameters at their spaces, and drop their quotes and backslashes.
    words = []
    for shape in re.finditer(r"\S+", outline(text)):
        word = text[shape.start() : shape.end()]
        words += shlex.split(word) if shape[0].endswith(("'", '"')) else [word]
    return words


def _parse(words: list[str]) -> Arguments:
    arguments = Arguments()
    remaining = iter(words)
    for word in remaining:
        option = _OPTION.fullmatch(word)
        if not option:
            arguments.names.append(word)
            continue
        flag = option[1]
        if flag not in _FLAGS:
            raise ValueError(f"{flag} does not select tests; an entry may use {', '.join(_FLAGS)}")
        value = option[2] or next(remaining, "")
        if not value.strip():
            raise ValueError(f"{flag} needs a value")
        if flag in ("-k", "-m"):
            arguments.expressions[flag] = expression_filter(flag, value)
        else:
            arguments.exclusions.append((flag, value))
    arguments.names = arguments.names or ["."]
    return arguments

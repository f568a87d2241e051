"""Parses entries that are pytest arguments, such as `unit/ops unit/nn -k "small"`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

from pytest_muster.compat.node_ids import expression_filter
from pytest_muster.selection.entries import Entry, outline
from pytest_muster.util.files import FileError

_FLAGS = ("-k", "-m", "--ignore", "--ignore-glob", "--deselect")
_OPTION = re.compile(r"(--[\w-]+|-[A-Za-z])=?(.+)?")


@dataclass
class Arguments:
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

"""PyTorch's disabled-tests file: `{"test_x (__main__.TestY)": [URL, platforms]}`."""

from __future__ import annotations

import os
import re
import sys
from collections import defaultdict
from pathlib import Path

from pytest_muster.selection.collected import Collected, Match
from pytest_muster.selection.entries import Entry
from pytest_muster.selection.facts import Facts
from pytest_muster.selection.nearest import Names
from pytest_muster.util.files import FileError, key_lines, parse_json_object

_SYSTEMS = {"linux": "linux", "mac": "darwin", "macos": "darwin", "win": "win", "windows": "win"}
_MODES = ("rocm", "xpu", "asan", "dynamo", "dynamo_wrapped", "inductor", "slow")
_DEVICE_AND_DTYPE = re.compile(
    r"(?:_(?:cpu|cuda|mps|xpu|hpu|xla|meta|lazy))?"
    r"_(?:bool|u?int(?:8|16|32|64)|bfloat16|float(?:16|32|64)|complex(?:32|64|128))$"
)


def parse_disabled(file: Path, text: str, facts: Facts, notes: list[str]) -> list[Entry]:
    """The entries that hold on this platform. Raises FileError."""
    document = parse_json_object(file, text)
    lines = key_lines(text)
    entries = []
    for key, value in document.items():
        match value:
            case [str(link), list(words)] if all(isinstance(word, str) for word in words):
                platforms = {word.strip().lower() for word in words}
            case _:
                raise FileError(file, lines[key], f"expected [URL, [platforms]] for {key!r}")
        unknown = {word for word in platforms - {*_SYSTEMS, *_MODES} if not facts.is_platform(word)}
        platforms -= unknown
        if unknown:
            effect = "" if platforms else ", so the test is disabled everywhere"
            names = ", ".join(sorted(unknown))
            notes.append(f"{file}:{lines[key]}: ignored the unknown platform {names}{effect}")
        if not platforms or any(_holds(word) or facts.is_platform(word) for word in platforms):
            entries.append(Entry(key.strip(), {"SKIP": link.strip()}, None, file, lines[key]))
    return entries


def _holds(word: str) -> bool:
    if word in _SYSTEMS:
        return sys.platform.startswith(_SYSTEMS[word])
    return os.environ.get(f"PYTORCH_TEST_WITH_{word.removesuffix('_wrapped').upper()}") == "1"


def _method_and_class(entry: Entry) -> tuple[str, str]:
    method, owner, *_ = [*entry.name.split(), "", ""]
    # From Python 3.11, unittest prints the method after the class too.
    return method, owner.strip("()").removesuffix(f".{method}").rpartition(".")[2]


class Methods:
    """The collected tests, looked up by method and class, since the keys name no file."""

    def __init__(self, collected: Collected) -> None:
        self._ids = collected.ids
        self._by_method: dict[str, list[tuple[str, int]]] = defaultdict(list)
        self._by_class: dict[str, dict[str, int]] = defaultdict(dict)
        self._names: dict[str, Names] = {}
        for test, name in enumerate(collected.ids):
            *owners, method = name.partition("::")[2].partition("[")[0].split("::")
            if owners:
                self._by_class[owners[-1]][method] = test
                for spelling in {method, _DEVICE_AND_DTYPE.sub("", method)}:
                    self._by_method[spelling].append((owners[-1], test))

    def match(self, entry: Entry) -> Match:
        method, start = _method_and_class(entry)
        found = self._by_method.get(method, []) if start else []
        # Without a name of its own, the match yields to every line of a text file.
        return Match(entry, "", [test for owner, test in found if owner.startswith(start)])

    def file_of_class(self, entry: Entry) -> str | None:
        """A file that defines the very class which the entry names."""
        methods = self._by_class.get(_method_and_class(entry)[1])
        return self._ids[next(iter(methods.values()))].partition("::")[0] if methods else None

    def nearest(self, entry: Entry) -> list[str]:
        method, owner = _method_and_class(entry)
        if owner not in self._names:
            self._names[owner] = Names(self._by_class[owner])
        return [f"{name} (__main__.{owner})" for name in self._names[owner].nearest(method)]

"""Test lists in YAML: blocks of entries, each with a condition on the machine and the stage."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from pytest_muster.selection.entries import MAX_ENTRIES, Entry, parse_entry
from pytest_muster.selection.platforms import Platform
from pytest_muster.util.files import MIB, FileError, read_text

MAX_BYTES = 4 * MIB
MAX_DEPTH = 20
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_BOUNDS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


@dataclass
class Block:
    condition: list[tuple[str, Callable[[str], bool]]]  # each key, and the test of its value
    entries: list[Entry]


def read_yaml_list(file: Path, platform: Platform, notes: list[str]) -> list[Entry]:
    """The entries of the blocks whose conditions hold. Raises FileError."""
    blocks = read_blocks(file)
    values = {key: platform.value(key) for block in blocks for key, _ in block.condition}

    def applies(block: Block) -> bool:
        tests = ((values[key], holds) for key, holds in block.condition)
        return all(value is None or holds(value) for value, holds in tests)

    chosen = list(filter(applies, blocks))
    if values:
        known = ", ".join(f"{key}={'any' if v is None else repr(v)}" for key, v in values.items())
        notes.append(f"{file.name}: {len(chosen)} of {len(blocks)} blocks apply to {known}")
    return [entry for block in chosen for entry in block.entries]


def read_blocks(file: Path) -> list[Block]:
    text = read_text(file, MAX_BYTES)
    try:
        _check_events(file, text)
        # Nodes keep their lines and their text as written, and no object is ever constructed.
        root = yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        # Quoting the line shows the usual culprits, a tab or a non-breaking space.
        source = "".join(text.split("\n")[line - 1 : line])[:80] if line else ""
        raise FileError(file, line, f"is not valid YAML: {error.problem}, in {source!r}") from None
    except yaml.YAMLError as error:
        raise FileError(file, None, f"is not valid YAML: {error}") from None
    return _BlockReader(file).blocks(root) if root else []


def _check_events(file: Path, text: str) -> None:
    depth = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise FileError(file, _line(event), f"is nested over the limit of {MAX_DEPTH} levels")
        if tag := getattr(event, "tag", None):
            raise FileError(file, _line(event), f"a list is plain data, but this has the tag {tag}")


def _line(node: Any) -> int:
    return int(node.start_mark.line) + 1


def _is_empty(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _as_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan  # NaN lies in no range.


class _BlockReader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._values_left = MAX_ENTRIES
        self._characters_left = MAX_BYTES

    def blocks(self, root: yaml.Node) -> list[Block]:
        lists = (node for name, node in self._mapping(root).items() if name != "version")
        return [self._block(block) for node in lists for block in self._sequence(node)]

    def _block(self, node: yaml.Node) -> Block:
        parts = self._mapping(node, ("condition", "tests"))
        if "tests" not in parts:
            raise self._error(node, "this block has no 'tests'")
        kinds = {"ranges": self._range, "wildcards": self._wildcard, "terms": self._term}
        condition = [
            (key, kinds[kind](wanted))
            for kind, keys in self._mapping(parts.get("condition"), kinds).items()
            for key, wanted in self._mapping(keys).items()
        ]
        tests = self._sequence(parts["tests"])
        entries = (parse_entry(self._text(test), self._file, _line(test)) for test in tests)
        return Block(condition, [entry for entry in entries if entry])

    def _range(self, node: yaml.Node) -> Callable[[str], bool]:
        bounds = []
        for name, limit in self._mapping(node, _BOUNDS).items():
            number = _as_number(self._text(limit))
            if math.isnan(number):
                raise self._error(limit, f"expected a number after {name}")
            bounds.append((_BOUNDS[name], number))
        return lambda value: all(holds(_as_number(value), limit) for holds, limit in bounds)

    def _wildcard(self, node: yaml.Node) -> Callable[[str], bool]:
        patterns = self._choices(node)
        return lambda value: any(fnmatchcase(value.lower(), pattern) for pattern in patterns)

    def _term(self, node: yaml.Node) -> Callable[[str], bool]:
        choices = self._choices(node)
        return lambda value: value.lower() in choices

    def _choices(self, node: yaml.Node) -> list[str]:
        nodes = self._sequence(node) if isinstance(node, yaml.SequenceNode) else [node]
        return [self._text(choice).lower() for choice in nodes]

    def _mapping(self, node: yaml.Node | None, keys: Collection[str] = ()) -> dict[str, yaml.Node]:
        if node is None or _is_empty(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"expected keys and values ({', '.join(keys) or 'NAME: ...'})")
        mapping = {}
        for key, value in node.value:
            name = self._text(key).lower()
            if name == "<<":
                raise self._error(key, "merge keys are not supported; write the keys out")
            if keys and name not in keys:
                raise self._error(key, f"unknown key {name!r}; expected {', '.join(keys)}")
            if name in mapping:
                raise self._error(key, f"the key {name!r} appears twice")
            mapping[name] = value
        return mapping

    def _sequence(self, node: yaml.Node) -> list[yaml.Node]:
        if _is_empty(node):
            return []
        if not isinstance(node, yaml.SequenceNode):
            raise self._error(node, "expected a list, each item starting with '- '")
        self._count(node, values=len(node.value))
        return [child for child in node.value if not _is_empty(child)]

    def _text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, "expected text; put quotes around text that holds ': '")
        self._count(node, characters=len(node.value))
        return str(node.value).strip()

    def _count(self, node: yaml.Node, values: int = 0, characters: int = 0) -> None:
        # Aliases let a small file stand for a huge one, so count what is read, not what is stored.
        self._values_left -= values
        self._characters_left -= characters
        if self._values_left < 0 or self._characters_left < 0:
            limits = f"{MAX_ENTRIES:,} items or {MAX_BYTES // MIB} MiB"
            raise self._error(node, f"is over the limit of {limits}, aliases included")

    def _error(self, node: yaml.Node, cause: str) -> FileError:
        return FileError(self._file, _line(node), cause)

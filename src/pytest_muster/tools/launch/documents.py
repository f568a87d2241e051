"""JSON values that know their position in a file, so that an error can name it."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from pytest_muster.util.files import MIB, FileError, parse_json, read_text

_MAX_BYTES = 64 * MIB
_LARGEST_INDEX = 10**9


class _RepeatedKey(NamedTuple):
    """Replaces an object that repeats a key, because `json` would silently keep the last value."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> object:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            return _RepeatedKey(key)
        found[key] = value
    return found


def read(file: Path) -> JsonValue:
    return JsonValue(
        file, "", parse_json(file, read_text(file, _MAX_BYTES), object_pairs_hook=_object)
    )


class JsonValue(NamedTuple):
    file: Path
    position: str
    data: Any

    def error(self, cause: str) -> FileError:
        return FileError(self.file, None, f"{self.position}: {cause}" if self.position else cause)

    def unexpected(self, expected: str) -> FileError:
        kinds = {dict: "an object", _RepeatedKey: "an object", list: "a list"}
        found = kinds.get(type(self.data)) or json.dumps(self.data, ensure_ascii=False)[:60]
        return self.error(f"expected {expected}, found {found}")

    def entries(self) -> dict[str, Any]:
        if isinstance(self.data, _RepeatedKey):
            raise self.error(f'"{self.data.key:.60}" is given twice')
        if not isinstance(self.data, dict):
            raise self.unexpected("an object")
        return self.data

    def field(self, name: str, default: object = None) -> JsonValue:
        """The field is required unless it has a default. A null counts as absent."""
        data = self.entries().get(name)
        if data is None and (data := default) is None:
            raise self.error(f'"{name:.60}" is missing')
        return JsonValue(self.file, f"{self.position}.{name:.60}".removeprefix("."), data)

    def items(self) -> list[JsonValue]:
        if not isinstance(self.data, list):
            raise self.unexpected("a list")
        return [
            JsonValue(self.file, f"{self.position}[{at}]", item)
            for at, item in enumerate(self.data)
        ]

    def amount(self) -> float:
        if type(self.data) in (int, float, str):
            with contextlib.suppress(ValueError, OverflowError):
                if 0 <= (number := float(self.data)) < math.inf:
                    return number
        raise self.unexpected("a number, 0 or more")

    def amounts(self) -> list[float]:
        # A large matrix has too many plain numbers to give each one its position.
        if isinstance(self.data, list) and all(
            type(item) in (int, float) and 0 <= item < 1e300 for item in self.data
        ):
            return list(map(float, self.data))
        return [item.amount() for item in self.items()]

    def whole(self) -> int:
        with contextlib.suppress(FileError):
            if (number := self.amount()).is_integer() and number <= _LARGEST_INDEX:
                return int(number)
        raise self.unexpected("a whole number, 0 or more")

    def text(self) -> str:
        if type(self.data) not in (str, int) or not str(self.data).strip().isprintable():
            raise self.unexpected("text")
        return str(self.data).strip()

    def choice(self, words: Collection[str]) -> str:
        if (word := self.text().upper()) not in words:
            raise self.unexpected(f"one of {', '.join(words)}")
        return word

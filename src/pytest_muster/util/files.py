"""Reads users' text and JSON files within limits, and writes files atomically."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

MIB = 2**20
MAX_LIST_BYTES = 16 * MIB
# pytest looks for these to find a project's root.
PROJECT_FILES = (
    "pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini",
    "setup.cfg", "setup.py",
)  # fmt: skip


class FileError(ValueError):
    """A user's file cannot be used. The text names the file, the line if known, and the cause."""

    def __init__(self, file: Path, line: int | None, cause: str) -> None:
        super().__init__(f"{file}:{line}: {cause}" if line else f"{file}: {cause}")


def read_text(file: Path, max_bytes: int = MAX_LIST_BYTES) -> str:
    """Return the file's text, with every kind of line ending turned into a newline."""
    try:
        with file.open("rb") as stream:
            data = stream.read(max_bytes + 1)
    except OSError as error:
        raise FileError(file, None, f"cannot be read: {error.strerror}") from None
    if len(data) > max_bytes:
        raise FileError(file, None, f"is over the limit of {max_bytes // MIB} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FileError(file, line, "is not UTF-8 text; save it as UTF-8") from None


def parse_json(file: Path, text: str, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        raise FileError(file, error.lineno, f"is not valid JSON: {error.msg}") from None
    except RecursionError:
        raise FileError(file, None, "is nested too deeply") from None
    except ValueError:
        raise FileError(file, None, "holds a number with too many digits") from None


def parse_json_object(file: Path, text: str) -> dict[str, Any]:
    document = parse_json(file, text)
    if not isinstance(document, dict):
        raise FileError(file, 1, "expected a JSON object")
    return document


def key_lines(text: str) -> dict[str, int]:
    """Find the line of each key in valid JSON, which the `json` module does not keep."""
    return {
        json.loads(string[1]): number
        for number, line in enumerate(text.split("\n"), 1)
        for string in re.finditer(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:|\s*$)?', line)
        if string[2] is not None
    }


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """The file appears only when the block succeeds, so no reader sees half of it."""
    if path.exists() and not path.is_file():
        # A pipe or a device must be written to, not replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".muster-{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as stream:
            yield stream
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)

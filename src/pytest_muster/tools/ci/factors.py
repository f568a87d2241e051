"""The table of parallel factors: how many tests of a case fit on one GPU of a model."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_muster.selection.entries import split_words
from pytest_muster.util.files import FileError, read_text

MAX_ROWS = 200_000
_COLUMNS = ("unittest_case_name", "gpu", "parallel_factor")
_HEADER_WITHIN = 20  # lines


class ParallelFactors:
    def __init__(self, file: Path) -> None:
        """Raises FileError."""
        self._factors: dict[tuple[str, ...], int] = {}
        for line, (case, gpu, factor) in _rows(file):
            if (number := _whole_number(factor)) is None:
                raise FileError(file, line, f"parallel_factor is {factor!r}, not a whole number")
            if not (case and gpu):
                raise FileError(file, line, f"{_COLUMNS[bool(case)]} is empty")
            self._factors[_key(case, gpu)] = max(1, number)

    def get(self, case: str, gpu: str) -> int | None:
        return self._factors.get(_key(case, gpu))


def _whole_number(text: str) -> int | None:
    try:
        number = float(text.replace(",", "."))  # A spreadsheet may write 4 as 4,0 or 4.0E+00.
    except ValueError:
        return None
    return int(number) if number.is_integer() and number >= 0 else None


def _key(case: str, gpu: str) -> tuple[str, ...]:
    try:
        words = split_words(case.replace("\N{NO-BREAK SPACE}", " "))
    except ValueError:  # A row need not be a command that could run.
        words = [case]
    return " ".join(gpu.casefold().split()), *words


def _rows(file: Path) -> Iterator[tuple[int, list[str]]]:
    text = read_text(file)
    if text.count("\n") > MAX_ROWS:
        raise FileError(file, None, f"is over the limit of {MAX_ROWS:,} lines")
    stream = io.StringIO(text)
    header_line, delimiter, header = _header(file, stream)
    places = [header.index(column) for column in _COLUMNS]
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [_cell(row[place]) if place < len(row) else "" for place in places]
            if any(cells) and not row[0].startswith("#"):
                yield header_line + reader.line_num, cells
    except csv.Error as error:
        raise FileError(file, header_line + reader.line_num, f"is not CSV: {error}") from None


def _header(file: Path, stream: io.StringIO) -> tuple[int, str, list[str]]:
    """The header's line, the delimiter and the names, read from the start of `stream`."""
    for line in range(1, _HEADER_WITHIN + 1):
        text = stream.readline()
        for delimiter in ",;\t":
            cells = (cell.strip().strip('"').lower() for cell in text.split(delimiter))
            names = ["_".join(cell.replace("-", " ").split()) for cell in cells]
            if all(names.count(column) == 1 for column in _COLUMNS):
                return line, delimiter, names
    raise FileError(file, 1, f"expected a header with each of {', '.join(_COLUMNS)} once")


def _cell(text: str) -> str:
    """Drop the apostrophe that keeps a spreadsheet from taking the text for a formula."""
    return re.sub(r"^'(?=\s*[=+@-])", "", text.strip()).strip()

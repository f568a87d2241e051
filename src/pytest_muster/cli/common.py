"""What the commands share: errors, exit codes and printing."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from pytest_muster.history.location import without_passwords
from pytest_muster.util.text import one_line

# These repeat pytest's exit codes, because importing pytest is slow.
OK, FAILED, USAGE_ERROR = 0, 1, 4


class CommandError(Exception):
    """The command cannot do what was asked. `main` prints the text, without a traceback."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        # argparse repeats the arguments that it does not know.
        sys.exit(fail(without_passwords(message)))


def fail(message: str, code: int = USAGE_ERROR) -> int:
    print(f"error: {one_line(message)}", file=sys.stderr)
    return code


@contextmanager
def writing(path: Path, *, inputs: Iterable[Path]) -> Iterator[None]:
    """Guard a block that writes `path`, which must not be one of the command's inputs."""
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise CommandError(f"{path} is also an input; name another file to write")
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


def show(lines: Iterable[str]) -> None:
    text = "".join(f"{one_line(line)}\n" for line in lines)
    write_out(text.encode(sys.stdout.encoding, "backslashreplace"))


def show_json(value: object) -> None:
    write_out(json.dumps(value, indent=2).encode() + b"\n")


def write_out(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has enough. Python's last flush must not fail either.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Align all columns to the right, except the last, which may have any length."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)][:-1]
    return ["  ".join([*map(str.rjust, row, widths), row[-1]]) for row in cells]


def tally(counts: Mapping[str, int]) -> str:
    words = [f"{count} {name.replace('_', ' ')}" for name, count in counts.items() if count]
    return ", ".join(words) or "no tests"

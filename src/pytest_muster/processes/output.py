"""Output goes to files, where it can be read whatever became of the process that wrote it."""

from __future__ import annotations

import codecs
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

TAIL_BYTES = 64 * 1024


def redirect(descriptor: int, path: str | Path) -> None:
    """Point an open descriptor at another file."""
    opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    if opened != descriptor:
        os.dup2(opened, descriptor, inheritable=descriptor <= 2)
        os.close(opened)


@contextlib.contextmanager
def sent_to(path: str | Path) -> Iterator[None]:
    """Send standard output and standard error to a file for the length of the block."""
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    _flush()
    for stream in saved:
        redirect(stream, path)
    try:
        yield
    finally:
        _flush()
        for stream, copy in saved.items():
            os.dup2(copy, stream)
            os.close(copy)


def _flush() -> None:
    for file in filter(None, (sys.__stdout__, sys.__stderr__)):
        file.flush()


def read_range(path: Path, start: int, end: int) -> bytes:
    """Returns nothing if the file is gone, as a test may have cleared its folder."""
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(max(0, end - start))
    except OSError:
        return b""


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def tail(path: Path, limit: int = TAIL_BYTES) -> str:
    """Returns the last `limit` bytes of a file as text."""
    omitted = max(0, (end := size_of(path)) - limit)
    text = read_range(path, omitted, end).decode(errors="replace")
    return f"[{omitted} earlier bytes omitted]\n{text}" if omitted else text


class Follower:
    """Reads what is appended to a file."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
        self._position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished, self._unfinished_since = "", 0.0

    def read(self) -> str:
        return "".join(self.pieces())

    def pieces(self) -> Iterator[str]:
        """Yield what is there now, in pieces that take little memory."""
        end = os.fstat(self._descriptor).st_size  # A writer that never pauses must not hold us up.
        while self._position < end and (data := os.read(self._descriptor, 1 << 18)):
            self._position += len(data)
            if text := self._decoder.decode(data):
                yield text

    def lines(self, now: float, patience: float) -> Iterator[str]:
        """Like `pieces`, but keep an unfinished line back for up to `patience` seconds."""
        for text in self.pieces():
            lines, end, rest = (self._unfinished + text).rpartition("\n")
            if end or not self._unfinished:
                self._unfinished_since = now
            if not patience or len(rest) > TAIL_BYTES:
                end, rest = end + rest, ""
            self._unfinished = rest
            if end:
                yield lines + end
        if self._unfinished and now - self._unfinished_since >= patience:
            rest, self._unfinished = self._unfinished, ""
            yield rest

    def close(self) -> None:
        os.close(self._descriptor)

"""The file that keeps each test's last pass: its marks, and the snapshot that it passed with."""

from __future__ import annotations

import contextlib
import marshal
import zlib
from collections.abc import Iterable
from pathlib import Path

from pytest_muster.affected import marks
from pytest_muster.affected.marks import Mark
from pytest_muster.affected.snapshot import Snapshot, Status, digest_of
from pytest_muster.history.location import make_folder_for
from pytest_muster.util.files import atomic_write

_FORMAT = b"muster affected 2\n"
_MOST_SNAPSHOTS = 8
_MOST_MARKS = 200_000

Passes = dict[str, int]  # Each test has a bit for each of its marks.


class PassStore:
    """Owns what is stored. A file that is damaged or has another format counts as empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.snapshots: list[tuple[Snapshot, Passes]] = []  # oldest first
        self.places: dict[str, dict[str, int]] = {}  # the bit of each subject's details
        self.failed: set[str] = set()
        self.outputs: set[str] = set()  # files that tests have written
        self.statuses: dict[str, tuple[Status, str]] = {}
        self._sources: dict[str, bytes] = {}  # of Python files, by digest
        self._count = 0
        with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
            self._load(path.read_bytes())

    def _load(self, content: bytes) -> None:
        start = len(_FORMAT) + 4
        if content[:start] != _header(body := content[start:]):
            return
        count, snapshots, *rest = marshal.loads(body)
        if count < _MOST_MARKS:  # The marks of deleted code would otherwise pile up for ever.
            self.places, self.failed, self.outputs, self.statuses, self._sources = rest
            self.snapshots = [(Snapshot(*parts), passes) for parts, passes in snapshots]
            self._count = count

    def save(self) -> None:
        kept = [each for each in self.snapshots if each[1]][-_MOST_SNAPSHOTS:]
        used = {d for each, _ in kept for d in (*each.files.values(), *each.others.values())}
        sources = {digest: text for digest, text in self._sources.items() if digest in used}
        snapshots = [(tuple(snapshot), passes) for snapshot, passes in kept]
        parts = self._count, snapshots, self.places, self.failed, self.outputs, self.statuses
        body = marshal.dumps((*parts, sources), 4)
        make_folder_for(self.path)
        with atomic_write(self.path) as file:
            file.write(_header(body) + body)

    def bits(self, found: Iterable[Mark]) -> int:
        places = []
        for subject, detail in found:
            details = self.places.setdefault(subject, {})
            if detail not in details:
                details[detail], self._count = self._count, self._count + 1
            places.append(details[detail])
        return as_bits(places)

    def source(self, digest: str) -> bytes | None:
        return zlib.decompress(self._sources[digest]) if digest in self._sources else None

    def keep_source(self, path: str, digest: str) -> None:
        """Only a file that changes is ever parsed, which takes its earlier text."""
        is_code = path.endswith(".py") and marks.LOADED in self.places[path]
        if is_code and digest not in self._sources and (text := read_if(path, digest)) is not None:
            self._sources[digest] = zlib.compress(text, 1)


def as_bits(places: Iterable[int]) -> int:
    places = list(places)
    bits = bytearray(max(places, default=0) // 8 + 1)
    for place in places:
        bits[place >> 3] |= 1 << (place & 7)
    return int.from_bytes(bits, "little")


def read_if(path: str, digest: str) -> bytes | None:
    """Returns a file's content if it still has this digest."""
    with contextlib.suppress(OSError):
        if digest.startswith(digest_of(text := Path(path).read_bytes())):
            return text
    return None


def _header(body: bytes) -> bytes:
    return _FORMAT + zlib.crc32(body).to_bytes(4, "little")

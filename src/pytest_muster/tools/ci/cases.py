"""The cases of a job: lines of pytest arguments, with their markers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_muster.history.arguments import arguments_to_show
from pytest_muster.selection.entries import Entry, only_selects, outline, split_words
from pytest_muster.selection.lists import read_list
from pytest_muster.selection.marking import describe, place
from pytest_muster.selection.platforms import Platform
from pytest_muster.util.files import FileError

MINUTE = 60.0


@dataclass(frozen=True)
class Case:
    name: str  # It is shown and stored, so it has no passwords.
    words: Sequence[str] = ()  # what it adds to the job's pytest arguments
    entry: Entry | None = None  # None for the one case of a job that has no cases file
    waive: Entry | None = None  # the waive that names the whole case

    @property
    def marked_by(self) -> Entry | None:
        """The line whose markers all its tests get. Other waives find their tests themselves."""
        return self.waive if self.waive and not only_selects(self.waive) else self.entry

    @property
    def skip_reason(self) -> str | None:
        entries = (each for each in (self.waive, self.entry) if each and "SKIP" in each.markers)
        return next((f"waived at {describe(entry)}" for entry in entries), None)

    @property
    def time_limit(self) -> float | None:
        """In seconds, for the whole case. Zero lifts every limit."""
        entries = (each for each in (self.waive, self.entry) if each and "TIMEOUT" in each.markers)
        return next((MINUTE * int(entry.markers["TIMEOUT"]) for entry in entries), None)


def read_cases(
    file: Path, platform: Platform, waives: Sequence[Entry], notes: list[str]
) -> list[Case]:
    """A case that is listed twice runs once, at its first place. Raises FileError."""
    waived: Mapping[Sequence[str], Entry] = {_words(waive): waive for waive in waives}
    entries = {_words(entry): entry for entry in read_list(file, platform, notes)}
    # Waives that only select tests are checked by each case's pytest.
    unused = [w for words, w in waived.items() if words not in entries and not only_selects(w)]
    if unused:
        notes.append(f"waives that match no case of this job: {', '.join(map(place, unused))}")
    return [
        Case(name, words, entry, waived.get(words))
        for name, (words, entry) in zip(_names(entries.values()), entries.items(), strict=True)
    ]


def _names(entries: Iterable[Entry]) -> Iterator[str]:
    """Lines that differ only in what is hidden get numbers: resuming finds a case by its name."""
    seen: Counter[str] = Counter()
    for entry in entries:
        name = entry.name
        spans = [word.span() for word in re.finditer(r"\S+", outline(name))]
        shown = arguments_to_show(name[start:end] for start, end in spans)
        for (start, end), word in reversed([*zip(spans, shown, strict=True)]):
            name = name[:start] + word + name[end:]
        seen[name] += 1
        yield f"{name} #{seen[name]}" if seen[name] > 1 else name


def _words(entry: Entry) -> Sequence[str]:
    try:
        return tuple(split_words(entry.name))
    except ValueError as error:
        raise FileError(entry.file, entry.line, str(error)) from None

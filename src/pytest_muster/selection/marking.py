"""Gives each test the markers of the entry that names it most closely."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence

import pytest

from pytest_muster.config.ids import bare_id
from pytest_muster.history.records import EXCUSED
from pytest_muster.keys import SUITE_PROPERTIES, UNSTABLE, is_unstable
from pytest_muster.selection.collected import Match
from pytest_muster.selection.entries import VERDICTS, Entry


def most_specific(matches: Iterable[Match]) -> list[Match]:
    """Keep each test only in the match with the longest name, or in the last of equal ones."""
    seen: set[tuple[str, str]] = set()
    taken: set[int] = set()
    decided = []
    for match in sorted(matches, key=lambda match: len(match.name))[::-1]:
        if match.tests and (key := (match.name, match.entry.name)) not in seen:
            seen.add(key)
            tests = [test for test in match.tests if test not in taken]
            taken.update(tests)
            decided.append(Match(match.entry, match.name, tests))
    return decided


def place(entry: Entry) -> str:
    return f"{entry.file.name}:{entry.line}"


def describe(entry: Entry) -> str:
    reasons = [reason for verdict in VERDICTS if (reason := entry.markers.get(verdict))]
    return ", ".join([place(entry), *reasons])


def mark(items: Sequence[pytest.Item], entry: Entry, ignore: Sequence[str] = ()) -> None:
    for marker, value in entry.markers.items():
        if marker in ignore:
            continue
        if marker == "UNSTABLE":
            mark_unstable(items, describe(entry))
            continue
        decorator = _marker(marker, value or f"waived at {place(entry)}")
        for item in items:
            # The marker goes first, so that it wins over one of the same name in the source.
            item.add_marker(decorator, append=False)


def mark_unstable(items: Sequence[pytest.Item], waive: str) -> None:
    for item in items:
        item.stash[UNSTABLE] = waive


def note_excused(session: pytest.Session) -> None:
    """Record which tests cannot fail, so that a run in which they can does not resume this one."""
    excused = [(bare_id(item), "unstable") for item in session.items if is_unstable(item)]
    excused += [
        (bare_id(item), marker.name)
        for item in session.items
        for marker in item.own_markers
        if marker.name in ("skip", "xfail")
    ]
    if excused:
        digest = hashlib.sha256(json.dumps(sorted(excused)).encode()).hexdigest()
        session.config.stash.setdefault(SUITE_PROPERTIES, {})[EXCUSED] = digest


def _marker(marker: str, value: str) -> pytest.MarkDecorator:
    if marker == "TIMEOUT":
        return pytest.mark.timeout(60 * int(value))
    if marker == "ISOLATION":
        return pytest.mark.needs(isolated=True)
    return pytest.mark.skip(reason=value) if marker == "SKIP" else pytest.mark.xfail(reason=value)

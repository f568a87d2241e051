"""Many reports as one. Each suite stays a suite, so the result can be merged and checked again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from pytest_muster.reports.junit import shards
from pytest_muster.reports.junit.cases import (
    VERDICTS,
    add_earlier,
    add_property,
    as_earlier_attempts,
    verdict,
)
from pytest_muster.reports.junit.reading import UnreadableError, read_report
from pytest_muster.reports.junit.suites import Key, Suite, count_verdicts, write_report

Place = tuple[Suite, int]


@dataclass(frozen=True)
class Merged:
    counts: dict[str, int]  # by verdict
    problems: list[str]  # why the result may be incomplete


def merge_reports(files: Sequence[Path], output: Path, *, retry: bool = False) -> Merged:
    """Write all that can be read of `files` to `output`. An OSError is a failure to write."""
    merger = _Merger(retry)
    for file in files:
        merger.add_file(file)
    members = [(merger.shards[suite], suite) for suite in merger.suites if suite in merger.shards]
    shards.drop_repeated_modules(members)
    write_report(merger.suites, output)
    return Merged(count_verdicts(merger.suites), merger.problems + shards.check(members))


class _Merger:
    """Owns the suites read so far, and knows where each test's case is, for retries."""

    def __init__(self, retry: bool) -> None:
        self.suites: list[Suite] = []
        self.shards: dict[Suite, shards.ShardInfo] = {}
        self.problems: list[str] = []
        self._retry = retry
        # This covers only earlier files, since two cases in one file are two tests.
        self._places: dict[Key, list[Place]] = defaultdict(list)
        self._first_suites: dict[shards.ShardInfo, Suite] = {}

    def add_file(self, file: Path) -> None:
        try:
            suites = read_report(file)
        except UnreadableError as error:
            self.problems.append(str(error))
            return
        for suite in suites:
            try:
                if shard := shards.shard_of(suite):
                    self.shards[suite] = shard
            except ValueError as error:
                self.problems.append(f"{file}: {error}")
        if self._retry:
            self._add_retries(suites)
        else:
            self.suites += suites

    def _add_retries(self, suites: list[Suite]) -> None:
        taken: set[Place] = set()
        added: list[Place] = []
        for suite in suites:
            # A shard that was run again is still one shard.
            target = (
                self._first_suites.get(self.shards[suite], suite) if suite in self.shards else suite
            )
            cases, suite.cases, moved = suite.cases, [], 0
            keys = {suite.key(case) for case in cases if case.get("name")}
            candidates = {key: self._earlier_places(suite, key) for key in keys}
            for case in cases:
                free = (p for p in candidates.get(suite.key(case), ()) if p not in taken)
                if place := next(free, None):
                    taken.add(place)
                    owner, position = place
                    moved += owner is not target and verdict(case) != "not_run"
                    owner.cases[position] = _supersede(owner.cases[position], case)
                else:
                    added.append((target, len(target.cases)))
                    target.cases.append(case)
            if target is not suite:
                target.extras += suite.extras
            elif not suite.is_empty() or not cases:
                self.suites.append(suite)
            if suite in self.shards and target is suite:
                shards.note_moved(suite, moved)
        for suite, position in added:
            self._places[suite.key(suite.cases[position])].append((suite, position))
        for suite in suites:
            if suite in self.shards:
                self._first_suites.setdefault(self.shards[suite], suite)

    def _earlier_places(self, suite: Suite, key: Key) -> Iterator[Place]:
        """The worst comes first: of several tests with one name, that one was retried."""
        places = [p for p in self._places.get(key, ()) if not self._are_siblings(suite, p[0])]
        return iter(sorted(places, key=lambda p: VERDICTS.index(verdict(p[0].cases[p[1]]))))

    def _are_siblings(self, one: Suite, other: Suite) -> bool:
        """A test in two shards of one run is an overlap, not a retry."""
        a, b = self.shards.get(one), self.shards.get(other)
        return a is not None and b is not None and a.digest == b.digest and a != b


def _supersede(earlier: Element, later: Element) -> Element:
    if verdict(later) == "not_run":
        earlier, later = later, earlier
    add_earlier(later, as_earlier_attempts(earlier))
    # Surefire has no element for an earlier attempt that did not fail.
    if verdict(earlier) not in ("failed", "error", "not_run", verdict(later)):
        add_property(later, "muster.earlier", verdict(earlier))
    return later

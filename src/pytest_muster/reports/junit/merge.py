"""Merges reports, and checks that each run's shards are present, complete and do not overlap.

Each suite stays a suite, so the result can be merged and checked again.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from pytest_muster.reports.junit.cases import (
    OWN_CLASS,
    VERDICTS,
    add_earlier,
    add_property,
    as_earlier_attempts,
    is_of_module,
    verdict,
)
from pytest_muster.reports.junit.reading import UnreadableError, read_report
from pytest_muster.reports.junit.suites import Key, Suite, count_verdicts, name_of, write_report
from pytest_muster.util.text import first_few

# This property counts a shard's tests that a merge moved to the suites of their earlier attempts.
_MOVED = "muster.shard.moved"


@dataclass(frozen=True)
class ShardInfo:
    digest: str
    index: int
    count: int
    tests: int
    run_tests: int
    prefix: str

    def __str__(self) -> str:
        return f"shard {self.index}/{self.count}"


Member = tuple[ShardInfo, Suite]
Place = tuple[Suite, int]  # a case's suite, and its index there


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
    _drop_repeated_modules(members)
    write_report(merger.suites, output)
    return Merged(count_verdicts(merger.suites), merger.problems + _check_shards(members))


class _Merger:
    """Owns the suites read so far, and knows where each test's case is, for retries."""

    def __init__(self, retry: bool) -> None:
        self.suites: list[Suite] = []
        self.shards: dict[Suite, ShardInfo] = {}
        self.problems: list[str] = []
        self._retry = retry
        # This covers only earlier files, since two cases in one file are two tests.
        self._places: dict[Key, list[Place]] = defaultdict(list)
        self._first_suites: dict[ShardInfo, Suite] = {}

    def add_file(self, file: Path) -> None:
        try:
            suites = read_report(file)
        except UnreadableError as error:
            self.problems.append(str(error))
            return
        for suite in suites:
            try:
                if shard := _shard_of(suite):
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
                _count_moved(suite, moved)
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
    # Only a pass clears a failure, because a skip does not repeat what failed.
    evades = verdict(earlier) in ("failed", "error") and verdict(later) in ("skipped", "xfailed")
    if verdict(later) == "not_run":
        earlier, later = later, earlier
    elif evades:
        add_earlier(earlier, as_earlier_attempts(later))
        return earlier
    add_earlier(later, as_earlier_attempts(earlier))
    # Surefire has no element for an earlier attempt that did not fail.
    if verdict(earlier) not in ("failed", "error", "not_run", verdict(later)):
        add_property(later, "muster.earlier", verdict(earlier))
    return later


def _shard_of(suite: Suite) -> ShardInfo | None:
    """Return the shard that `suite` says it is, if any. Malformed properties raise ValueError."""
    properties = dict(suite.properties)
    if "muster.shard" not in properties:
        return None
    place = re.fullmatch(r"\s*(\d{1,9})/(\d{1,9})\s*", properties["muster.shard"])
    if not place or not 1 <= int(place[1]) <= int(place[2]):
        raise ValueError(f"muster.shard is {properties['muster.shard']!r}, not K/N")
    if not properties.get("muster.run.digest"):
        raise ValueError("muster.run.digest is missing")
    _number(properties, _MOVED, "0")
    sizes = _number(properties, "muster.shard.tests"), _number(properties, "muster.run.tests")
    digest, prefix = properties["muster.run.digest"], properties.get("muster.prefix", "")
    return ShardInfo(digest, int(place[1]), int(place[2]), *sizes, prefix)


def _number(properties: dict[str, str], name: str, default: str = "") -> int:
    text = properties.get(name, default).strip()
    if not text.isdecimal():
        raise ValueError(f"{name} is {text!r}, not a number")
    return int(text)


def _moved(suite: Suite) -> int:
    return int(dict(suite.properties).get(_MOVED, 0))


def _count_moved(suite: Suite, count: int) -> None:
    if count:
        others = [item for item in suite.properties if item[0] != _MOVED]
        suite.properties = [*others, (_MOVED, str(_moved(suite) + count))]


def _drop_repeated_modules(members: Iterable[Member]) -> None:
    """Every shard collects every module, but a module's skip is one result of their run."""
    for run in _runs(members).values():
        seen: set[Key] = set()
        for _, suite in run:
            skips = {
                case: suite.key(case)
                for case in suite.cases
                if is_of_module(case) and verdict(case) == "skipped"
            }
            suite.cases = [case for case in suite.cases if skips.get(case) not in seen]
            seen.update(skips.values())


def _check_shards(members: Iterable[Member]) -> list[str]:
    return [
        f"run {digest[:12]}{stage and f' of {stage}'}: {problem}"
        for (digest, stage), run in _runs(members).items()
        for problem in _check_run(run)
    ]


def _runs(members: Iterable[Member]) -> dict[tuple[str, str], list[Member]]:
    """Group by digest and stage. Stages may run the same tests, each under a prefix of its own."""
    by_prefix = defaultdict(list)
    for shard, suite in members:
        by_prefix[shard.digest, shard.prefix].append((shard, suite))
    runs: dict[tuple[str, str], list[Member]] = defaultdict(list)
    for (digest, prefix), run in by_prefix.items():
        shard = run[0][0]
        # Each shard may instead have its own prefix that ends in its number, as in H100-Nightly-2.
        if shard.count > 1 and all(other.index == shard.index for other, _ in run):
            prefix = re.sub(rf"(?<!\d)0*(?:{shard.index}|{shard.index - 1})(?=\D*$)", "*", prefix)
        runs[digest, prefix] += run
    return runs


def _check_run(members: list[Member]) -> Iterator[str]:
    first = members[0][0]
    if counts := sorted({shard.count for shard, _ in members} - {first.count}):
        yield f"its shards overlap: it was split both {first.count} and {counts[0]} ways"
        return
    sources: dict[int, str] = {}
    owners: dict[Key, ShardInfo] = {}
    for shard, suite in members:
        if shard.index in sources:
            yield f"{shard} overlaps itself: it is in {sources[shard.index]} and in {suite.source}"
            continue
        sources[shard.index] = suite.source
        tests = _tests_with_verdicts(suite)
        if (held := len(tests) + _moved(suite)) < shard.tests:
            yield f"{shard} in {suite.source} lacks tests: {held} of {shard.tests} have a verdict"
        if shared := [key for key in tests if key in owners]:
            yield f"{shard} overlaps {owners[shared[0]]}: {first_few(map(name_of, shared))}"
        owners.update(dict.fromkeys(tests, shard))
    if len(sources) < first.count:
        missing = (f"{k}/{first.count}" for k in range(1, first.count + 1) if k not in sources)
        yield f"missing {first.count - len(sources)} of {first.count} shards: {first_few(missing)}"
    elif (planned := sum({s.index: s.tests for s, _ in members}.values())) != first.run_tests:
        yield f"its shards were given {planned} tests, but it has {first.run_tests}"


def _tests_with_verdicts(suite: Suite) -> list[Key]:
    """Leave out what pytest writes for a module, an interrupt or its own error, in any shard."""
    cases = (case for case in suite.cases if verdict(case) != "not_run" and not is_of_module(case))
    keys = (key for key in map(suite.key, cases) if key[0] != OWN_CLASS)
    return [key for key in keys if all(key) and key != ("pytest", "internal")]

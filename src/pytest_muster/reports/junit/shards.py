"""Checks that the shards of each run are all present and complete, and do not overlap."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pytest_muster.reports.junit.cases import OWN_CLASS, is_of_module, verdict
from pytest_muster.reports.junit.suites import Key, Suite, name_of
from pytest_muster.util.text import first_few

# This property counts a shard's tests that a merge moved to the suites of their earlier attempts.
MOVED = "muster.shard.moved"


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


def shard_of(suite: Suite) -> ShardInfo | None:
    """Return the shard that `suite` says it is, if any. Malformed properties raise ValueError."""
    properties = dict(suite.properties)
    if "muster.shard" not in properties:
        return None
    place = re.fullmatch(r"\s*(\d{1,9})/(\d{1,9})\s*", properties["muster.shard"])
    if not place or not 1 <= int(place[1]) <= int(place[2]):
        raise ValueError(f"muster.shard is {properties['muster.shard']!r}, not K/N")
    if not properties.get("muster.run.digest"):
        raise ValueError("muster.run.digest is missing")
    _number(properties, MOVED, "0")
    sizes = _number(properties, "muster.shard.tests"), _number(properties, "muster.run.tests")
    digest, prefix = properties["muster.run.digest"], properties.get("muster.prefix", "")
    return ShardInfo(digest, int(place[1]), int(place[2]), *sizes, prefix)


def _number(properties: dict[str, str], name: str, default: str = "") -> int:
    text = properties.get(name, default).strip()
    if not text.isdecimal():
        raise ValueError(f"{name} is {text!r}, not a number")
    return int(text)


def moved(suite: Suite) -> int:
    return int(dict(suite.properties).get(MOVED, 0))


def note_moved(suite: Suite, count: int) -> None:
    if count:
        others = [item for item in suite.properties if item[0] != MOVED]
        suite.properties = [*others, (MOVED, str(moved(suite) + count))]


def drop_repeated_modules(members: Iterable[Member]) -> None:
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


def check(members: Iterable[Member]) -> list[str]:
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
        if (held := len(tests) + moved(suite)) < shard.tests:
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

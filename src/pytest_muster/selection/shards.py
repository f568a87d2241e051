"""Splits a run between machines, from nothing but the tests' ids, groups and pinned durations."""

from __future__ import annotations

import hashlib
import heapq
import json
import re
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pytest

from pytest_muster.config.ids import bare_id, xdist_groups

MAX_SHARDS = 10_000
_MAX_EXCHANGES = 200

# A weight in whole milliseconds, which add up alike in any order, and the unit's first test id.
_Unit = tuple[int, str]


class Shard(NamedTuple):
    number: int
    total: int


def parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})\s*/\s*([0-9]{1,9})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
        raise ValueError(f"expected K/N, with K from 1 to N and N at most {MAX_SHARDS:,}")
    return Shard(int(found[1]), int(found[2]))


def take_shard(
    items: Sequence[pytest.Item],
    shard: Shard,
    group: str,
    durations: Mapping[str, float],
    case: str,
) -> tuple[list[pytest.Item], dict[str, str]]:
    """This shard's tests, in their present order, and the properties for its report.

    `case` tells this run from another of the same tests, and has no part in the split.
    """
    leaders = _leaders((bare_id(item), _ties(item, group)) for item in items)
    weights = weigh(leaders, durations)
    units: Counter[str] = Counter()
    for test, leader in leaders.items():
        units[leader] += weights[test]
    mine = split(units, shard.total)[shard.number - 1]
    kept = [item for item in items if leaders[bare_id(item)] in mine]
    run = [(test, leaders[test], weights[test]) for test in sorted(leaders)]
    return kept, {
        "muster.shard": f"{shard.number}/{shard.total}",
        "muster.shard.tests": str(len(kept)),
        "muster.run.tests": str(len(items)),
        "muster.run.digest": hashlib.sha256(json.dumps([case, run]).encode()).hexdigest(),
    }


def _ties(item: pytest.Item, group: str) -> list[str]:
    """Names that the test shares with those it must stay with."""
    ties = [f"group {name}" for name in xdist_groups(item)]
    if group != "test":
        file, _, rest = bare_id(item).partition("::")
        outermost_class, separator, _ = rest.partition("[")[0].partition("::")
        by_class = group == "class" and separator
        ties.append(f"class {file}::{outermost_class}" if by_class else f"file {file}")
    return ties


def _leaders(tests: Iterable[tuple[str, list[str]]]) -> dict[str, str]:
    """For each test, the smallest id among those tied to it, directly or through others."""
    parents: dict[str, str] = {}
    holders: dict[str, str] = {}

    def leader(test: str) -> str:
        while parents[test] != test:
            parents[test] = parents[parents[test]]
            test = parents[test]
        return test

    for test, ties in tests:
        parents.setdefault(test, test)
        for tie in ties:
            first, second = sorted([leader(test), leader(holders.setdefault(tie, test))])
            parents[second] = first
    return {test: leader(test) for test in parents}


def weigh(tests: Iterable[str], durations: Mapping[str, float]) -> dict[str, int]:
    """Milliseconds for each test. One without a duration counts as the mean of the others."""
    tests = list(tests)
    known = {test: max(1, round(1000 * durations[test])) for test in tests if test in durations}
    mean = sum(known.values()) // len(known) if known else 1
    return {test: known.get(test, mean) for test in tests}


def split(weights: Mapping[str, int], count: int) -> list[set[str]]:
    """Deal the heaviest first, each to the lightest shard, then even out what is left."""
    shards: list[list[_Unit]] = [[] for _ in range(count)]
    heap = [(0, index) for index in range(count)]
    for name in sorted(weights, key=lambda name: (-weights[name], name)):
        load, index = heap[0]
        heapq.heapreplace(heap, (load + weights[name], index))
        shards[index].append((weights[name], name))
    shards = [sorted(shard) for shard in shards]
    _even_out(shards)
    return [{name for _, name in shard} for shard in shards]


def _even_out(shards: list[list[_Unit]]) -> None:
    # Dealing alone leaves gaps of a tenth when each shard holds only a few long tests.
    loads = [sum(weight for weight, _ in shard) for shard in shards]
    for _ in range(_MAX_EXCHANGES):
        by_load = sorted(range(len(shards)), key=loads.__getitem__)
        lightest, middle, heaviest = by_load[0], by_load[1:-1], by_load[-1]
        if 100 * (loads[heaviest] - loads[lightest]) <= loads[heaviest]:
            return
        pairs = [(heaviest, other) for other in (lightest, *middle)]
        pairs += [(other, lightest) for other in reversed(middle)]
        for heavy, light in pairs:
            if moved := _exchange(shards[heavy], shards[light], loads[heavy] - loads[light]):
                loads[heavy] -= moved
                loads[light] += moved
                break
        else:
            return


def _exchange(heavy: list[_Unit], light: list[_Unit], gap: int) -> int:
    """Swap the two units that best close the gap, if any narrow it. Returns the weight moved."""
    swaps = []
    for given in heavy if gap > 1 else ():
        ideal = bisect_left(light, (given[0] - gap // 2, ""))
        for taken in light[max(0, ideal - 1) : ideal + 1]:
            if (left := abs(gap - 2 * (given[0] - taken[0]))) < gap:
                swaps.append((left, given, taken))
    if not swaps:
        return 0
    _, given, taken = min(swaps)
    heavy.remove(given)
    light.remove(taken)
    insort(heavy, taken)
    insort(light, given)
    return given[0] - taken[0]

"""Splits a run between machines, using only the tests' ids, groups and pinned durations."""

from __future__ import annotations

import hashlib
import heapq
import json
import re
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_muster.config.ids import bare_id, xdist_groups
from pytest_muster.util.files import MIB, FileError, key_lines, parse_json_object, read_text

MAX_SHARDS = 10_000
_MAX_EXCHANGES = 200
_VERSION = 1  # of the durations file
MAX_DURATIONS_BYTES = 128 * MIB
MAX_SECONDS = 10**9

# A unit is a group of tests: its weight and its first test id. Weights are whole milliseconds, so
# their sum does not depend on the order.
_Unit = tuple[int, str]


class ShardSpec(NamedTuple):
    number: int
    total: int


def parse_shard(text: str) -> ShardSpec:
    found = re.fullmatch(r"([0-9]{1,9})\s*/\s*([0-9]{1,9})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
        raise ValueError(f"expected K/N, with K from 1 to N and N at most {MAX_SHARDS:,}")
    return ShardSpec(int(found[1]), int(found[2]))


def take_shard(
    items: Sequence[pytest.Item],
    shard: ShardSpec,
    group: str,
    durations: Mapping[str, float],
    case: str,
) -> tuple[list[pytest.Item], dict[str, str]]:
    """This shard's tests, in their present order, and the properties for its report.

    `case` distinguishes this run from others of the same tests. It does not affect the split.
    """
    group_ids = _group_ids((bare_id(item), _group_keys(item, group)) for item in items)
    weights = weigh(group_ids, durations)
    units: Counter[str] = Counter()
    for test, group_id in group_ids.items():
        units[group_id] += weights[test]
    mine = split(units, shard.total)[shard.number - 1]
    kept = [item for item in items if group_ids[bare_id(item)] in mine]
    run = [(test, group_ids[test], weights[test]) for test in sorted(group_ids)]
    return kept, {
        "muster.shard": f"{shard.number}/{shard.total}",
        "muster.shard.tests": str(len(kept)),
        "muster.run.tests": str(len(items)),
        "muster.run.digest": hashlib.sha256(json.dumps([case, run]).encode()).hexdigest(),
    }


def _group_keys(item: pytest.Item, group: str) -> list[str]:
    """The keys that a test shares with the tests that must be in the same shard."""
    keys = [f"group {name}" for name in xdist_groups(item)]
    if group != "test":
        file, _, rest = bare_id(item).partition("::")
        outermost_class, separator, _ = rest.partition("[")[0].partition("::")
        by_class = group == "class" and separator
        keys.append(f"class {file}::{outermost_class}" if by_class else f"file {file}")
    return keys


def _group_ids(tests: Iterable[tuple[str, list[str]]]) -> dict[str, str]:
    """For each test, the smallest id among those that share a key with it, even indirectly."""
    parents: dict[str, str] = {}
    holders: dict[str, str] = {}

    def group_id(test: str) -> str:
        while parents[test] != test:
            parents[test] = parents[parents[test]]
            test = parents[test]
        return test

    for test, keys in tests:
        parents.setdefault(test, test)
        for key in keys:
            first, second = sorted([group_id(test), group_id(holders.setdefault(key, test))])
            parents[second] = first
    return {test: group_id(test) for test in parents}


def weigh(tests: Iterable[str], durations: Mapping[str, float]) -> dict[str, int]:
    """Milliseconds for each test. One without a duration counts as the mean of the others."""
    tests = list(tests)
    known = {test: max(1, round(1000 * durations[test])) for test in tests if test in durations}
    mean = sum(known.values()) // len(known) if known else 1
    return {test: known.get(test, mean) for test in tests}


def split(weights: Mapping[str, int], count: int) -> list[set[str]]:
    """Give each unit, heaviest first, to the lightest shard. Then swap units to even them out."""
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
    # Without swaps, shards that hold only a few long tests differ by a tenth.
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


def read_durations(file: Path) -> dict[str, float]:
    """Seconds by test id, from `muster history export` or pytest-split. Raises FileError."""
    text = read_text(file, MAX_DURATIONS_BYTES)
    durations = document = parse_json_object(file, text)

    def error(key: str, cause: str) -> FileError:
        return FileError(file, key_lines(text).get(key), cause)

    if "version" in document or "durations" in document:
        version = document.get("version")
        if isinstance(version, int) and version > _VERSION:
            cause = f"has version {version}, but this pytest-muster reads {_VERSION}; upgrade it"
            raise error("version", cause)
        if version != _VERSION:
            raise error("version", f'expected "version": {_VERSION}')
        if not isinstance(document.get("durations"), dict):
            raise error("durations", 'expected "durations", an object of test ids and seconds')
        durations = document["durations"]
    for test, seconds in durations.items():
        if type(seconds) not in (int, float) or not 0 <= seconds <= MAX_SECONDS:
            raise error(test, f"expected a number of seconds from 0 to {MAX_SECONDS:,} for {test}")
    return durations

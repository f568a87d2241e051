"""Matches the tests that a worker collected for itself to the controller's numbers."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

import pytest

from pytest_muster.config.ids import bare_id
from pytest_muster.protocol.spec import Description, Invocation
from pytest_muster.worker.parameters import GENERATED, describe


def _function(test: str) -> str:
    return test.partition("[")[0]


def _without_addresses(test: str) -> str:
    return re.sub(r"0x[0-9a-f]+", "", test)


def match(
    invocation: Invocation, selected: Sequence[pytest.Item], deselected: Sequence[pytest.Item]
) -> tuple[list[pytest.Item | None], list[str]]:
    """The item for each of the controller's tests, and the selected tests that it lacks."""
    by_id: defaultdict[str, deque[pytest.Item]] = defaultdict(deque)
    for item in *selected, *deselected:
        by_id[bare_id(item)].append(item)
    wanted = [*invocation.tests, *invocation.deselected]
    found = [by_id[test].popleft() if by_id.get(test) else None for test in wanted]

    # Ids made of addresses, times or random numbers differ in each process. Go by position.
    # On another machine, ids may differ in earnest, as when they name its devices.
    kind = _without_addresses if invocation.must_match else _function
    missing: defaultdict[str, list[int]] = defaultdict(list)
    for number, test in enumerate(wanted):
        if found[number] is None:
            missing[kind(test)].append(number)
    taken = set(found)
    spare: defaultdict[str, list[pytest.Item]] = defaultdict(list)
    for item in *selected, *deselected:
        if item not in taken:
            spare[kind(bare_id(item))].append(item)
    for function, numbers in missing.items():
        if len(numbers) == len(spare[function]):
            for number, item in zip(numbers, spare[function], strict=True):
                found[number] = item

    _follow_parameters(wanted, invocation.parameters, found)
    taken = set(found)
    return found[: len(invocation.tests)], [bare_id(item) for item in selected if item not in taken]


def _follow_parameters(
    tests: list[str], wanted: list[Description], found: list[pytest.Item | None]
) -> None:
    """Where an id stands for another object here, swap the items of that test function."""
    numbers = [number for number, item in enumerate(found) if item and wanted[number]]
    ours = dict(zip(numbers, describe(filter(None, map(found.__getitem__, numbers))), strict=True))
    differing: defaultdict[str, list[int]] = defaultdict(list)
    for number in numbers:
        if ours[number] != wanted[number]:
            function = _function(tests[number])
            is_generated = GENERATED in dict(wanted[number])
            differing[function.rpartition("::")[0] if is_generated else function].append(number)
    for group in differing.values():
        keys, our_keys = _keys([wanted[n] for n in group], [ours[n] for n in group])
        if Counter(keys) != Counter(our_keys):
            continue
        moved = [place for place, key in enumerate(keys) if key != our_keys[place]]
        by_key = defaultdict(list)
        for place in reversed(moved):
            by_key[our_keys[place]].append(found[group[place]])
        for place in moved:
            found[group[place]] = by_key[keys[place]].pop()


def _keys(*sides: list[Description]) -> list[list[tuple[object, ...]]]:
    """Each test's features, without those that differ between processes, as random ones do."""
    tables = [
        [{(name, path): value for name, each in test for path, value in each} for test in side]
        for side in sides
    ]
    paths = dict.fromkeys(path for row in tables[0] for path in row)
    columns = {p: [Counter(row.get(p) for row in table) for table in tables] for p in paths}
    steady = [path for path, (theirs, ours) in columns.items() if theirs == ours]
    return [[tuple(map(row.get, steady)) for row in table] for table in tables]

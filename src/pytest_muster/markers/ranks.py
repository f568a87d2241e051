"""The `ranks` marker: one test for each size."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import pytest

from pytest_muster.compat import test_cases
from pytest_muster.markers.aliases import Marker, MarkerAliases

MOST_RANKS = 126  # their sockets travel to the template in one message


def closest(mapping: MarkerAliases, marks: Iterable[pytest.Mark]) -> Marker | None:
    return next((each for each in mapping.translate(marks) if each.name == "ranks"), None)


def check_size(size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, int) or not 1 <= size <= MOST_RANKS:
        raise ValueError(
            f"{size!r} is not a number of ranks; give whole numbers from 1 to {MOST_RANKS}, "
            "as in ranks(2, 4)"
        )
    return size


def sizes(ranks: Marker) -> list[int]:
    flat = [each for arg in ranks.args for each in (arg if _is_list(arg) else [arg])]
    return list(dict.fromkeys(map(check_size, flat)))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def _several_sizes(mapping: MarkerAliases, node: pytest.Item) -> list[int]:
    # A bad size is left for `requests` to report, as the error of this test alone.
    with contextlib.suppress(ValueError):
        if (ranks := closest(mapping, node.iter_markers())) and len(found := sizes(ranks)) > 1:
            return found
    return []


def parametrize(mapping: MarkerAliases, metafunc: pytest.Metafunc) -> None:
    found = _several_sizes(mapping, metafunc.definition)
    if found and not test_cases.is_parametrized(metafunc, "world_size"):
        if "world_size" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world_size")
        # Wide, so that fixtures of any scope can use it.
        metafunc.parametrize("world_size", found, scope="session")


def multiply_unittest_cases(mapping: MarkerAliases, report: pytest.CollectReport) -> None:
    report.result[:] = [
        variant for node in report.result for variant in _variants(mapping, node) or [node]
    ]


def _variants(mapping: MarkerAliases, node: object) -> list[pytest.Item | pytest.Collector]:
    if not (isinstance(node, pytest.Item) and test_cases.is_unittest(node)):
        return []
    return [test_cases.SizedTestCase.of(node, size) for size in _several_sizes(mapping, node)]

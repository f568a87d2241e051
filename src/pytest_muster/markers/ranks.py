"""Reads the `ranks` marker, and makes one test for each of its sizes."""

from __future__ import annotations

import contextlib

import pytest

from pytest_muster import keys
from pytest_muster.compat import pytest_collection
from pytest_muster.frameworks.backends.base import MOST_RANKS
from pytest_muster.markers.parsing import Marker, MarkerAliases


def check_size(size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, int) or not 1 <= size <= MOST_RANKS:
        raise ValueError(
            f"{size!r} is not a number of ranks; give whole numbers from 1 to {MOST_RANKS}, "
            "as in ranks(2, 4)"
        )
    return size


def sizes(ranks: Marker) -> list[int]:
    lists = (arg if isinstance(arg, list | tuple | range) else [arg] for arg in ranks.args)
    return list(dict.fromkeys(check_size(size) for each in lists for size in each))


def _several_sizes(aliases: MarkerAliases, node: pytest.Item) -> list[int]:
    # `Requests` reports a bad size later, as an error of this test alone.
    with contextlib.suppress(ValueError):
        for marker in aliases.translate(node.iter_markers()):
            if marker.name == "ranks":
                return found if len(found := sizes(marker)) > 1 else []
    return []


def parametrize(aliases: MarkerAliases, metafunc: pytest.Metafunc) -> None:
    found = _several_sizes(aliases, metafunc.definition)
    if found and not pytest_collection.is_parametrized(metafunc, "world_size"):
        if "world_size" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world_size")
        # The session scope lets fixtures of any scope use it.
        metafunc.parametrize("world_size", found, scope="session")


def multiply_marked_late(aliases: MarkerAliases, items: list[pytest.Item]) -> None:
    """A marker from a hook, or on a parameter, comes too late for `parametrize`."""
    variants: dict[pytest.Item, list[pytest.Item]] = {}
    for item in items:
        has_size = "world_size" in getattr(getattr(item, "callspec", None), "params", ())
        may_vary = isinstance(item, pytest.Function) and not hasattr(item, "world_size")
        if may_vary and not has_size and (found := _several_sizes(aliases, item)):
            variants[item] = pytest_collection.at_sizes(item, found)
    for item, made in variants.items():
        for variant in made:
            others = [each.nodeid for each in made if each is not variant]
            variant.stash[keys.SIZED_LATE] = item.nodeid, others
    if variants:
        items[0].config.pluginmanager.register(pytest_collection.FailedVariants(variants))
        items[:] = [variant for item in items for variant in variants.get(item, [item])]


def multiply_unittest_cases(aliases: MarkerAliases, report: pytest.CollectReport) -> None:
    report.result[:] = [
        variant for node in report.result for variant in _variants(aliases, node) or [node]
    ]


def _variants(aliases: MarkerAliases, node: object) -> list[pytest.Item | pytest.Collector]:
    if not (isinstance(node, pytest.Item) and pytest_collection.is_unittest(node)):
        return []
    return [
        pytest_collection.SizedTestCase.of(node, size) for size in _several_sizes(aliases, node)
    ]

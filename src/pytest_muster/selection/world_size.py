"""Keeps the tests with ranks that a suite's own hook drops because WORLD_SIZE is not theirs.

Such a hook was written for one run for each size, under a launcher. Here every size runs at once,
and only the ranks have the variable. So the tests are put back, and the ranks' own hook decides.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator

import pytest

from pytest_muster import keys
from pytest_muster.compat import plugins
from pytest_muster.markers.requests import Requests
from pytest_muster.startup import environment

_DROPPED_IN_RANKS = "the suite deselects this test, even with WORLD_SIZE set for it"


@contextlib.contextmanager
def keeping_tests_with_ranks(config: pytest.Config, items: list[pytest.Item]) -> Iterator[None]:
    """The block calls the suite's `pytest_collection_modifyitems` hooks on `items`."""
    is_rank = keys.IN_RANK in config.stash
    is_under_a_launcher = "WORLD_SIZE" in os.environ and not is_rank
    hooks = (
        [] if is_under_a_launcher else plugins.of_others(config, "pytest_collection_modifyitems")
    )
    with contextlib.ExitStack() as undo:
        for hook in hooks:
            undo.callback(setattr, hook, "function", hook.function)
            keeping = functools.partial(_keeping, config, items, _names_it(hook.function), is_rank)
            plugins.around_implementation(hook, keeping)
        yield


def _names_it(function: Callable[..., object]) -> bool:
    """A hook's file may have read the variable as it was imported, where nobody watched."""
    try:
        return "WORLD_SIZE" in inspect.getsource(inspect.getmodule(function) or function)
    except (OSError, TypeError):
        return False


@contextlib.contextmanager
def _keeping(
    config: pytest.Config, items: list[pytest.Item], names_it: bool, is_rank: bool
) -> Iterator[None]:
    before, read = list(items), set[str]()
    with environment.watched(read.add), plugins.holding_back_deselected(config) as deselected:
        yield
        if not (names_it or "WORLD_SIZE" in read):
            return
        left, requests = set(items), Requests(config)
        kept = {item for item in before if item not in left and _has_peers(requests, item)}
        deselected[:] = [item for item in deselected if item not in kept]
    for item in kept if is_rank else ():
        item.add_marker(pytest.mark.skip(reason=_DROPPED_IN_RANKS))
    items += [item for item in before if item in kept]


def _has_peers(requests: Requests, item: pytest.Item) -> bool:
    try:
        return requests.of(item, list(item.iter_markers())).ranks > 1
    except ValueError:  # The test is kept, so that its bad marker is reported.
        return True

"""Keeps the tests with ranks that a suite's own hook drops because WORLD_SIZE is not theirs.

Such a hook was written for one run for each size, under a launcher. Here every size runs at once,
and only the ranks have the variable. So the tests are put back, and the ranks' own hook decides.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import os
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pytest

from pytest_muster import keys
from pytest_muster.compat import plugins
from pytest_muster.markers.requests import Requests
from pytest_muster.startup import environment

_IS_KEEPING = pytest.StashKey[bool]()
_DROPPED_IN_RANKS = "the suite deselects this test, even with WORLD_SIZE set for it"


def keep_tests_with_ranks(config: pytest.Config) -> None:
    """Call this during collection, as often as is convenient."""
    is_rank = keys.IN_RANK in config.stash
    is_under_a_launcher = "WORLD_SIZE" in os.environ and not is_rank
    if _IS_KEEPING in config.stash or is_under_a_launcher:
        return
    config.stash[_IS_KEEPING] = True

    @contextlib.contextmanager
    def around_all_hooks(arguments: Mapping[str, Any]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for hook in plugins.of_others(config, "pytest_collection_modifyitems"):
                undo.callback(setattr, hook, "function", hook.function)
                items, has_read_it = arguments["items"], _read_at_import(hook.function)
                keeping = functools.partial(_keeping, config, items, has_read_it, is_rank)
                plugins.around_implementation(hook, keeping)
            yield

    plugins.around_calls(config.hook.pytest_collection_modifyitems, around_all_hooks)


def _read_at_import(function: Callable[..., object]) -> bool:
    """Nobody watched while the hook's file was imported, so its source has to tell."""
    try:
        source = inspect.getsource(inspect.getmodule(function) or function)
    except (OSError, TypeError):
        return False
    statements = ast.parse(textwrap.dedent(source)).body if "WORLD_SIZE" in source else []
    outside_functions = (each for each in statements if not isinstance(each, ast.FunctionDef))
    return any("WORLD_SIZE" in ast.unparse(each) for each in outside_functions)


@contextlib.contextmanager
def _keeping(
    config: pytest.Config, items: list[pytest.Item], has_read_it: bool, is_rank: bool
) -> Iterator[None]:
    before, read = list(items), set[str]()
    with environment.watched(read.add), plugins.holding_back_deselected(config) as deselected:
        yield
        if not (has_read_it or "WORLD_SIZE" in read):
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

"""What the parts of the plugin leave for each other on pytest's config."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

# On the config: a list has put the tests in order, so the scheduler must keep it.
ORDER_IS_FIXED = pytest.StashKey[bool]()
# On the config: the properties that the JUnit report's test suite gets.
SUITE_PROPERTIES = pytest.StashKey[dict[str, str]]()
# On the config of a case of `muster run`: the arguments as a user would have typed them.
TYPED_ARGUMENTS = pytest.StashKey[list[str]]()
# On an item that got its size after collection: the id that it had, and the other sizes' ids.
SIZED_LATE = pytest.StashKey[tuple[str, list[str]]]()
# On an item whose failure must not fail the run: the reason, and the line that says so.
UNSTABLE = pytest.StashKey[str]()


class RankInfo:
    """This process's place in a gang."""

    def __init__(self, rank: int, world_size: int, shared_folder: Callable[[], Path]) -> None:
        self.rank = rank
        self.world_size = world_size
        self.shared_folder = shared_folder


class InitialState:
    """The state of the process before any conftest file changed it."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self.path = list(sys.path)


INITIAL_STATE = pytest.StashKey[InitialState]()
# What `muster_markers` says, once any test has had to ask.
MARKER_ALIASES = pytest.StashKey[Any]()
RANK_INFO = pytest.StashKey[RankInfo]()
# Set in a worker that collects for itself, and so must not start workers of its own.
IN_WORKER = pytest.StashKey[bool]()
IN_RANK = pytest.StashKey[bool]()
# A session of `muster why` or `muster doctor` leaves the reports of real runs alone.
IS_TRIAL = pytest.StashKey[bool]()
IS_SERVED = pytest.StashKey[bool]()
# The controller's history, and the attribute of a report that holds metrics.
HISTORY = pytest.StashKey[Any]()
METRICS = "muster_metrics"
# Under `muster test`, the `ServedRun` waits in the list until the first config takes it.
SERVED_RUN = pytest.StashKey[Any]()
unclaimed: list[Any] = []
# Under `--muster-affected`: the recorder of a process that runs tests, and each item's turn.
RECORDER = pytest.StashKey[Any]()
TIER = pytest.StashKey[int]()


def is_unstable(item: pytest.Item) -> bool:
    return UNSTABLE in item.stash

"""Keeps the sharing of memory and ports from changing a verdict.

A test that fails or skips beside others that hold memory runs once more, alone. A pass there
clears a failure only with evidence: an allocation error, or a peak that would not have fitted.
The same goes for a test that has found its port in use beside others.
"""

from __future__ import annotations

import functools
import signal
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pytest

from pytest_muster.controller.failures import Reports
from pytest_muster.controller.known_results import KnownResults, without_figures
from pytest_muster.controller.own_processes import remember_collisions
from pytest_muster.controller.running_test import RunningTest
from pytest_muster.frameworks.failures import shortage_in, tells_of_a_busy_port
from pytest_muster.history.recorder import History
from pytest_muster.history.records import FAILURES, Attempt
from pytest_muster.machine.gpus import Gpu
from pytest_muster.machine.room import RAM, SHM, Level, shared_memory

_FAILED_ALONE, _NEEDS_SHM = "failed alone", "needs shared memory"  # keys in the history
_AWAITED = "awaits a run alone"
_NOTABLE = 32 << 20  # A GPU's figures differ by less than this without another process on it.
# Docker gives 64 MB, of which one more allocation can easily take all that is left.
_LITTLE_SHARED_MEMORY = 64 << 20
_NO_LEVEL = Level(0, 0)


class Crowding(NamedTuple):
    """What other tests had left to an attempt. Each figure is the most that it can have had."""

    gpus: tuple[int, ...] = ()  # on its leased GPUs, and then on others that it used
    memory: int | None = None
    shared_memory: Level | None = None
    busy_port: bool = False

    def rules_out(self, alone: RunningTest) -> bool:
        """Returns whether what the test took alone would not have fitted."""
        memory, peaks = alone.peaks()
        if any(peak > room for peak, room in zip(peaks or (), self.gpus, strict=False)):
            return True
        if self.memory is not None and (memory or 0) * len(alone.ranks) > self.memory:
            return True
        # Shared memory has no owner, so the test's own part of it is known only when it is alone.
        then, now = self.shared_memory, alone.least_room.get(SHM, _NO_LEVEL)
        if then is None or not then.is_nearly_full() or now.is_nearly_full():
            return False
        return alone.most_shared_memory - now.free > then.free


class Contention:
    """Owns the tests that await a run alone, and what earlier runs have found in that way."""

    def __init__(self, history: History, describe_code: Callable[[], object]) -> None:
        """What failed alone is known to fail only while `describe_code` gives the same."""
        self._history = history
        self._known = KnownResults(history, _FAILED_ALONE, describe_code)
        self._suspects: dict[str, Crowding] = {}
        self._needs_shared_memory: dict[str, int] = {}
        self._collided: list[str] = []  # They met a busy port, and passed alone.
        self._awaited: dict[str, float] = {}  # when each suspect without a verdict had started

    def suspects(
        self, attempt: Attempt, test: RunningTest, reports: Reports, *, must_fail: bool = False
    ) -> bool:
        """Returns whether sharing may have decided a first attempt, and names it if it has."""
        if attempt.test in self._suspects or not test.had_company:
            return False
        may_have_collided = test.shared and attempt.outcome in FAILURES
        if may_have_collided and any(map(tells_of_a_busy_port, _said(test, reports))):
            self._suspects[attempt.test] = Crowding(busy_port=True)
            self._awaited[attempt.test], attempt.cause = attempt.started, "contention"
            return True
        shortage = _shortage(test, reports) if attempt.outcome != "skipped" else ""
        is_evident = bool(shortage) and _is_borne_out(shortage, test)
        if attempt.outcome == "xfailed" and not (is_evident or must_fail):
            return False
        crowding = _crowding(test, has_failed=attempt.outcome in FAILURES)
        if not (is_evident or crowding != Crowding()):
            return False
        if self._known.has(attempt):
            return False
        if is_evident and shortage == SHM:
            crowding = crowding._replace(shared_memory=test.least_room[SHM])
        self._suspects[attempt.test], self._awaited[attempt.test] = crowding, attempt.started
        attempt.cause = "contention" if is_evident else attempt.cause
        return True

    def suspects_marker(self, attempt: Attempt, test: RunningTest, item: pytest.Item) -> bool:
        """Returns whether a `skipif` that is false here was true as a worker on a GPU collected.

        What other tests held at that moment was never read.
        """
        reasons = (
            without_figures(str(mark.kwargs.get("reason")))
            for mark in item.iter_markers("skipif")
            if mark.args and all(arg is False for arg in mark.args)
        )
        if attempt.test in self._suspects or without_figures(attempt.message) not in reasons:
            return False
        started_gpu = any(state.done and state.done.started_gpu for state in test.ranks)
        if not started_gpu or self._known.has(attempt):
            return False
        self._suspects[attempt.test] = Crowding()
        return True

    def met_a_busy_port(self, test: str) -> bool:
        return test in self._suspects and self._suspects[test].busy_port

    def needs_whole_host(self, test: str) -> bool:
        """Returns whether a suspect may have lacked more than a GPU, which it will get whole."""
        if (crowding := self._suspects.get(test)) is None:
            return False
        return not crowding.gpus or crowding != Crowding(crowding.gpus)

    def resume(self, attempt: Attempt) -> None:
        """Take over what an earlier part of this run knew of a suspect's first attempt."""
        if (stored := self._awaited_before.get(attempt.test)) and stored[0] == attempt.started:
            gpus, memory, shared, *port = stored[1]
            self._suspects[attempt.test] = Crowding(
                tuple(gpus), memory, shared and Level(*shared), any(port)
            )
            self._awaited[attempt.test] = attempt.started

    def explains(self, attempt: Attempt, alone: RunningTest) -> bool:
        """Returns whether a suspect's run alone shows that the memory had been too little."""
        crowding = self._suspects.get(attempt.test)
        return crowding is not None and crowding.rules_out(alone)

    def note_verdict(self, attempt: Attempt, *, was_contention: bool) -> None:
        if (crowding := self._suspects.get(attempt.test)) is None:
            return
        self._awaited.pop(attempt.test, None)
        if was_contention and crowding.shared_memory:
            self._needs_shared_memory[attempt.test] = crowding.shared_memory.total
        if was_contention and crowding.busy_port:
            self._collided.append(attempt.test)
        self._known.note(attempt)

    def remember(self) -> None:
        history = self._history
        self._known.remember()
        if self._needs_shared_memory:
            earlier = history.recall(_NEEDS_SHM) or {}
            history.remember(_NEEDS_SHM, earlier | self._needs_shared_memory)
        if self._collided:
            remember_collisions(history, self._collided)
        if self._awaited:
            awaited = {test: (at, self._suspects[test]) for test, at in self._awaited.items()}
            history.remember(_AWAITED, awaited)

    @functools.cached_property
    def _awaited_before(self) -> dict[str, Any]:
        return self._history.recall(_AWAITED) or {}


def short_of_shared_memory(history: History) -> set[str]:
    """Returns the tests that could not share a `/dev/shm` as small as this one in earlier runs."""
    total = shared_memory().total
    return {test for test, size in (history.recall(_NEEDS_SHM) or {}).items() if total <= size}


def is_skipped_anyway(item: pytest.Item) -> bool:
    """The controller collected before any test held memory, so its markers are not in doubt."""
    owners = getattr(item, "cls", None), getattr(item, "function", None)
    return any(getattr(owner, "__unittest_skip__", False) for owner in owners) or any(
        mark.name == "skip" or (mark.name == "skipif" and any(arg is True for arg in mark.args))
        for mark in item.iter_markers()
    )


def has_strict_xfail(item: pytest.Item) -> bool:
    """Such a test fails the run if it passes, so a failure that sharing caused would hide that."""
    config = item.config
    by_default = config.getini("xfail_strict")
    if by_default is None:  # From pytest 9 on, `strict` then decides.
        by_default = config.getini("strict")
    return any(mark.kwargs.get("strict", by_default) for mark in item.iter_markers("xfail"))


def _shortage(test: RunningTest, reports: Reports) -> str:
    """Returns the kind of memory that an allocation failed to get, in any process of the test."""
    if test.out_of_memory_kill:
        return RAM
    if any(state.exit_code == -signal.SIGBUS for state in test.ranks):
        return SHM  # A page of a full tmpfs was touched.
    raised = (state.done.ran_out_of for state in test.ranks if state.done)
    return next(filter(None, raised), "") or next(
        filter(None, map(shortage_in, _texts(test, reports))), ""
    )


def _texts(test: RunningTest, reports: Reports) -> Iterator[str]:
    """Tracebacks are left out, because they quote the test's source."""
    yield from (state.output for state in test.ranks)
    yield from (text for _, text in reports[-1].sections)
    yield from (each.longrepr for each in reports if each.failed and isinstance(each.longrepr, str))


def _said(test: RunningTest, reports: Reports) -> Iterator[str]:
    """Returns the output and the messages of the exceptions, with those that led to them."""
    yield from _texts(test, reports)
    for report in (each for state in test.ranks for each in state.reports if each.failed):
        crashes = [crash for _, crash, _ in getattr(report.longrepr, "chain", ())]
        for crash in getattr(report.longrepr, "reprcrash", None), *crashes:
            yield getattr(crash, "message", "")


def _is_borne_out(shortage: str, test: RunningTest) -> bool:
    """Code says "out of memory" for reasons of its own, so the machine's figures must agree."""
    room = test.least_room
    if shortage == SHM:
        return room.get(SHM, _NO_LEVEL).is_busy()
    if shortage == RAM:
        requested = max((state.done.requested for state in test.ranks if state.done), default=0)
        ram = room.get(RAM, _NO_LEVEL)
        is_short = ram.is_nearly_full() or ram.free < min(requested, ram.total)
        return test.out_of_memory_kill or is_short
    # A process that has aborted, as C++ does when it finds no memory, has read no figures.
    has_aborted = any(state.exit_code == -signal.SIGABRT for state in test.ranks)
    if any(gpu.exclusive or has_aborted for gpu in test.gpus):
        return True
    has_raised = any(state.done and state.done.ran_out_of for state in test.ranks)
    is_measured = all(state.done and state.done.own_gpu_memory is not None for state in test.ranks)
    is_shared = any(_is_shared(gpu, test) for gpu in test.gpus[: test.leased_gpus])
    if has_raised and is_shared and is_measured:
        return True  # The others may have given most of it back since.
    if is_measured and not has_raised and not any(_is_shared(gpu, test) for gpu in test.gpus):
        return False  # A test may print such words and go on, with the card to itself.
    return any(room.get(gpu.uuid, _NO_LEVEL).is_busy() for gpu in test.gpus)


def _is_shared(gpu: Gpu, test: RunningTest) -> bool:
    """Returns whether other tests were seen to hold memory on the GPU."""
    if (least := test.least_room.get(gpu.uuid)) is None:
        return False
    if gpu.free - least.free - (test.peaks_by_gpu() or {}).get(gpu.uuid, 0) > _NOTABLE:
        return True
    # The test may have given its own memory back by the time that it failed.
    dones = [state.done for state in test.ranks if state.done and state.done.room]
    own = sum((done.own_gpu_memory or {}).get(gpu.uuid, 0) for done in dones)
    levels = ((done.room or {}).get(gpu.uuid) for done in dones if done.own_gpu_memory is not None)
    return any(gpu.free - level.free - own > _NOTABLE for level in levels if level)


def _crowding(test: RunningTest, *, has_failed: bool) -> Crowding:
    crowding, room = Crowding(_room_on_gpus(test)), test.least_room
    if has_failed and (ram := room.get(RAM, _NO_LEVEL)).is_nearly_full():
        crowding = crowding._replace(memory=ram.free + (test.peaks()[0] or 0) * len(test.ranks))
    shared = room.get(SHM, _NO_LEVEL)
    is_little = shared.is_busy() and shared.free < _LITTLE_SHARED_MEMORY
    if has_failed and (shared.is_nearly_full() or is_little):
        crowding = crowding._replace(shared_memory=shared)
    return crowding


def _room_on_gpus(test: RunningTest) -> tuple[int, ...]:
    """Returns nothing unless the test has started a GPU on which others held memory."""
    own = test.peaks_by_gpu()
    if own == {} and not any(state.done and state.done.started_gpu for state in test.ranks):
        return ()
    rooms: list[tuple[bool, int]] = []
    is_shared = False
    for place, gpu in enumerate(test.gpus):
        is_leased, level = place < test.leased_gpus, test.least_room.get(gpu.uuid)
        if level and (is_leased or gpu.uuid in (own or ())):
            free = level.free + (own or {}).get(gpu.uuid, 0)
            is_shared |= _is_shared(gpu, test)
            # Without the test's own figure, nothing shows that it had less than the whole.
            rooms.append((not is_leased, gpu.total if own is None else free))
    return tuple(room for _, room in sorted(rooms)) if is_shared else ()

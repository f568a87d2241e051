"""Times what a test's own code does not account for: its fixtures, and its child processes."""

from __future__ import annotations

import resource
from collections.abc import Generator
from typing import Any

import pytest

from pytest_muster.history.records import PYTESTS_OWN_TIME, FixtureStep
from pytest_muster.util.clock import monotonic

_MOST_STEPS = 8  # for one test


class PhaseTimer:
    """This plugin owns the running test's timings until a message takes them."""

    def __init__(self) -> None:
        self._steps: list[FixtureStep] = []
        self._phase = ""
        self._nested = 0.0  # A fixture's setup may ask for another, whose time is not its own.
        self._teardowns: dict[object, float] = {}  # when each began
        self._child_cpu = self._cpu_before_call = 0.0

    def enter_phase(self, phase: str) -> None:
        if phase == "call":
            self._cpu_before_call = _cpu_of_ended_children()
        elif self._phase == "call":
            self._child_cpu += _cpu_of_ended_children() - self._cpu_before_call
        self._phase = phase

    def take_steps(self) -> tuple[FixtureStep, ...]:
        steps, self._steps, self._phase = self._steps, [], ""
        return tuple(sorted(steps, key=lambda step: -step.seconds)[:_MOST_STEPS]) if steps else ()

    def take_child_cpu(self) -> float:
        """Returns the CPU time of the processes that ended in the test's call, if it is notable."""
        seconds, self._child_cpu = self._child_cpu, 0.0
        return seconds if seconds > PYTESTS_OWN_TIME else 0.0

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        began, outer, self._nested = monotonic(), self._nested, 0.0
        try:
            return (yield)
        finally:
            seconds = monotonic() - began
            self._note(fixturedef, seconds - self._nested, is_teardown=False)
            self._nested = outer + seconds
            # The last finalizer to be added runs first.
            fixturedef.addfinalizer(lambda: self._teardowns.setdefault(fixturedef, monotonic()))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if (began := self._teardowns.pop(fixturedef, None)) is not None:
            self._note(fixturedef, monotonic() - began, is_teardown=True)

    def _note(self, fixture: pytest.FixtureDef[Any], seconds: float, *, is_teardown: bool) -> None:
        if seconds > PYTESTS_OWN_TIME:
            name, in_setup = str(fixture.argname), self._phase == "setup"
            self._steps.append(
                FixtureStep(name, fixture.scope, round(seconds, 4), is_teardown, in_setup)
            )


def _cpu_of_ended_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime

"""Whoever the engine's results are for."""

from __future__ import annotations

from typing import Protocol

from pytest_muster.compat import xdist
from pytest_muster.controller.reports import Sections
from pytest_muster.controller.running_test import RunningTest
from pytest_muster.history.records import UsageSample
from pytest_muster.protocol.spec import StartRecipe
from pytest_muster.scheduling.model import Task


class Audience(Protocol):
    def test_began(self, execution: RunningTest) -> None: ...
    def test_ended(
        self, execution: RunningTest, views: list[xdist.NodeStub], recipe: StartRecipe
    ) -> None: ...
    def test_failed_to_start(self, test: int, reason: str) -> None: ...
    def test_lost(self, task: Task, node: str, others_left: int) -> Task | None:
        """The node has died, and the test may be the cause. Returns its repeat, if it gets one."""

    def worker_failed(
        self, name: str, headline: str, evidence: Sections, *, after_test: bool = False
    ) -> None: ...
    def worker_said(self, message: object) -> None: ...
    def show_output(self, text: str) -> None: ...
    def say(self, text: str) -> None: ...
    def measured(self, reading: UsageSample) -> None: ...
    def tick(self, now: float, running: list[RunningTest]) -> None: ...

"""Drives a gang's supervisor on a fake clock, without any process."""

import math

import pytest

from pytest_muster.compat.timeouts import Limit
from pytest_muster.controller.gang import AttemptEnded, GangSupervisor, TimeLimits
from pytest_muster.controller.verdict import judge
from pytest_muster.frameworks.backends.base import SyncState
from pytest_muster.protocol import messages
from pytest_muster.scheduling.model import Shape, TimePassed

LIMITS = TimeLimits(start=120, load=20)


def report(when, outcome="passed"):
    return {"when": when, "outcome": outcome}


def done(**fields):
    return messages.Done([report("teardown")], **{"sync_state": SyncState(), **fields})


class FakeGang:
    def __init__(self, ranks=1, timeout=math.inf, call_only=False):
        shape = Shape(ranks, "gloo" if ranks > 1 else "")
        self.supervisor = GangSupervisor(0, shape, [Limit(timeout, call_only)] * 2, LIMITS, 0.0)
        self.ranks = range(ranks)
        self.now = 0.0
        self.log = []  # each output with its time

    @property
    def state(self):
        return self.supervisor.state

    def handle(self, event, rank=0):
        outputs = self.supervisor.handle(event, self.now, rank)
        self.log += [(self.now, output) for output in outputs]
        return outputs

    def from_all(self, event):
        return [output for rank in self.ranks for output in self.handle(event, rank)]

    def wait(self, seconds):
        """Let time pass, and return the outputs of the deadlines that it crosses."""
        end, outputs = self.now + seconds, []
        while self.supervisor.deadline <= end:
            # A deadline of "at once" is met at the dispatcher's next turn.
            self.now = max(self.supervisor.deadline, self.now + 0.001)
            outputs += self.handle(TimePassed(self.now))
        self.now = max(self.now, end)
        return outputs

    def in_call(self, test=0):
        """Take every rank from its start into the call of a test."""
        self.from_all(messages.Ready([]))
        self.from_all(messages.Phase(test, "setup", []))
        self.from_all(messages.Phase(test, "call", [report("setup")]))
        return self

    def times_of(self, kind):
        return [round(at, 2) for at, output in self.log if output == kind or type(output) is kind]

    def ended(self):
        (attempt,) = (output for _, output in self.log if isinstance(output, AttemptEnded))
        return attempt

    def verdict(self, item):
        """The cause, and the first line of the failure or None, that the attempt is given."""
        test = self.ended().test
        for state in test.ranks:
            state.reports = [
                pytest.TestReport(
                    item.nodeid, item.location, {}, data["outcome"],
                    f"error in {state.rank}" if data["outcome"] == "failed" else None, data["when"],
                )
                for data in state.report_data
            ]  # fmt: skip
        reports, cause = judge(item, test)
        failure = next((each.longreprtext for each in reports if each.failed), None)
        return cause, failure and failure.splitlines()[0]

"""Describes a gang's exit, where no test's verdict explains it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pytest

from pytest_muster.controller.failures import last_lines, tidy_stacks
from pytest_muster.controller.gang import GangSupervisor
from pytest_muster.processes.tree import describe_exit
from pytest_muster.protocol.messages import OtherTests
from pytest_muster.protocol.spec import ForkFailure
from pytest_muster.scheduling.model import Retained
from pytest_muster.util.sizes import format_size

_TESTS_SHOWN = 10


class WorkerExit(NamedTuple):
    headline: str
    evidence: list[tuple[str, str]]
    is_harmless: bool = False
    rank: int = 0  # the first to exit
    is_usage_error: bool = False  # pytest exits so for a conftest file that does not load, too.

    @property
    def text(self) -> str:
        return "\n".join([self.headline, *(text for _, text in self.evidence)])


def worker_title(name: str, nodes: str) -> str:
    return f"worker {name} on {nodes}" if nodes else f"worker {name}"


def describe(gang: GangSupervisor, title: str, items: Sequence[pytest.Item]) -> WorkerExit | None:
    """Returns None for an orderly exit."""
    if gang.exit_is_explained:
        return None
    codes = gang.exit_codes
    failed = (rank for rank in codes if codes[rank] or rank not in gang.finished)
    rank = next(failed, None if codes else 0)
    after = "" if gang.last_test is None else f", after {items[gang.last_test].nodeid}"
    if errors := [each.error for each in gang.finished.values() if each.error]:
        return WorkerExit(f"{title} failed to end its session{after}", [("error", errors[0])])
    if rank is None:
        return None
    who = f"rank {rank} of {title}" if gang.size > 1 else title
    evidence = [("stacks", tidy_stacks(gang.evidence[rank].stacks))]
    if gang.overdue == "exit" and len(gang.finished) == gang.size:
        causes = gang.finished[rank].threads or ["an exit handler"]
        headline = f"{who} was killed at its exit: it still waited for {' and '.join(causes)}"
        return WorkerExit(headline, evidence, is_harmless=True)
    evidence.append(("last output", last_lines(gang.evidence[rank].output)))
    when = "at shutdown" if gang.is_retiring or gang.finished else "between tests"
    how = "hung" if gang.overdue or rank not in codes else describe_exit(codes[rank])
    headline = f"{who} {how} {when if gang.is_ready else 'while starting'}{after}"
    is_usage_error = codes.get(rank) == pytest.ExitCode.USAGE_ERROR
    return WorkerExit(headline, evidence, rank=rank, is_usage_error=is_usage_error)


def retirement(title: str, retained: Retained, last_test: pytest.Item) -> str:
    amount = f"{format_size(retained.memory)} of RAM"
    if retained.surplus_gpu_memory:
        amount = f"{format_size(retained.gpu_memory)} on a GPU, its child processes included"
    return f"replaced {title}: after {last_test.nodeid} it still held {amount}"


def never_forked(node: str, failure: ForkFailure) -> WorkerExit:
    headline = f"the process that starts workers{f' on {node}' if node else ''} has failed"
    return WorkerExit(headline, [("output", failure.log)])


def other_tests(node: str, found: OtherTests) -> WorkerExit:
    lines = []
    for tests, verb in (found.missing, "lacks"), (found.unexpected, "also has"):
        if tests:
            lines.append(f"it {verb} {len(tests)}:")
            lines += [f"  {test}" for test in tests[:_TESTS_SHOWN]]
            lines += ["  ..."] * (len(tests) > _TESTS_SHOWN)
    if found.missing:
        lines.append("hint: a shipped tree lacks the files that .gitignore and .rayignore name")
    evidence = [("tests", "\n".join(lines)), ("its collection errors", found.errors)]
    return WorkerExit(f"node {node} collects other tests than this machine does", evidence)

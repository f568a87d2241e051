"""What to make of a gang's end, where no test's verdict explains it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pytest

from pytest_muster.controller.evidence import last_lines, tidy_stacks
from pytest_muster.controller.gang import Crew
from pytest_muster.controller.posts import Post
from pytest_muster.processes.tree import describe_exit
from pytest_muster.protocol.messages import OtherTests
from pytest_muster.protocol.spec import ForkFailure
from pytest_muster.util.sizes import format_size

_TESTS_SHOWN = 10


class WorkerExit(NamedTuple):
    headline: str
    evidence: list[tuple[str, str]]
    is_harmless: bool = False
    rank: int = 0  # the first to go
    is_usage_error: bool = False  # pytest's word for a conftest file that does not load, too

    @property
    def text(self) -> str:
        return "\n".join([self.headline, *(text for _, text in self.evidence)])


def describe(crew: Crew, items: Sequence[pytest.Item]) -> WorkerExit | None:
    """None for an orderly end."""
    if crew.troubled:
        return None
    codes = crew.exit_codes
    unwell = (rank for rank in codes if codes[rank] or rank not in crew.finished)
    rank = next(unwell, None if codes else 0)
    after = "" if crew.last_test is None else f", after {items[crew.last_test].nodeid}"
    if errors := [each.error for each in crew.finished.values() if each.error]:
        return WorkerExit(f"{crew.title} failed to end its session{after}", [("error", errors[0])])
    if rank is None:
        return None
    who = f"rank {rank} of {crew.title}" if crew.size > 1 else crew.title
    evidence = [("stacks", tidy_stacks(crew.remains[rank].stacks))]
    if crew.overdue == "exit" and len(crew.finished) == crew.size:
        causes = crew.finished[rank].threads or ["an exit handler"]
        headline = f"{who} was killed at its exit: it still waited for {' and '.join(causes)}"
        return WorkerExit(headline, evidence, is_harmless=True)
    evidence.append(("last output", last_lines(crew.remains[rank].output)))
    when = "at shutdown" if crew.told_to_finish or crew.finished else "between tests"
    deed = "hung" if crew.overdue or rank not in codes else describe_exit(codes[rank])
    headline = f"{who} {deed} {when if crew.is_ready else 'while starting'}{after}"
    is_usage_error = codes.get(rank) == pytest.ExitCode.USAGE_ERROR
    return WorkerExit(headline, evidence, rank=rank, is_usage_error=is_usage_error)


def retirement(post: Post, items: Sequence[pytest.Item]) -> str:
    held, test = post.total_held(), post.crew.last_test
    assert test is not None
    amount = f"{format_size(held.memory)} of RAM"
    if held.surplus_gpu_memory:
        amount = f"{format_size(held.gpu_memory)} on a GPU, its child processes included"
    return f"replaced {post.crew.title}: after {items[test].nodeid} it still held {amount}"


def never_forked(node: str, fault: ForkFailure) -> WorkerExit:
    where = f" on {node}" if node else ""
    return WorkerExit(f"the process that starts workers{where} has failed", [("output", fault.log)])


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

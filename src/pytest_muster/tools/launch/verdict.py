"""Whether an attempt failed, and the text that says why."""

from __future__ import annotations

import signal

from pytest_muster.processes.tree import describe_exit
from pytest_muster.tools.launch.attempt import Attempt
from pytest_muster.tools.launch.logs import Log
from pytest_muster.tools.launch.request import Request
from pytest_muster.util.text import name_ranks

_MOST_LOGS = 8


def explain(attempt: Attempt, request: Request, starter_log: Log) -> str | None:
    """None only if every rank is known to have exited with status 0.

    `starter_log` is that of whatever started the ranks.
    """
    silent = [number for number, rank in attempt.ranks.items() if rank.exit_code is None]
    if (culprit := attempt.culprit) is not None:
        headline, shown = _fate(attempt, culprit), [culprit]
        if attempt.stopped:
            headline += f"; stopped {name_ranks(attempt.stopped)}"
    elif attempt.timed_out:
        headline, shown = f"timed out after {request.timeout:g} s", attempt.stopped
        if shown:
            headline += f"; stopped {name_ranks(shown)}"
    elif attempt.launcher_code:
        headline, shown = f"{request.launcher} {describe_exit(attempt.launcher_code)}", silent
    elif silent:
        headline, shown = f"no exit status came from {name_ranks(silent)}", silent
    else:
        return None
    sections = {f"rank {rank}": attempt.logs[rank].last_lines() for rank in shown[:_MOST_LOGS]}
    if culprit is None:
        sections[request.launcher or "the launcher"] = starter_log.last_lines()
    evidence = [f"--- last lines of {who} ---\n{text}" for who, text in sections.items() if text]
    return "\n".join([headline, *evidence, f"logs: {request.log_dir.absolute()}"])


def _fate(attempt: Attempt, number: int) -> str:
    rank = attempt.ranks[number]
    who = f"rank {number}" if rank.gpu is None else f"rank {number} (GPU {rank.gpu})"
    if number not in attempt.raised:
        return f"{who} {describe_exit(rank.exit_code or 0)}"
    error = attempt.raised[number].splitlines()[0].removesuffix(": ")[:200]
    if rank.exit_code in (None, -signal.SIGKILL):
        return f"{who} raised {error}, and was killed before it had exited"
    return f"{who} raised {error}, and {describe_exit(rank.exit_code or 0)}"

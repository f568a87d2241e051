"""Which tests came before a given one, in the last run and in collection order."""

from __future__ import annotations

from pytest_muster.history.records import Run
from pytest_muster.history.store import runs
from pytest_muster.history.store.database import Database

_RUNS_SEARCHED = 20


def last_run_of(db: Database, test: str) -> Run | None:
    """The newest run in which the test failed, else the newest in which it ran.

    People try a failing test by itself before they ask why, and that run has no earlier tests.
    """
    newest = None
    for number in runs.newest_ids(db)[:_RUNS_SEARCHED]:
        if test in runs.read(db, number, with_attempts=False).tests:
            run = runs.read(db, number)
            outcomes = {attempt.outcome for attempt in run.attempts if attempt.test == test}
            if outcomes & {"failed", "error"}:
                return run
            newest = newest or (run if outcomes else None)
    return newest


def earlier_in(run: Run, test: str) -> list[str]:
    """What its worker had run before the test's first attempt, since that worker last crashed."""
    attempts = sorted(run.attempts, key=lambda attempt: attempt.started)
    own = next(attempt for attempt in attempts if attempt.test == test)
    earlier: dict[str, None] = {}
    for attempt in attempts:
        if attempt is own:
            break
        if attempt.worker != own.worker:
            continue
        if attempt.cause in ("crash", "cuda-error"):
            earlier.clear()
        elif attempt.cause != "timeout":
            earlier[attempt.test] = None
    return list(earlier)

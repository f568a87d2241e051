"""Takes what concerns no single test into the controller's history."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from pytest_muster import keys
from pytest_muster.history.records import RunNote


def record_notes(config: pytest.Config, findings: Iterable[RunNote]) -> None:
    """This does nothing in a worker, or in a run without a controller."""
    if keys.HISTORY in config.stash and not hasattr(config, "workerinput"):
        config.stash[keys.HISTORY].record_notes(findings)


def at_exit(session: pytest.Session, use: Callable[[int], None]) -> None:
    """Call `use` with the exit code, once no plugin can change it or raise an exception."""
    handled = sys.exc_info()[1]  # Whoever called pytest may be handling one.

    def conclude() -> None:
        error = sys.exc_info()[1]
        if error is None or error is handled:
            use(int(session.exitstatus))
        elif isinstance(error, SystemExit) and isinstance(error.code, int | None):
            use(error.code or 0)
        else:
            use(1)

    session.config.add_cleanup(conclude)


class Errors:
    """This plugin records errors of collection, of workers, and of plugins after the run."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            kind: Any = "aftermath" if getattr(report, "is_after_test", False) else "error"
            error = RunNote(kind, report.nodeid or "collection", report.longreprtext)
            record_notes(self._config, [error])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not hasattr(self._config, "workerinput"):
            at_exit(session, self._config.stash[keys.HISTORY].correct_exit_code)

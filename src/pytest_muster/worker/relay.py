"""Gathers what pytest reports inside a worker, for the controller to publish."""

from __future__ import annotations

import builtins
import warnings
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_muster.compat import serialization
from pytest_muster.protocol.messages import Phase, Recorded, Warned
from pytest_muster.worker.connection import Connection


class ReportBuffer:
    def __init__(self, config: pytest.Config, connection: Connection) -> None:
        self.has_failures = False
        self._config = config
        self._connection = connection
        self._reports: list[dict[str, Any]] = []
        self._first: dict[str, Any] | None = None  # of the running test
        self._warnings: list[Warned] = []
        self._subtest_failed = False

    def begin_test(self) -> None:
        self._first = None

    def take_reports(self) -> list[dict[str, Any]]:
        reports, self._reports = self._reports, []
        return reports

    def take_warnings(self) -> list[Warned]:
        found, self._warnings = self._warnings, []
        return found

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config = self._config
        self.has_failures |= report.failed
        if self._subtest_failed:
            # This is where pytest fails a test for its subtests, by a count that only we have.
            config.hook.pytest_report_teststatus(report=report, config=config)
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        self._reports.append(serialization.abridge(data, self._first))
        self._first = self._first or data
        if (
            report.failed
            and type(report) is not pytest.TestReport
            and self._connection.test is not None
        ):
            self._subtest_failed = True
            self._connection.send(
                Phase(self._connection.test, "call", self.take_reports())
            )  # before any crash

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        kind = warning_message.category
        bases = (base for base in kind.__mro__ if base.__module__ == builtins.__name__)
        built_in = next((base for base in bases if issubclass(base, Warning)), Warning)
        self._warnings.append(
            Warned(
                _text(warning_message.message),
                (str(kind.__module__), kind.__name__, built_in.__name__), warning_message.filename,
                warning_message.lineno, when, nodeid,
            )
        )  # fmt: skip


def _text(warning: object) -> str:
    try:
        return str(warning)
    except Exception:  # Its `__str__` is the suite's.
        return object.__repr__(warning)


class JunitStandIn:
    """Takes the calls that pytest's fixtures make on the writer of the JUnit file."""

    def __init__(self, config: pytest.Config, connection: Connection) -> None:
        self.family = config.getini("junit_family")
        self._connection = connection

    def add_global_property(self, name: str, value: object) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name parameter needs to be a string, but {type(name).__name__} given")
        self._connection.send(Recorded(None, name, str(value)))

    def node_reporter(self, test: object) -> SimpleNamespace:
        def add_attribute(name: str, value: object) -> None:
            self._connection.send(Recorded(str(test), str(name), str(value)))

        return SimpleNamespace(add_attribute=add_attribute)

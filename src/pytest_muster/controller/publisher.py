"""Hands results to pytest's hooks, as if the tests had run in this process."""

from __future__ import annotations

import builtins
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import pytest

from pytest_muster import keys
from pytest_muster.compat import benchmarks, plugins, pytest_internals
from pytest_muster.compat.pytest_collection import add_suite_properties
from pytest_muster.controller import failures
from pytest_muster.controller.failures import FailureRepr, Reports
from pytest_muster.history import records
from pytest_muster.history.records import (
    RunNote,
)
from pytest_muster.metrics.plugin import metrics_of
from pytest_muster.protocol.messages import Recorded, Warned


class Publisher:
    """Owns what workers have recorded for the JUnit file, until their tests are published."""

    def __init__(self, config: pytest.Config, *, is_inside_protocol: bool = False) -> None:
        """With `is_inside_protocol`, pytest's loop has called `pytest_runtest_protocol` here."""
        self.config = config
        self._is_inside_protocol = is_inside_protocol
        self._observers = plugins.Observers(config) if plugins.observers(config) else None
        self._attributes: dict[str, list[tuple[str, str]]] = {}
        self._properties: set[tuple[str, str]] = set()
        self._failed_workers = 0
        if benchmarks.is_timing(config):
            config.pluginmanager.register(benchmarks.BenchmarkReceiver(config))

    def test(self, item: pytest.Item, reports: Reports, extra: Sequence[Element] = ()) -> None:
        if keys.METRICS in vars(reports[0]):
            metrics_of(self.config)  # This registers the plugin that stores them.
        pytest_internals.compact(item, reports)
        if self._observers and not self._is_inside_protocol:
            self._observers.around(item, lambda: self._call_hooks(item, reports, extra))
        else:
            self._call_hooks(item, reports, extra)

    def _call_hooks(self, item: pytest.Item, reports: Reports, extra: Sequence[Element]) -> None:
        hook = self.config.hook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in reports:
            if report is reports[-1] and (extra or item.nodeid in self._attributes):
                attributes = self._attributes.pop(item.nodeid, ())
                pytest_internals.add_to_case(self.config, report, extra, attributes)
            hook.pytest_runtest_logreport(report=report)
            if report.failed and self._observers:
                self._observers.tell_of_failure(item, report)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def not_run(self, item: pytest.Item, result: Element) -> None:
        # A skip would make --last-failed forget that the test had failed.
        pytest_internals.add_case(
            self.config, failures.make_report(item, "teardown", "passed"), result
        )

    def warnings(self, found: Iterable[Warned]) -> None:
        for each in found:
            category = _warning_class(*each.category)
            text = Warning.__new__(category, each.text)
            message = warnings.WarningMessage(text, category, each.filename, each.line)
            self.config.hook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message, "when": each.when, "nodeid": each.nodeid,
                    "location": None,
                }
            )  # fmt: skip

    def recorded(self, record: Recorded) -> None:
        if record.nodeid is not None:
            self._attributes.setdefault(record.nodeid, []).append((record.name, record.value))
        elif (pair := (record.name, record.value)) not in self._properties:
            self._properties.add(pair)  # Each worker's session repeats it.
            add_suite_properties(self.config, {record.name: record.value})

    def worker_error(self, worker: str, failure: FailureRepr, is_after_test: bool) -> None:
        """An error that belongs to no test gets a case of its own, so that CI shows it."""
        self._failed_workers += 1
        self._error(
            f"muster::worker_error_{self._failed_workers}[{worker}]", failure, is_after_test
        )

    def earlier_errors(self, notes: Iterable[RunNote]) -> None:
        """Repeat those errors of a resumed run that it will not meet again."""
        for note in notes:
            self._failed_workers += note.kind in records.ERRORS  # No name may be given twice.
            if note.kind == "aftermath":  # This is the stored name for an exit after a test.
                self._error(note.title, note.details, is_after_test=True)

    def _error(self, name: str, failure: FailureRepr | str, is_after_test: bool) -> None:
        report = pytest.CollectReport(name, "failed", failure, [], is_after_test=is_after_test)
        self.config.hook.pytest_collectreport(report=report)


@functools.cache
def _warning_class(module: str, name: str, built_in: str) -> type[Warning]:
    # A class of the same name stands in, because importing the real one could start a framework.
    base: Any = getattr(builtins, built_in, Warning)
    stand_in: type[Warning] = type(name, (base,), {"__module__": module})
    return base if name == base.__name__ else stand_in

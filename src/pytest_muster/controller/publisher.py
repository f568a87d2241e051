"""Hands results to pytest's hooks, as if the tests had run in this process."""

from __future__ import annotations

import builtins
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import pytest

from pytest_muster.compat import benchmarks, plugins, pytest_internals
from pytest_muster.compat.node_ids import add_suite_properties
from pytest_muster.controller.evidence import FailureRepr
from pytest_muster.controller.reports import Reports, Sections, make_report
from pytest_muster.history.records import ERRORS, RunNote
from pytest_muster.keys import UNSTABLE
from pytest_muster.protocol.messages import Recorded, Warned
from pytest_muster.selection.unstable import excuse


@functools.cache
def _category(module: str, name: str, built_in: str) -> type[Warning]:
    # A likeness, because importing the real class could start a framework here.
    base: Any = getattr(builtins, built_in, Warning)
    likeness: type[Warning] = type(name, (base,), {"__module__": module})
    return base if name == base.__name__ else likeness


def excuse_if_unstable(item: pytest.Item, reports: Reports) -> None:
    if UNSTABLE in item.stash:
        for report in reports:
            excuse(report, item.stash[UNSTABLE])


class Publisher:
    def __init__(self, config: pytest.Config) -> None:
        self.is_inside_protocol = False  # whether pytest's own loop has called that hook here
        self._config = config
        self._observers = plugins.Observers(config)
        self._attributes: dict[str, list[tuple[str, str]]] = {}
        self._properties: set[tuple[str, str]] = set()
        self._failed_workers = 0

    def test(self, item: pytest.Item, reports: Reports, extra: Sequence[Element] = ()) -> None:
        benchmarks.receive(self._config, reports[-1])
        pytest_internals.compact(item, reports)
        if self._observers and not self.is_inside_protocol:
            self._observers.around(item, lambda: self._call_hooks(item, reports, extra))
        else:
            self._call_hooks(item, reports, extra)

    def _call_hooks(self, item: pytest.Item, reports: Reports, extra: Sequence[Element]) -> None:
        hook = self._config.hook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in reports:
            if report is reports[-1] and (extra or item.nodeid in self._attributes):
                pytest_internals.add_to_case(
                    self._config, report, extra, self._attributes.pop(item.nodeid, ())
                )
            hook.pytest_runtest_logreport(report=report)
            if report.failed and self._observers:
                self._observers.tell_of_failure(item, report)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def not_run(self, item: pytest.Item, result: Element) -> None:
        # Not as a skip, which would make --last-failed forget that the test had failed.
        pytest_internals.add_case(self._config, make_report(item, "teardown", "passed"), result)

    def warnings(self, found: Iterable[Warned]) -> None:
        for each in found:
            category = _category(*each.category)
            text = Warning.__new__(category, each.text)
            message = warnings.WarningMessage(text, category, each.filename, each.line)
            self._config.hook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message, "when": each.when, "nodeid": each.nodeid,
                    "location": None,
                }
            )  # fmt: skip

    def recorded(self, record: Recorded) -> None:
        if record.nodeid is not None:
            self._attributes.setdefault(record.nodeid, []).append((record.name, record.value))
        elif (pair := (record.name, record.value)) not in self._properties:
            self._properties.add(pair)  # each worker's session repeats it
            add_suite_properties(self._config, {record.name: record.value})

    def worker_error(
        self, worker: str, headline: str, evidence: Sections, *, is_aftermath: bool = False
    ) -> None:
        """An error that belongs to no test. It gets a case of its own, so that CI shows it."""
        self._failed_workers += 1
        name = f"muster::worker_error_{self._failed_workers}[{worker}]"
        self._error(name, FailureRepr(headline, None, evidence), is_aftermath)

    def earlier_errors(self, findings: Iterable[RunNote]) -> None:
        """Those of a resumed run that it will not meet again."""
        for finding in findings:
            self._failed_workers += finding.kind in ERRORS  # so that no name is given twice
            if finding.kind == "aftermath":
                self._error(finding.title, finding.details, is_aftermath=True)

    def _error(self, name: str, account: FailureRepr | str, is_aftermath: bool) -> None:
        report = pytest.CollectReport(name, "failed", account, [], is_aftermath=is_aftermath)
        self._config.hook.pytest_collectreport(report=report)

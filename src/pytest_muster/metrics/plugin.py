"""Carries metrics on a test's reports, to the process that owns the history.

Registered only once a test asks for `record_metric`, or a report arrives with metrics on it.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import asdict, replace
from time import monotonic
from typing import Any, SupportsFloat

import pytest

from pytest_muster import keys
from pytest_muster.config.ids import bare_id
from pytest_muster.config.settings import history_location
from pytest_muster.history.recorder import History
from pytest_muster.history.records import Metric
from pytest_muster.metrics.figures import make_metric

_NAME = "muster-metrics"
_SAVE_EVERY = 1.0


def metrics_of(config: pytest.Config) -> Metrics:
    if not config.pluginmanager.hasplugin(_NAME):
        config.pluginmanager.register(Metrics(config), _NAME)
    plugin = config.pluginmanager.get_plugin(_NAME)
    assert isinstance(plugin, Metrics)
    return plugin


def gather_metrics(
    sent: Iterable[Sequence[pytest.TestReport]], published: pytest.TestReport
) -> None:
    """Move the metrics of all ranks to one report, as a verdict leaves most reports out."""
    found = [
        each for rank in sent for report in rank for each in vars(report).pop(keys.METRICS, ())
    ]
    if found:
        setattr(published, keys.METRICS, found)


class Metrics:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._unreported: list[Metric] = []
        self._received: list[Metric] = []
        self._history: History | None = None  # where no controller has one
        self._saved = -math.inf
        self._warnings: list[str] = []

    def record(
        self, name: str, value: SupportsFloat, unit: str | None = None, **labels: object
    ) -> None:
        __tracebackhide__ = True
        self.add(make_metric(name, value, unit, labels))

    def add(self, metric: Metric) -> None:
        seat = self._config.stash.get(keys.RANK_INFO, None)
        self._unreported.append(replace(metric, rank=seat.rank) if seat else metric)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if self._unreported:
            figures, self._unreported = self._unreported, []
            plain = [asdict(replace(each, test=bare_id(item))) for each in figures]
            setattr(report, keys.METRICS, plain)
        return report

    def receive(self, report: pytest.TestReport) -> None:
        config = self._config
        if hasattr(config, "workerinput") or keys.IN_WORKER in config.stash:
            return  # the report travels on
        figures = [Metric(**fields) for fields in getattr(report, keys.METRICS)]
        if keys.HISTORY in config.stash:
            config.stash[keys.HISTORY].record_metrics(figures, config.rootpath)
        else:
            self._received += figures

    def pytest_runtest_logfinish(self) -> None:
        # Between tests, when no mock is in place, and soon, as the next test may crash pytest.
        if self._received and monotonic() - self._saved > _SAVE_EVERY:
            self._save()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        # A wide fixture may be torn down after the last report. Even a worker saves those itself.
        self._received += self._unreported
        self._unreported = []
        if self._received:
            self._save()

    def _save(self) -> None:
        if self._history is None:
            try:
                self._history = History(history_location(self._config), self._warnings.append)
            except pytest.UsageError as error:
                self._history = History(None, self._warnings.append)
                self._warnings.append(f"metrics are not recorded: {error}")
        self._history.record_metrics(self._received, self._config.rootpath)
        self._history.flush(wait=True)
        self._received, self._saved = [], monotonic()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for warning in self._warnings:
            terminalreporter.line(f"muster: {warning}", yellow=True)

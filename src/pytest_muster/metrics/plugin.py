"""Carries metrics on a test's reports, to the process that owns the history.

It is registered only once a test asks for `record_metric`, or a report arrives with metrics on it.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import asdict, replace
from typing import Any, SupportsFloat

import pytest

from pytest_muster import keys
from pytest_muster.config.ids import bare_id
from pytest_muster.config.settings import history_location
from pytest_muster.history.recorder import History
from pytest_muster.history.records import Metric
from pytest_muster.metrics.figures import make_metric
from pytest_muster.util.clock import monotonic

_SAVE_EVERY = 1.0


def metrics_of(config: pytest.Config) -> Metrics:
    if not config.pluginmanager.hasplugin(keys.METRICS):
        config.pluginmanager.register(Metrics(config), keys.METRICS)
    plugin = config.pluginmanager.get_plugin(keys.METRICS)
    assert isinstance(plugin, Metrics)
    return plugin


class Metrics:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._unreported: list[Metric] = []
        self._received: list[Metric] = []
        self._history: History | None = None  # A run without a controller opens its own.
        self._saved = -math.inf
        self._warnings: list[str] = []

    def record(
        self, name: str, value: SupportsFloat, unit: str | None = None, **labels: object
    ) -> None:
        __tracebackhide__ = True
        self.add(make_metric(name, value, unit, labels))

    def add(self, metric: Metric) -> None:
        rank_info = self._config.stash.get(keys.RANK_INFO, None)
        self._unreported.append(replace(metric, rank=rank_info.rank) if rank_info else metric)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if self._unreported:
            figures, self._unreported = self._unreported, []
            plain = [asdict(replace(each, test=bare_id(item))) for each in figures]
            setattr(report, keys.METRICS, plain)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config = self._config
        # A worker's report travels on, with its metrics.
        if hasattr(config, "workerinput") or not hasattr(report, keys.METRICS):
            return
        figures = [Metric(**fields) for fields in getattr(report, keys.METRICS)]
        if keys.HISTORY in config.stash:
            config.stash[keys.HISTORY].record_metrics(figures, config.rootpath)
        else:
            self._received += figures

    def pytest_runtest_logfinish(self) -> None:
        # No mock is in place between tests, and the next test may crash pytest.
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

"""pytest-benchmark. A worker times a test alone, and the controller saves and compares."""

from __future__ import annotations

import sys
from collections.abc import Generator
from types import SimpleNamespace
from typing import Any

import pytest

_ON_REPORT = "muster_benchmarks"


def _session(config: pytest.Config) -> Any:
    return getattr(config, "_benchmarksession", None)


def is_timing(config: pytest.Config) -> bool:
    session = _session(config)
    return bool(session and not session.disabled and not session.skip)


class BenchmarkSender:
    """This plugin puts a worker's figures on the test's last report."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        measured = _session(item.config).benchmarks
        if report.when == "teardown" and measured:
            setattr(report, _ON_REPORT, list(map(_as_data, measured)))
            measured.clear()
        return report


def _as_data(benchmark: Any) -> dict[str, Any]:
    profile = benchmark.cprofile_stats
    return dict(benchmark.as_dict(stats=False)) | {
        "iterations": benchmark.iterations, "data": benchmark.stats.data,
        "has_error": benchmark.has_error, "profile": profile and profile.stats,
    }  # fmt: skip


class BenchmarkReceiver:
    """This plugin hands the figures on a report to the controller's benchmark session."""

    def __init__(self, config: pytest.Config) -> None:
        self._session = _session(config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for data in vars(report).pop(_ON_REPORT, ()):
            profile = data["profile"] and SimpleNamespace(stats=data["profile"])
            fixture = SimpleNamespace(**data, cprofile_stats=profile)
            kind = sys.modules["pytest_benchmark.stats"].Metadata
            benchmark = kind(fixture, data["iterations"], data["options"])
            benchmark.stats.data = data["data"]
            self._session.benchmarks.append(benchmark)

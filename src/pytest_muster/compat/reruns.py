"""Plugins that repeat a test inside its process, chiefly pytest-rerunfailures."""

from __future__ import annotations

import sys
from typing import Any

import pytest

from pytest_muster.compat.pytest_internals import detach


def _plugin(config: pytest.Config) -> Any:
    module = sys.modules.get("pytest_rerunfailures")
    return module if module and config.pluginmanager.is_registered(module) else None


def allowed(item: pytest.Item) -> int:
    """Returns how often the plugin would repeat a test."""
    plugin = _plugin(item.config)
    return int(plugin.get_reruns_count(item) or 0) if plugin else 0


def connect_forked_worker(config: Any) -> None:
    """Share the controller's counts, so that a suite-wide cap on reruns stays suite-wide."""
    config.workeroutput.setdefault("flaky_report", "")  # flaky sets this up as a worker starts.
    has_cap = getattr(config.option, "max_suite_reruns", None) is not None
    if has_cap and "statusdb_token" in config.workerinput:
        address = config.workerinput["sock_port"], config.workerinput["statusdb_token"]
        config.failures_db = _plugin(config).ClientStatusDB(*address)


def disable_in_rank(config: pytest.Config) -> None:
    """One rank repeating a test alone would leave the others behind."""
    hooks = ("pytest_runtest_protocol", "pytest_runtest_makereport", "pytest_runtest_teardown")
    detach(config, _plugin(config), *hooks)

"""Registers the hygiene plugins that a run's options ask for."""

from __future__ import annotations

import pytest

from pytest_muster import options
from pytest_muster.hygiene.leaks import LeakReport, LeakWatch
from pytest_muster.hygiene.observers import Observer, SpanNotifier
from pytest_muster.hygiene.seeds import Seeder
from pytest_muster.hygiene.state import Defaults, GpuCleaner, Restorer

_DEFAULT_PARTS = ("seed", "environment", "directory", "logging", "torch", "mlflow", "gpu")
_one_part = options.one_of(*_DEFAULT_PARTS, "deterministic", "default")


def _parts(config: pytest.Config) -> set[str]:
    parts = {"seed"} if options.is_set(config, "seed") else set()
    if options.is_set(config, "hygiene"):
        lines = options.read_all(config, "hygiene_parts", _parse_parts)
        parts.update(*lines or [["default"]])
    return parts.union(_DEFAULT_PARTS) if "default" in parts else parts


def _parse_parts(line: str) -> list[str]:
    return [_one_part(word) for word in line.replace(",", " ").split()]


def register(config: pytest.Config) -> None:
    parts, plugins = _parts(config), config.pluginmanager
    leaks = options.read(config, "leaks", options.one_of("report", "fail", "off"), "off")
    observers: list[Observer] = []  # outermost first
    if leaks != "off":
        watch = LeakWatch(config)
        observers.append(watch)
        plugins.register(LeakReport(config, watch, fails=leaks == "fail"))
    if parts:
        seeders = [Seeder(config)] if "seed" in parts else []
        observers += Restorer(parts), *seeders, Defaults(config, parts)
    if "gpu" in parts:
        plugins.register(GpuCleaner(config))
    for plugin in (*observers, SpanNotifier(observers)) if observers else ():
        plugins.register(plugin)

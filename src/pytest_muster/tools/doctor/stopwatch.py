"""Divides the time of collection among plugins, files and imports."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from pytest_muster.tools.doctor.findings import Collection, SlowImport, TimedPart
from pytest_muster.tools.import_cost.cost import Chain, TracedImport, heaviest
from pytest_muster.tools.import_cost.probe import Tracer
from pytest_muster.util.clock import monotonic

_PLUGINS, _REST = "loading plugins", "hooks, and finding files"


class Stopwatch:
    """A plugin that owns the times. Each lap ends as a part has loaded, so none is lost."""

    def __init__(self) -> None:
        self._tracer = Tracer(None)
        self._seconds: defaultdict[str | Path, float] = defaultdict(float)
        self._importers: dict[str, str | Path] = {}
        self._last = monotonic()
        self._imports_seen = 0

    def _lap(self, part: str | Path) -> None:
        began, self._last = self._last, monotonic()
        self._seconds[part] += self._last - began
        for name, *_ in self._tracer.imports[self._imports_seen :]:
            self._importers.setdefault(name, part)
        self._imports_seen = len(self._tracer.imports)

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None]:
        self._lap(_PLUGINS)
        return (yield)

    def pytest_plugin_registered(self, plugin: object) -> None:
        if (file := _file_of(plugin)) and file.name == "conftest.py":
            self._lap(file)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        self._lap(_REST)
        try:
            return (yield)
        finally:
            self._lap(collector.path if collector.path.is_file() else _REST)

    def read(self, session: pytest.Session) -> Collection:
        self._lap(_REST)
        root, total = session.config.rootpath, sum(self._seconds.values())

        def name(part: str | Path) -> str:
            return part if isinstance(part, str) else os.path.relpath(part, root)

        def from_its_file(chain: Chain) -> list[str]:
            part = self._importers[chain[0]]
            is_the_file = _file_of(sys.modules.get(chain[0])) == part
            return [name(part), *chain[is_the_file:]]

        parts = [TimedPart(name(part), seconds) for part, seconds in self._seconds.items()]
        parts.sort(key=lambda part: -part.seconds)
        weights = heaviest([TracedImport(*each) for each in self._tracer.imports], "seconds", total)
        slow = [SlowImport(from_its_file(chain), seconds) for chain, seconds in weights]
        return Collection(len(session.items), total, parts, [it for it in slow if it.chain[1:]])


def _file_of(module: object) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file) if file else None

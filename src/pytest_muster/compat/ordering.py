"""pytest-order and pytest-dependency, with which a suite says that tests build on each other."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_muster.compat.cpython import namespace
from pytest_muster.util.text import file_of

_WHOLE_SELECTION = "the whole selection"
_ACROSS_FILES = "files that refer to each other"


def _dependency_plugin(config: pytest.Config) -> Any:
    module = sys.modules.get("pytest_dependency")
    return module if module and config.pluginmanager.is_registered(module) else None


def groups(config: pytest.Config, items: Sequence[pytest.Item]) -> dict[int, object]:
    """For each test that must run in one process with others, and in order, a key for them all."""
    files = (
        _ordered_files(config, items) if config.pluginmanager.hasplugin("orderingplugin") else {}
    )
    if plugin := _dependency_plugin(config):
        files = _dependent_files(plugin, items) | files
    keys = set(files.values())
    if _WHOLE_SELECTION in keys:
        return dict.fromkeys(range(len(items)), _WHOLE_SELECTION)
    return {test: files[item.path] for test, item in enumerate(items) if item.path in files}


def is_whole_selection(key: object) -> bool:
    return key is _WHOLE_SELECTION


def _ordered_files(config: pytest.Config, items: Sequence[pytest.Item]) -> dict[object, object]:
    files: dict[object, object] = {}
    is_per_file = config.getoption("order_scope", None) in ("module", "class")
    prefix = config.getoption("order_marker_prefix", None)
    for item in items:
        for mark in item.iter_markers():
            if mark.name != "order" and not (prefix and mark.name.startswith(prefix)):
                continue
            others = [*_listed(mark.kwargs.get("after")), *_listed(mark.kwargs.get("before"))]
            # A number places a test relative to all unmarked ones, which may well rely on it.
            if (mark.args or "index" in mark.kwargs or not others) and not is_per_file:
                return {item.path: _WHOLE_SELECTION}
            files.setdefault(item.path, item.path)
            files |= _across_files(item, others, items)
    return files


def _dependent_files(plugin: Any, items: Sequence[pytest.Item]) -> dict[object, object]:
    files: dict[object, object] = {}
    modules = {item.path: getattr(item, "module", None) for item in items}
    # A test that calls `depends` may name any other, and no marker shows that.
    if callers := [path for path, module in modules.items() if _may_call_depends(plugin, module)]:
        tracked = (each.path for each in items if _is_tracked(plugin, each))
        return dict.fromkeys((*callers, *tracked), _ACROSS_FILES)
    for item in items:
        if mark := item.get_closest_marker("dependency"):
            files.setdefault(item.path, item.path)
            if mark.kwargs.get("scope") in ("session", "package"):  # Names may stand for any test.
                tracked = (each.path for each in items if _is_tracked(plugin, each))
                return dict.fromkeys(tracked, _ACROSS_FILES)
        elif plugin._automark:
            files.setdefault(item.path, item.path)
    return files


def _may_call_depends(plugin: Any, module: object) -> bool:
    return any(each is plugin or each is plugin.depends for each in namespace(module).values())


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(map(str, value or ()))


def _across_files(
    item: pytest.Item, names: list[str], items: Sequence[pytest.Item]
) -> dict[object, object]:
    endings = tuple(file_of(name) for name in names if ".py::" in name)
    named = [each.path for each in items if str(each.path).endswith(endings)] if endings else []
    return dict.fromkeys([item.path, *named], _ACROSS_FILES) if named else {}


def depended_on(config: pytest.Config, items: Sequence[pytest.Item]) -> set[int]:
    """Returns the tests whose results pytest-dependency keeps for later tests."""
    plugin = _dependency_plugin(config)
    return {test for test, item in enumerate(items) if plugin and _is_tracked(plugin, item)}


def _is_tracked(plugin: Any, item: pytest.Item) -> bool:
    return bool(plugin._automark or item.get_closest_marker("dependency"))


def recall_results(items: Sequence[pytest.Item | None], passed: Mapping[int, bool]) -> None:
    """Tell a new process of tests that ran in others, or their dependants would be skipped."""
    for test, has_passed in passed.items():
        if (item := items[test]) is None:
            continue
        managers = _dependency_plugin(item.config).DependencyManager
        mark = item.get_closest_marker("dependency")
        for manager in filter(None, (managers.getManager(item, s) for s in managers.ScopeCls)):
            for when in "setup", "call", "teardown":
                report = SimpleNamespace(when=when, outcome="passed" if has_passed else "failed")
                manager.addResult(item, mark and mark.kwargs.get("name"), report)

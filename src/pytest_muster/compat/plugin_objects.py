"""Plugins that were passed to `pytest.main` as objects, and so cannot be loaded by a worker."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import pytest

from pytest_muster.compat import cpython, plugins, pytest_internals

_ONLY_TOLD = frozenset({
    "pytest_collection_finish", "pytest_collectreport", "pytest_collectstart", "pytest_deselected",
    "pytest_configure_node", "pytest_internalerror", "pytest_keyboard_interrupt",
    "pytest_plugin_registered", "pytest_report_collectionfinish", "pytest_report_header",
    "pytest_report_teststatus", "pytest_runtest_logfinish", "pytest_runtest_logreport",
    "pytest_runtest_logstart", "pytest_sessionfinish", "pytest_terminal_summary",
    "pytest_testnodedown", "pytest_testnodeready", "pytest_unconfigure", "pytest_warning_recorded",
    "pytest_xdist_node_collection_finished", "pytest_xdist_setupnodes",
})  # fmt: skip
_OF_AN_OBSERVER = ("pytest_runtest_protocol", "pytest_exception_interact")
_INSIDE_TESTS = (
    "pytest_addoption", "pytest_collect_file", "pytest_fixture_setup", "pytest_generate_tests",
    "pytest_pyfunc_call", "pytest_runtest_call", "pytest_runtest_setup", "pytest_runtest_teardown",
)  # fmt: skip
# These hooks serve both to watch and to shape, so what they change decides.
_EITHER = (
    "pytest_configure", "pytest_sessionstart", "pytest_collection_modifyitems",
    "pytest_itemcollected",
)  # fmt: skip


class PluginObjects:
    """Finds out whether tests would run the same without those objects."""

    def __init__(self, config: pytest.Config) -> None:
        self.names: list[str] = []  # of those that a worker can load
        self.shaping: str | None = None  # which of the others shapes tests, and how
        self.is_inside_tests = False  # A test could not even be run without it.
        self.stay_here: list[object] = []
        self._config = config
        observers = plugins.observers(config)
        for plugin in config.invocation_params.plugins or ():
            if isinstance(plugin, str):
                self.names.append(plugin)
                continue
            if type(plugin).__module__.startswith("pytest_muster."):
                continue
            hooks = {hook.name for hook in config.pluginmanager.get_hookcallers(plugin) or ()}
            hooks -= _ONLY_TOLD | set(_OF_AN_OBSERVER if plugin in observers else ())
            has_fixtures = pytest_internals.has_fixtures(plugin)
            if (hooks or has_fixtures) and _is_importable(plugin):
                self.names.append(vars(plugin)["__name__"])
                continue
            self.stay_here.append(plugin)
            self.is_inside_tests |= has_fixtures or not hooks.isdisjoint(_INSIDE_TESTS)
            if has_fixtures:
                self._found(plugin, "has fixtures")
            for hook in sorted(hooks.difference(_EITHER)):
                self._found(plugin, f"implements {hook}")
            for hook in hooks.intersection(_EITHER):
                self._watch(plugin, hook)

    def _found(self, plugin: object, deed: str) -> None:
        name = getattr(plugin, "__name__", type(plugin).__name__)
        self.shaping = self.shaping or f"the plugin object {name} {deed}"

    def _watch(self, plugin: object, hook: str) -> None:
        for each in getattr(self._config.hook, hook).get_hookimpls():
            if each.plugin is plugin and (each.wrapper or each.hookwrapper):
                self._found(plugin, f"wraps {hook}")
            elif each.plugin is plugin:
                call = functools.partial(self._call, plugin, hook, each.function)
                each.function = functools.wraps(each.function)(call)

    def _call(self, plugin: object, hook: str, function: Callable[..., Any], *given: Any) -> Any:
        lists = (each if isinstance(each, list) else [each] for each in given)
        items = [item for each in lists for item in each if isinstance(item, pytest.Item)]
        state = functools.partial(self._state, items, is_whole=hook != "pytest_itemcollected")
        before, result = state(), function(*given)
        if state() != before:
            self._found(plugin, f"changes what tests see in {hook}")
        return result

    def _state(self, items: list[pytest.Item], *, is_whole: bool) -> list[object]:
        """Returns the ids of all objects that tests could see, apart from the list of tests."""
        config = self._config
        state: list[object] = [
            (item.nodeid, _ids(vars(item)), len(list(item.iter_markers()))) for item in items
        ]
        state += [len(getattr(item, "fixturenames", ())) for item in items]
        if is_whole:
            settings = vars(config), vars(config.option), vars(pytest)
            state += [*map(_ids, settings), dict(os.environ), list(sys.path), os.getcwd()]
            state += [len(config.stash), len(config.pluginmanager.get_plugins())]
            state += [list(config.getini(name)) for name in ("markers", "filterwarnings")]
            state += [_ids(cpython.namespace(module)) for module in _project_modules(config)]
        return state


def _ids(variables: Any) -> dict[str, int]:
    return {name: id(value) for name, value in variables.items()}


def _project_modules(config: pytest.Config) -> list[object]:
    root = f"{config.rootpath}{os.sep}"
    files = {n: cpython.namespace(m).get("__file__") for n, m in list(sys.modules.items())}
    return [
        sys.modules[name]
        for name, file in files.items()
        if name != "__main__" and str(file).startswith(root) and "-packages" not in str(file)
    ]


def _is_importable(plugin: object) -> bool:
    name = getattr(plugin, "__name__", "")
    is_module = isinstance(plugin, ModuleType) and sys.modules.get(name) is plugin
    return is_module and name != "__main__" and vars(plugin).get("__spec__") is not None

"""Connects pools and orchestrators to the suite. It is loaded only if the suite uses them."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from types import ModuleType
from typing import Any

import pytest

from pytest_muster import options
from pytest_muster.compat.pytest_collection import is_parametrized, uses_ours
from pytest_muster.markers import pools
from pytest_muster.selection.opt_in import OptIns
from pytest_muster.tools.orchestration import injection

_NAME = "muster-orchestration"
_FIXTURE = "orchestrator"


def registered(config: pytest.Config) -> object:
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(OrchestrationPlugin(config), _NAME)
    return config.pluginmanager.get_plugin(_NAME)


def _arguments(mark: pytest.Mark) -> list[Any]:
    """The mark's arguments without repeats, whether they were given singly or as a list."""
    flat = [
        each for arg in mark.args for each in (arg if isinstance(arg, list | tuple) else [arg])
    ]  # fmt: skip
    return [each for index, each in enumerate(flat) if each not in flat[:index]]


def _names(mark: pytest.Mark) -> list[str]:
    names = _arguments(mark)
    if mark.kwargs or not names or not all(name and isinstance(name, str) for name in names):
        raise ValueError('orchestrators() takes only names, as in orchestrators("mpi", "ray")')
    return names


class OrchestrationPlugin:
    """Parametrizes tests by pool size and orchestrator, and knows the running test's variant."""

    def __init__(self, config: pytest.Config) -> None:
        self._pool_sizes = pools.pool_sizes(config)
        pools.ray_cpus(config)
        self._opt_in = OptIns(config).markers
        self._targets = options.read_all(config, "orchestrator_keywords", injection.parse)
        self._current: str | None = None
        self._patch = pytest.MonkeyPatch()

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        test = metafunc.definition
        if uses_ours(test, pools.POOL) and not is_parametrized(metafunc, pools.POOL):
            mark = test.get_closest_marker("mpi_pool")
            # The fixture refuses a bad size, as the error of this test alone.
            found = _pool_sizes(mark) if mark else self._pool_sizes
            metafunc.parametrize(pools.POOL, found, indirect=True, scope="module")
        if (mark := test.get_closest_marker("orchestrators")) is None:
            return
        with contextlib.suppress(ValueError):  # The error is reported when the test is set up.
            variants = [pytest.param(name, marks=self._marks(name)) for name in _names(mark)]
            if _FIXTURE not in metafunc.fixturenames:
                metafunc.fixturenames.append(_FIXTURE)
            if not is_parametrized(metafunc, _FIXTURE):
                metafunc.parametrize(_FIXTURE, variants)

    def _marks(self, name: str) -> list[pytest.MarkDecorator]:
        return [getattr(pytest.mark, name)] if name in self._opt_in else []

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        try:
            return (yield)
        finally:
            self._current = None
            self._patch.undo()

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # This runs after skip marks are evaluated, and before pytest's own hook sets fixtures up.
        if (mark := item.get_closest_marker("orchestrators")) is None:
            return
        try:
            self._current = _variant(item, mark)
            for target in self._targets:
                injection.inject(self._patch, target, lambda: self._current)
        except ValueError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        # A wider fixture serves all variants, so it must not depend on which one comes first.
        current = self._current
        if fixturedef.scope != "function":
            self._current = None
        try:
            return (yield)
        finally:
            self._current = current


def _pool_sizes(mark: pytest.Mark) -> list[Any]:
    found = _arguments(mark)
    return found if found and not mark.kwargs else [mark.kwargs]


def _variant(item: pytest.Item, mark: pytest.Mark) -> str:
    _names(mark)
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if _FIXTURE not in parameters:
        raise ValueError("orchestrators() needs a test that pytest can parametrize, not unittest's")
    name: str = parameters[_FIXTURE]
    return name


def suite_modules(session: pytest.Session) -> set[ModuleType]:
    """The suite's modules, which other processes may be unable to import by name."""
    plugins = session.config.pluginmanager.get_plugins()
    modules = [getattr(item, "module", None) for item in session.items]
    modules += [each for each in plugins if str(getattr(each, "__name__", "")).endswith("conftest")]
    return {module for module in modules if isinstance(module, ModuleType)}

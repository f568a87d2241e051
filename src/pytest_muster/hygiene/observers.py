"""What the hygiene plugins can observe: whose code is running, and which libraries are loaded."""

from __future__ import annotations

import contextlib
import sys
from _thread import get_ident
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import pytest

from pytest_muster.compat import cpython

Span = AbstractContextManager[None]
_NOTHING = contextlib.nullcontext()


class Observer:
    """Gives a context manager (a span) to wrap around each test, fixture setup and import."""

    def test(self, item: pytest.Item) -> Span:
        """The span starts after wider fixtures are set up, and ends after the test's teardown."""
        return _NOTHING

    def fixture(self, definition: pytest.FixtureDef[Any]) -> Span:
        """The span covers the setup of a fixture of any scope."""
        return _NOTHING

    def first_import(self) -> Span:
        """The span covers a module's first import, with all the imports that it leads to."""
        return _NOTHING


class SpanNotifier:
    """A plugin that enters the observers' spans.

    An autouse fixture cannot do this, because one in a conftest file could run before it.
    """

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self._begun = False

    def _enter(self, span_of: Callable[[Observer], Span]) -> contextlib.ExitStack:
        with contextlib.ExitStack() as entered:
            for observer in self._observers:
                entered.enter_context(span_of(observer))
            return entered.pop_all()

    def _begin(self, item: pytest.Item) -> None:
        if not self._begun:
            self._begun = True
            # As the test's first finalizer, this runs after all its others.
            item.addfinalizer(self._enter(lambda observer: observer.test(item)).close)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        hook = _ImportObserver(lambda: self._enter(lambda observer: observer.first_import()))
        cpython.add_import_hook(hook)
        try:
            return (yield)
        finally:
            cpython.remove_import_hook(hook)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        self._begun = False
        yield
        self._begin(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            self._begin(request.node)
        with self._enter(lambda observer: observer.fixture(fixturedef)):
            return (yield)


class _ImportObserver:
    """An import hook that wraps the outermost import in a span."""

    def __init__(self, span: Callable[[], contextlib.ExitStack]) -> None:
        self.is_active = True
        self._span = span
        self._thread = get_ident()

    def __call__(self, name: str, find: cpython.Find) -> ModuleSpec | None:
        __tracebackhide__ = True
        spec = find()
        is_ours = self.is_active and get_ident() == self._thread
        if spec and is_ours and hasattr(spec.loader, "exec_module"):
            spec.loader = _ObservedLoader(spec, self._loading)  # type: ignore[assignment]
        return spec

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        self.is_active = False
        try:
            with self._span():
                yield
        finally:
            self.is_active = True


class _ObservedLoader:
    """Runs a module inside a span. It restores the real loader before the module can see it."""

    def __init__(self, spec: ModuleSpec, loading: Callable[[], Span]) -> None:
        self._spec = spec
        self._real: Any = spec.loader
        self._loading = loading

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        __tracebackhide__ = True
        spec.loader = self._real
        module = self._real.create_module(spec)
        spec.loader = self  # type: ignore[assignment]
        return module

    def exec_module(self, module: ModuleType) -> None:
        __tracebackhide__ = True
        self._spec.loader = self._real
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._real
        with self._loading():
            self._real.exec_module(module)


def loaded(name: str, having: str) -> Any:
    """The module, or None if it is absent, half imported or a mock. Hygiene imports none."""
    module = sys.modules.get(name)
    return module if isinstance(module, ModuleType) and having in vars(module) else None


def loaded_torch() -> Any:
    return loaded("torch", having="manual_seed")

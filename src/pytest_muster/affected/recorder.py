"""Works out, inside a worker, what each test has depended on."""

from __future__ import annotations

import functools
import os
import sys
from collections import Counter
from collections.abc import Generator
from types import CodeType
from typing import Any

import pytest

from pytest_muster import keys
from pytest_muster.affected import calls, marks
from pytest_muster.affected.inputs import STARTS_A_PROCESS, Inputs, has_children_at_work
from pytest_muster.affected.marks import ALWAYS, ANY_CHANGE, Mark, Trace
from pytest_muster.affected.memory import Reachable
from pytest_muster.compat.cpython import namespace
from pytest_muster.startup import insulation

_COMPILED = (ANY_CHANGE, "it runs compiled code")
_NOT_WATCHED = (ANY_CHANGE, "a profiler has hidden its calls")
_AFTER_A_PROCESS = (ANY_CHANGE, "a process that was started before it leaves no record")
_REMOTE = (ALWAYS, "it gives work to processes that leave no record")
# These are never stored. They say what to make of other marks.
_DYNAMO_COMPILES, _DYNAMO_RUNS, _KEEPS_TRACES = (("", name) for name in ("compile", "run", "keep"))
_BACKWARD = ("", "backward")
# What it means when a library's function runs, by the end of its path and the start of its name.
_SIGNS = {
    "/torch/_dynamo/symbolic_convert.py": ("step", _DYNAMO_COMPILES),
    "/torch/_dynamo/eval_frame.py": ("", _DYNAMO_RUNS),
    "/torch/autograd/graph.py": ("_engine_run_backward", _BACKWARD),
    "/numba/core/dispatcher.py": ("compile", _COMPILED),
    "/jax/_src/interpreters/partial_eval.py": ("trace_to_", _KEEPS_TRACES),
    "/multiprocessing/process.py": ("start", STARTS_A_PROCESS),
    "/mpi4py/futures/pool.py": ("submit", _REMOTE),
    "/ray/remote_function.py": ("_remote", _REMOTE),
    "/ray/actor.py": ("_remote", _REMOTE),
}


def start(config: pytest.Config) -> None:
    """Call this before the suite loads, in a process that will run tests or fork those that do."""
    insulation.insulate()
    recorder = config.stash[keys.RECORDER] = DependencyRecorder(os.path.realpath(config.rootpath))
    config.pluginmanager.register(recorder)


class WideFixture:
    """A fixture that outlives a test: what went into its value, and a watch on that value."""

    def __init__(self, used: set[Mark], contents: Reachable) -> None:
        self.used = used
        self.contents = contents


class DependencyRecorder:
    """Owns the marks of the running test, of the wide fixtures, and of the whole process."""

    def __init__(self, root: str) -> None:
        self._inputs = Inputs(root)
        self._process = ""
        self._own: set[Mark] = set()
        self._shared: set[Mark] = set()
        self._sent: set[Mark] = set()
        self._fixtures: dict[pytest.FixtureDef[Any], WideFixture] = {}
        self._building: list[set[Mark]] = []
        self._requested: set[str] = set()
        self._has_compiled = False
        self._globals = Reachable(self._file_of_module)
        self._modules: tuple[int, list[str]] = 0, []
        self._about_file = functools.cache(self._describe_file)
        if early := self._project_modules():
            self._shared |= {(self._file_of_module(name), marks.LOADED) for name in early}
            self._shared.add((ANY_CHANGE, f"{early[0]} is imported before recording can start"))
        self._calls = calls.watch(lambda code: self._mark(code) is not None)

    def _describe_file(self, name: str) -> tuple[str, tuple[str, Mark] | None]:
        sign = next((sign for end, sign in _SIGNS.items() if name.endswith(end)), None)
        return self._inputs.project_file(name), sign

    def _mark(self, code: CodeType) -> Mark | None:
        path, sign = self._about_file(code.co_filename)
        if path:
            return path, getattr(code, "co_qualname", code.co_name)
        return sign[1] if sign and code.co_name.startswith(sign[0]) else None

    def _file_of_module(self, name: str) -> str:
        file = namespace(sys.modules.get(name)).get("__file__")
        is_known = type(file) is str and name not in ("__main__", "__mp_main__")
        return self._inputs.project_file(file) if is_known else ""

    def _project_modules(self) -> list[str]:
        if self._modules[0] != len(sys.modules):
            self._modules = len(sys.modules), list(filter(self._file_of_module, list(sys.modules)))
        return self._modules[1]

    def _gather(self) -> None:
        """Credit what has happened since the last call to the test, and to fixtures being built."""
        ran = self._calls.take()
        found = {_NOT_WATCHED} if ran is None else set(filter(None, map(self._mark, ran)))
        found |= self._inputs.take()
        if _COMPILED in found:  # Later calls go straight to machine code.
            self._shared.add(_COMPILED)
        self._has_compiled |= _DYNAMO_COMPILES in found
        if self._has_compiled and not found.isdisjoint([_DYNAMO_COMPILES, _DYNAMO_RUNS]):
            found.add(_COMPILED)
        if _BACKWARD in found and isinstance(self._calls, calls.Profilers) and _uses_a_gpu():
            found.add((ANY_CHANGE, "its backward pass runs in torch's own threads"))
        for used in self._own, *self._building:
            used |= found

    def _globals_have_changed(self) -> bool:
        modules = map(sys.modules.get, self._project_modules())
        return self._globals.has_changed([*filter(None, map(namespace, modules))])

    def _share(self, used: set[Mark]) -> None:
        """A later test does not use the process itself, only what may have come from it."""
        self._shared |= {_AFTER_A_PROCESS if mark[0] == ALWAYS else mark for mark in used}

    def begin_test(self) -> None:
        if not self._process:  # All that has happened so far was the loading of the suite.
            self._process = os.urandom(8).hex()
            self._gather()
            self._share(self._own)
            self._globals_have_changed()
            self._own = set()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        self._gather()
        self._building.append(used := set[Mark]())
        try:
            return (yield)
        finally:
            self._gather()
            self._building.pop()
            # It may have asked for a fixture by name, and got one that was built earlier.
            used.update(*(each.used for each in self._named(set(request.fixturenames)).values()))
            self._fixtures[fixturedef] = fixture = WideFixture(
                used, Reachable(self._file_of_module)
            )
            fixture.contents.has_changed(_value_of(fixturedef))

    def _named(self, names: set[str]) -> dict[pytest.FixtureDef[Any], WideFixture]:
        return {key: each for key, each in self._fixtures.items() if key.argname in names}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        request = getattr(
            item, "_request", None
        )  # It also knows those that were asked for by name.
        self._requested.update(getattr(request or item, "fixturenames", ()))
        self._own.update(*(each.used for each in self._named(self._requested).values()))
        path = self._inputs.project_file(str(item.path))
        # A doctest or another plugin's test is made from its file's text.
        self._own.add((path, marks.COLLECTED if isinstance(item, pytest.Function) else marks.READ))
        return (yield)

    def end_test(self) -> Trace:
        self._gather()
        own, inputs = self._own, self._inputs
        self._fixtures = {key: each for key, each in self._fixtures.items() if key.cached_result}
        fixtures = self._named(self._requested)
        for key, fixture in fixtures.items():
            if fixture.contents.has_changed(_value_of(key)):
                fixture.used |= own
        is_new_process = STARTS_A_PROCESS in own and not any(
            STARTS_A_PROCESS in each.used for each in fixtures.values()
        )
        has_changed = self._globals_have_changed()
        if has_changed or _KEEPS_TRACES in own or (is_new_process and has_children_at_work()):
            self._share(own)
        self._shared |= inputs.lasting
        news = self._shared - self._sent
        self._sent |= news
        trace = Trace(
            self._process, _to_send(own - self._shared), _to_send(news), inputs.opens,
            list(inputs.written),
        )  # fmt: skip
        self._own, self._requested, inputs.opens, inputs.written = set(), set(), Counter(), set()
        return trace


def _to_send(found: set[Mark]) -> list[Mark]:
    return [mark for mark in found if mark[0]]


def _value_of(fixture: pytest.FixtureDef[Any]) -> list[object]:
    return list(fixture.cached_result[:1]) if fixture.cached_result else []


def _uses_a_gpu() -> bool:
    return bool(namespace(sys.modules.get("torch.cuda")).get("_initialized"))

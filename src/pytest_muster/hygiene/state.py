"""Gives every test the same global state: sets defaults, undoes changes and frees GPU memory."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Generator, Iterator
from functools import cached_property
from os import chdir, environ, getcwd  # A test may patch `os`.
from typing import Any, Protocol

import pytest

from pytest_muster import options
from pytest_muster.compat.pytest_internals import collect_garbage
from pytest_muster.frameworks import torch_cuda
from pytest_muster.hygiene.observers import Observer, Span, loaded, loaded_torch
from pytest_muster.markers.requests import Requests
from pytest_muster.startup import environment

Values = dict[Any, Any]
_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"


class GlobalState(Protocol):
    """One kind of state that `Restorer` can save and restore, as keys and values."""

    def read(self) -> Values: ...

    def write(self, key: Any, value: Any) -> None:
        """`value` is None for a key that was absent."""


class EnvironmentVariables:
    def __init__(self) -> None:
        self._live = environment.raw()

    def read(self) -> Values:
        values = self._live.copy()
        values.pop(b"PYTEST_CURRENT_TEST", None)
        return values

    def write(self, key: bytes, value: bytes | None) -> None:
        _set_variable(os.fsdecode(key), None if value is None else os.fsdecode(value))


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        environ.pop(name, None)
    else:
        environ[name] = value


class Directory:
    def read(self) -> Values:
        try:
            return {"path": getcwd()}
        except FileNotFoundError:
            return {}

    def write(self, key: str, value: str | None) -> None:
        if value:
            with contextlib.suppress(FileNotFoundError):
                chdir(value)


class LogLevels:
    def read(self) -> Values:
        manager = logging.root.manager
        loggers = [logging.root, *manager.loggerDict.values()]
        levels: Values = {
            each: each.level for each in loggers if isinstance(each, logging.Logger) and each.level
        }
        return levels | {"disable": manager.disable}

    def write(self, key: Any, value: int | None) -> None:
        set_level = logging.disable if key == "disable" else key.setLevel
        set_level(value or logging.NOTSET)


class TorchDefaults:
    """Each key is the name of the torch function that sets the value."""

    def read(self) -> Values:
        if not (torch := loaded_torch()):
            return {}
        # `get_default_device` makes a tensor on the device, which may start CUDA.
        holder = vars(torch).get("_GLOBAL_DEVICE_CONTEXT")
        device = getattr(getattr(holder, "device_context", holder), "device", None)
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        return {
            "set_default_dtype": (torch.get_default_dtype(), {}),
            "set_default_device": (device, {}),
            "set_grad_enabled": (torch.is_grad_enabled(), {}),
            "use_deterministic_algorithms": (
                torch.are_deterministic_algorithms_enabled(),
                {"warn_only": warns},
            ),
        }

    def write(self, key: str, value: tuple[object, dict[str, object]] | None) -> None:
        if value and (torch := loaded_torch()):
            setting, keywords = value
            getattr(torch, key)(setting, **keywords)


class Mlflow:
    _VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID")

    def __init__(self) -> None:
        self._store_of_runs: str | None = None

    def _fluent(self) -> Any:
        return loaded("mlflow.tracking.fluent", having="_active_run_stack")

    def _service(self) -> Any:
        return loaded("mlflow.tracking._tracking_service.utils", having="_tracking_uri")

    def _runs(self) -> list[Any]:
        stack = self._fluent()._active_run_stack  # Older versions have a plain list.
        return list(stack if isinstance(stack, list) else stack.get())

    def note_store(self) -> None:
        """Record the store before teardown, because a fixture may have pointed MLflow at it."""
        is_running = self._fluent() and self._runs()
        self._store_of_runs = self._service().get_tracking_uri() if is_running else None

    def read(self) -> Values:
        if not (self._fluent() and self._service()):
            return {}
        values: Values = {("run", run.info.run_id): True for run in self._runs()}
        variables = {name: environ.get(name) for name in self._VARIABLES}
        settings = self._service()._tracking_uri, self._fluent()._active_experiment_id, variables
        return values | {"settings": settings}

    def write(self, key: Any, value: Any) -> None:
        if key == "settings" and value:
            uri, self._fluent()._active_experiment_id, variables = value
            self._service().set_tracking_uri(uri)
            for name, text in variables.items():
                _set_variable(name, text)
        elif key != "settings" and not value:
            self._end_run(key[1])

    def _end_run(self, run_id: str) -> None:
        settings = self.read()["settings"]
        self._service().set_tracking_uri(self._store_of_runs or settings[0])
        for _ in self._runs():  # Nested runs must end first.
            if any(run.info.run_id == run_id for run in self._runs()):
                # The store may be gone, but MLflow forgets the run before it asks the store.
                with contextlib.suppress(Exception):
                    self._fluent().end_run()
        self.write("settings", settings)


def _changed(before: Values, after: Values) -> list[Any]:
    if before == after:
        return []
    return [key for key in before | after if before.get(key) != after.get(key)]


class Restorer(Observer):
    """Owns the state from before each test, and restores it afterwards."""

    def __init__(self, names: set[str]) -> None:
        # MLflow comes first, as its store may depend on the directory and on variables.
        self._mlflow = Mlflow()
        parts: dict[str, GlobalState] = {
            "mlflow": self._mlflow,
            "torch": TorchDefaults(),
            "logging": LogLevels(),
            "directory": Directory(),
            "environment": EnvironmentVariables(),
        }
        self._parts = [part for name, part in parts.items() if name in names]
        self._wanted: dict[GlobalState, Values] = {}

    @contextlib.contextmanager
    def test(self, item: pytest.Item) -> Iterator[None]:
        self._wanted = {part: part.read() for part in self._parts}
        yield
        wanted, self._wanted = self._wanted, {}
        for part, values in wanted.items():
            for key in _changed(values, part.read()):
                part.write(key, values.get(key))

    def fixture(self, definition: pytest.FixtureDef[Any]) -> Span:
        # A test can ask for a wider fixture by name, in the middle of its own span.
        return (
            contextlib.nullcontext() if definition.scope == "function" else self._keeping_changes()
        )

    def first_import(self) -> Span:
        return self._keeping_changes()  # No later test would run the module's code again.

    @contextlib.contextmanager
    def _keeping_changes(self) -> Iterator[None]:
        earlier = {part: part.read() for part in self._wanted}
        yield
        for part, before in earlier.items():
            after, wanted = part.read(), self._wanted[part]
            for key in _changed(before, after):
                if key in after:
                    wanted[key] = after[key]
                else:
                    wanted.pop(key, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        __tracebackhide__ = True
        if self._mlflow in self._wanted:
            self._mlflow.note_store()
        return (yield)


def _parse_names(line: str) -> list[str]:
    if "=" in line:
        raise ValueError("expected the names of variables, without values")
    return line.replace(",", " ").split()


def _parse_level(line: str) -> tuple[str, int]:
    name, _, text = (part.strip() for part in line.rpartition("="))
    level = int(text) if text.isdecimal() else logging.getLevelName(text.upper())
    if len(name.split()) != 1 or not isinstance(level, int):
        raise ValueError("expected one LOGGER=LEVEL a line, such as urllib3=WARNING or root=INFO")
    return name, level


class Defaults(Observer):
    """Sets what every test starts with: unset variables, log levels and deterministic torch.

    Each is set once, before any fixture, so that a fixture or a test can still choose otherwise.
    """

    def __init__(self, config: pytest.Config, parts: set[str]) -> None:
        self._variables: environment.Changes = {}
        if "environment" in parts:
            for names in options.read_all(config, "unset_env", _parse_names):
                self._variables |= dict.fromkeys(names)
        levels = options.read_all(config, "log_levels", _parse_level) if "logging" in parts else []
        self._levels = {logging.getLogger(name): level for name, level in levels}
        self._waits_for_torch = "deterministic" in parts
        if self._waits_for_torch and _CUBLAS not in os.environ:
            # This cannot wait for the first test, because cuBLAS may start during collection.
            patch = pytest.MonkeyPatch()
            patch.setenv(_CUBLAS, ":4096:8")
            config.add_cleanup(patch.undo)
        self._undo: environment.Changes | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        if self._undo is None:
            self._undo = environment.apply(self._variables)
            for logger, level in self._levels.items():
                logger.setLevel(level)
        self._make_deterministic()
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        environment.apply(self._undo or {})

    @contextlib.contextmanager
    def first_import(self) -> Iterator[None]:
        levels = {logger: logger.level for logger in self._levels}
        yield
        for logger, level in levels.items():
            if logger.level != level:  # A library has set its own default.
                logger.setLevel(level)
        self._make_deterministic()

    def _make_deterministic(self) -> None:
        if self._waits_for_torch and (torch := loaded_torch()):
            self._waits_for_torch = False
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.deterministic = True
            torch.backends.cudnn.benchmark = False


def _gpu_usage() -> tuple[int, int]:
    return torch_cuda.allocated(), sum(each.reserved for each in torch_cuda.allocators().values())


def _free_gpu_memory() -> None:
    collect_garbage()
    torch_cuda.empty_cache()


class GpuCleaner:
    """A plugin that frees GPU memory around the tests that use a GPU, and only those."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_clean = False

    @cached_property
    def _requests(self) -> Requests:
        return Requests(self._config)  # By now, every conftest file has added its hooks.

    def _declares_a_gpu(self, item: pytest.Item) -> bool:
        try:
            needs = self._requests.of(item, list(item.iter_markers())).needs
        except ValueError:  # Planning the test reports the error.
            return False
        return bool(needs.gpus or needs.gpu_memory)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        is_declared = self._declares_a_gpu(item)
        if is_declared and not self._is_clean:
            _free_gpu_memory()
        before = _gpu_usage()
        result = yield  # pytest holds the fixtures' values until this returns.
        self._is_clean = is_declared or _gpu_usage() != before
        if self._is_clean:
            _free_gpu_memory()
        return result

"""The private parts of pdb, and of pytest's support for it, that a worker's prompt depends on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import pytest
from _pytest import capture, debugging

OPTIONS = ("usepdb", "trace")


def real_input(config: pytest.Config) -> int:
    """Returns the descriptor of the standard input that capture has put aside."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    captured = getattr(getattr(manager, "_global_capturing", None), "in_", None)
    return int(getattr(captured, "targetfd_save", 0))


def suspend_capture(manager: Any) -> None:
    """Suspending `capsys` or `capfd` a second time would send output to the global capture."""
    if getattr(manager._global_capturing, "_state", "") != "suspended":
        manager.suspend_fixture()
    manager.suspend_global_capture(in_=True)


@functools.cache
def restart_libedit() -> None:
    """Some Pythons have libedit as `readline`. It stays off if it was imported with no terminal."""
    if "libedit" in str(getattr(sys.modules.get("readline"), "__doc__", "")):
        del sys.modules["readline"]
        importlib.import_module("readline")


def resize_readline(columns: int, rows: int) -> None:
    """readline has measured the screen at its import, when there was none."""
    if (readline := sys.modules.get("readline")) and columns and rows:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(getattr(readline, "__file__", None)).rl_set_screen_size(rows, columns)


def turn_on(config: pytest.Config, options: tuple[str, ...]) -> None:
    """Give a worker the controller's options. It calls `post_mortem` itself, in its turn."""
    plugins = config.pluginmanager
    vars(config.option).update(dict.fromkeys(options, True))
    if plugins.hasplugin("pdbinvoke"):
        plugins.unregister(name="pdbinvoke")
    if "trace" in options and not plugins.hasplugin("pdbtrace"):
        plugins.register(debugging.PdbTrace(), "pdbtrace")


def post_mortem(node: pytest.Item, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
    debugging.PdbInvoke().pytest_exception_interact(node, call, report)


def around_creation(config: pytest.Config, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """Have `wrapper` call the function by which pytest announces a debugger and makes it."""
    owner: Any = debugging.pytestPDB
    create = owner._init_pdb

    def create_with_care(*arguments: object, **options: object) -> Any:
        manager = config.pluginmanager.get_plugin("capturemanager")
        with pytest.MonkeyPatch.context() as patch:
            if manager:
                patch.setattr(manager, "suspend", lambda in_: suspend_capture(manager))
            return create(*arguments, **options)

    def wrapped(*arguments: object, **options: object) -> Any:
        if is_in_charge(config):
            return wrapper(lambda: create_with_care(*arguments, **options))
        return create(*arguments, **options)

    owner._init_pdb = wrapped


def is_in_charge(config: pytest.Config) -> bool:
    """A test may run a pytest session of its own, whose debugger is not the user's."""
    return debugging.pytestPDB._config is config


def is_pytests(debugger: object) -> bool:
    return hasattr(debugger, "_pytest_capman")


def reads_the_terminal(debugger: Any) -> bool:
    """A test of a debugger gives it commands of its own. torch's debugger reopens the input."""
    is_usual = sys.stdin is sys.__stdin__ or isinstance(sys.stdin, capture.DontReadFromInput)
    is_reopened = getattr(sys.stdin, "name", None) == "/dev/stdin"
    return bool(debugger.use_rawinput) and (is_usual or is_reopened)


def is_stepping(debugger: Any) -> bool:
    return not debugger.quitting and getattr(debugger, "stoplineno", -1) != -1


def was_quit(debugger: object) -> bool:
    return bool(getattr(debugger, "_user_requested_quit", False))

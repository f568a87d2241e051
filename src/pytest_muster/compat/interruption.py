"""Where a signal's handler may raise an exception in order to end a test."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import pytest

_CATCHER = pytest.CallInfo.from_call.__code__
_MACHINERY = frozenset({"_pytest", "pluggy", "pytest_muster", *sys.stdlib_module_names})
# pytest expects any exception from these, as they run a test or set up a fixture.
_ENTRANCES = frozenset({"pytest_pyfunc_call", "call_fixture_func", "runtest"})


def is_safe(frame: FrameType | None) -> bool:
    """Whether the test's own code is running. An exception in pytest's would corrupt its state."""
    is_in_the_test = False
    while frame and frame.f_code is not _CATCHER:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # A suite's package may have the name of a standard one, such as `test`.
        is_rewritten = "@pytest_ar" in frame.f_globals
        is_foreign = package not in _MACHINERY or (is_rewritten and package != "pytest_muster")
        is_in_the_test |= is_foreign or frame.f_code.co_name in _ENTRANCES
        frame = frame.f_back
    return is_in_the_test and frame is not None


def waiting_greenlet() -> Any:
    """Returns the test's greenlet, if gevent or eventlet has switched away from it."""
    if not (module := sys.modules.get("greenlet")):
        return None
    root = module.getcurrent()
    while root.parent is not None:
        root = root.parent
    return root if is_safe(root.gr_frame) else None


def is_eventlet_waiting(frame: FrameType | None) -> bool:
    """Its hub passes an exception on to the test. If only left, it would resume its long sleep."""
    name = frame.f_globals.get("__name__") if frame else None
    return str(name).startswith("eventlet.hubs.")


def at_next_entrance(interrupt: Callable[[FrameType], object]) -> None:
    """Call back once, as pytest is about to run a test or set up a fixture."""

    def watch(frame: FrameType, event: str, argument: object) -> None:
        __tracebackhide__ = True
        if event == "call" and frame.f_code.co_name in _ENTRANCES:
            sys.setprofile(None)
            interrupt(frame)

    if sys.getprofile() is None:
        sys.setprofile(watch)

"""Tells which code objects have run, in any thread, without changing any of them."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from operator import methodcaller
from types import CodeType, FrameType
from typing import Any

IsWanted = Callable[[CodeType], bool]
_FREE_TOOLS = (4, 3)  # The others are reserved for debuggers, coverage, profilers and optimizers.


def watch(is_wanted: IsWanted) -> Monitor | Profilers:
    return Monitor(is_wanted) if hasattr(sys, "monitoring") else Profilers(is_wanted)


class Monitor:
    """Uses `sys.monitoring`. Each function reports once, and then runs at full speed."""

    def __init__(self, is_wanted: IsWanted) -> None:
        self._is_wanted = is_wanted
        self._started: list[CodeType] = []
        self._api = api = vars(sys)["monitoring"]
        self._events = api.events.PY_START | api.events.PY_RESUME
        self._tool = next((tool for tool in _FREE_TOOLS if api.get_tool(tool) is None), None)
        if self._tool is not None:
            api.use_tool_id(self._tool, "muster")
            for event in api.events.PY_START, api.events.PY_RESUME:
                api.register_callback(self._tool, event, self._note)
            api.set_events(self._tool, self._events)

    def _note(self, code: CodeType, offset: int) -> object:
        self._started.append(code)
        return self._api.DISABLE

    def take(self) -> list[CodeType] | None:
        """Returns what has run since the last call, or None if some of it was not seen."""
        api, tool = self._api, self._tool
        if tool is None or api.get_tool(tool) != "muster":
            return None
        is_whole = api.get_events(tool) == self._events
        # `restart_events` would upset other tools. A code object forgets that an event is disabled
        # when it is instrumented without that event, and a change of its local events forces that.
        api.set_events(tool, 0)
        started, self._started = self._started, []
        wanted = list(filter(self._is_wanted, started))
        for code in wanted:
            api.set_local_events(tool, code, api.get_local_events(tool, code) ^ api.events.PY_YIELD)
        api.set_events(tool, self._events)
        return [*wanted, *filter(self._is_wanted, _in_other_threads())] if is_whole else None

    def stop(self) -> None:
        if self._tool is not None and self._api.get_tool(self._tool) == "muster":
            self._api.set_events(self._tool, 0)
            self._api.free_tool_id(self._tool)


class Profilers:
    """Before Python 3.12, each thread gets the C profiler that is behind `cProfile`."""

    def __init__(self, is_wanted: IsWanted) -> None:
        self._is_wanted = is_wanted
        self._new = __import__("_lsprof").Profiler
        self._of_threads: list[tuple[int, Any]] = []
        self._main = self._new(subcalls=False, builtins=False)
        self._main.enable(subcalls=False, builtins=False)
        self._first: list[CodeType] = []
        threading.setprofile(self._begin_thread)

    def _begin_thread(self, frame: FrameType, *_: object) -> None:
        self._first.append(frame.f_code)
        profiler = self._new()
        self._of_threads.append((threading.get_ident(), profiler))
        profiler.enable(subcalls=False, builtins=False)

    def take(self) -> list[CodeType] | None:
        """Returns what has run since the last call, or None if some of it was not seen."""
        is_whole = sys.getprofile() is self._main and threading.getprofile() == self._begin_thread
        # A profiler lists only the calls that have returned, so the stacks are read first.
        first, self._first = self._first, []
        started = [*first, *_in_other_threads()]
        threads, alive = list(self._of_threads), sys._current_frames()
        for profiler in self._main, *(profiler for _, profiler in threads):
            started += _empty(profiler)
        self._first += _in_other_threads()  # Their profilers have now forgotten these.
        for ended in (each for each in threads if each[0] not in alive):
            self._of_threads.remove(ended)
            ended[1].disable()  # This stops the main profiler too, as freeing it later would.
        if sys.getprofile() is None:
            self._main.enable(subcalls=False, builtins=False)
        return list(filter(self._is_wanted, started)) if is_whole else None

    def stop(self) -> None:
        if threading.getprofile() == self._begin_thread:
            threading.setprofile(None)
        if id(sys.getprofile()) == id(self._main):
            self._main.disable()


def _empty(profiler: Any) -> list[CodeType]:
    """Any Python call would rearrange the profiler's tree as it is read, and hide entries.

    So no collection may run finalizers meanwhile, and `map` makes both calls without giving
    another thread a turn.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        entries, _ = map(methodcaller("__call__"), (profiler.getstats, profiler.clear))
    finally:
        if was_collecting:
            gc.enable()
    return [entry.code for entry in entries]


def _in_other_threads() -> list[CodeType]:
    """A function that began during an earlier test may be working for this one."""
    found, frames = [], sys._current_frames()
    del frames[threading.get_ident()]
    frame: FrameType | None
    for frame in frames.values():
        while frame:
            found.append(frame.f_code)
            frame = frame.f_back
    return found

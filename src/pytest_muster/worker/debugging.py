"""Notices that a debugger starts in a worker, and has it wait for its turn at the terminal.

The turn ends with each command that runs the test on, `next` included. That command may wait for
another rank, which may itself be waiting for the terminal.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import pytest

from pytest_muster.compat import debuggers, pytest_internals
from pytest_muster.protocol.messages import Departure, StopRun
from pytest_muster.worker.connection import Connection
from pytest_muster.worker.prompt import Prompt

_QUIT = "Quitting debugger"  # These are pytest's words.


class Debugging:
    """This plugin owns the worker's prompt, and suspends capture while a debugger has it."""

    def __init__(self, config: pytest.Config, connection: Connection) -> None:
        self._config = config
        self._connection = connection
        self._prompt = Prompt(connection)
        self._one_thread = threading.RLock()
        self._is_serving = False
        self._is_interacting = self._is_post_mortem = False
        self._latest: object = None  # the debugger that pytest has made for this phase
        debuggers.around_creation(config, self._create)

    def serve(self, options: tuple[str, ...]) -> None:
        """The suite has loaded. `options` are those of `debuggers.OPTIONS` that the user gave."""
        self._is_serving = True
        debuggers.turn_on(self._config, options)
        self._config.pluginmanager.register(self)
        if pdb := sys.modules.get("pdb"):
            usual = pdb.Pdb.interaction
            pdb.Pdb.interaction = lambda *given, **named: self._interact(usual, *given, **named)
        if os.environ.get("PYTHONBREAKPOINT", "") not in ("", "0", "pdb.set_trace"):
            # A wrapper around the user's function would be the frame that it debugs.
            sys.addaudithook(self._audit)

    @property
    def _can_ask(self) -> bool:
        """Between tests, the main thread reads the controller's answers."""
        connection, is_main = (
            self._connection,
            threading.current_thread() is threading.main_thread(),
        )
        return os.getpid() == connection.pid and (is_main or connection.test is not None)

    @property
    def _capture(self) -> Any:
        return self._config.pluginmanager.get_plugin("capturemanager")

    def _enter(self, *, is_post_mortem: bool = False) -> bool:
        if self._prompt.is_entered:
            return True
        if self._capture:
            debuggers.suspend_capture(self._capture)
        if not (self._prompt.enter(is_post_mortem=is_post_mortem) or is_post_mortem):
            pytest.exit(_QUIT)
        return self._prompt.is_entered

    def _create(self, create: Callable[[], Any]) -> Any:
        if not self._is_serving:  # The controller has stopped here, as it loaded the suite.
            return SimpleNamespace(set_trace=lambda frame: None)
        if not self._can_ask:
            return create()
        with self._one_thread:
            self._enter()
            self._latest = debugger = create()
        return debugger

    def _interact(self, usual: Callable[..., Any], debugger: Any, *given: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        if not (self._can_ask and debuggers.is_in_charge(self._config)):
            return usual(debugger, *given, **named)
        with self._one_thread:
            is_pytests = debuggers.is_pytests(debugger)
            is_ours = (
                is_pytests or self._prompt.is_entered or debuggers.reads_the_terminal(debugger)
            )
            if self._is_interacting or not is_ours:
                return usual(debugger, *given, **named)
            writes_to_capture = debugger.stdout is sys.stdout
            self._enter()
            if writes_to_capture:
                debugger.stdout = sys.stdout
            how: Departure = "resumed"
            self._is_interacting = True
            try:
                result = usual(debugger, *given, **named)
                how = "stepping" if debuggers.is_stepping(debugger) else "resumed"
            except pytest.exit.Exception:
                how = "quit"
                raise
            finally:
                self._is_interacting = False
                if not self._is_post_mortem:
                    self._leave(how, resumes_capture=not is_pytests)
            return result

    def _leave(self, how: Departure, *, resumes_capture: bool) -> None:
        self._prompt.leave(how)
        if resumes_capture and self._capture:
            self._capture.resume()

    def _audit(self, event: str, arguments: object) -> None:
        """Lend the terminal to the function that PYTHONBREAKPOINT names, until it returns."""
        if event != "builtins.breakpoint" or not self._can_ask or self._prompt.is_entered:
            return
        caller, profiler = sys._getframe(1), sys.getprofile()
        position = caller.f_lasti

        def watch(frame: FrameType, event: str, argument: object) -> None:
            if caller.f_lasti != position:
                sys.setprofile(profiler if callable(profiler) else None)
                if self._prompt.is_entered:
                    self._leave("stepping", resumes_capture=self._latest is None)

        self._enter()
        sys.setprofile(watch)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> None:
        debugger, self._latest = self._latest, None
        if self._prompt.is_entered and self._can_ask and not self._is_interacting:
            self._prompt.leave("resumed")  # This debugger is not built on pdb.
        if debuggers.was_quit(debugger) and self._config.option.trace and not call.excinfo:
            pytest.exit(_QUIT)  # After Ctrl-D, pytest would pass the test that it has cut short.

    def pytest_exception_interact(
        self, node: pytest.Item, call: pytest.CallInfo[Any], report: pytest.TestReport
    ) -> None:
        if not (self._config.getoption("usepdb", False) and self._can_ask):
            return
        is_subtest = pytest_internals.inside_phase(sys._getframe())
        how: Departure = "examined"
        self._is_post_mortem = True
        try:
            if self._enter(is_post_mortem=True):
                debuggers.post_mortem(node, call, report)
        except pytest.exit.Exception as stop:
            how = "quit"
            if is_subtest:
                raise
            # The test goes on to its teardown, so that its failure is reported.
            self._connection.send(StopRun("exit", stop.msg, stop.returncode))
            node.session.shouldstop = stop.msg
        finally:
            self._is_post_mortem, self._latest = False, None
            self._prompt.leave(how)

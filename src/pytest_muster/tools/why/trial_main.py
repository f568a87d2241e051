"""What runs in a trial's process: some tests in order, with a report on one of them."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_muster import keys
from pytest_muster.compat import cpython, pytest_internals, xdist
from pytest_muster.config.ids import bare_id
from pytest_muster.processes import memo, python
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.output import redirect
from pytest_muster.startup import environment, lifecycle, serving
from pytest_muster.startup.hidden import HiddenModules
from pytest_muster.startup.preloading import Preloader

# A trial must not write over the files of the real run, stop early, or wait for a debugger.
_OVERRULED = {
    "xmlpath": None, "htmlpath": None, "muster_html": None, "muster_history": "off",
    "log_file": os.devnull, "no_cov": True, "cacheclear": False, "maxfail": 0, "stepwise": False,
    "usepdb": False, "trace": False,
}  # fmt: skip
_SPEC_OF_MAIN = ModuleSpec("pytest.__main__", None)


class TrialTestStarted(NamedTuple):
    test: str


class TargetResult(NamedTuple):
    """The target's result."""

    outcome: str  # passed, failed or skipped
    message: str


class NoSideEffects:
    """A plugin that keeps a session from writing a real run's files or waiting for input."""

    def __init__(self, base_temp: Path, *, serial: bool) -> None:
        self._base_temp = base_temp
        self._serial = serial
        self.given_processes: int | str | None = None  # the value of `-n`
        self.given_history: str | None = None

    def _overrule(self, given: Any) -> None:
        vars(given).update({name: _OVERRULED[name] for name in _OVERRULED.keys() & vars(given)})

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        early_config.stash[keys.IS_TRIAL] = True
        given = early_config.known_args_namespace
        self._overrule(given)
        self.given_processes = getattr(given, "numprocesses", None)
        if self._serial:
            given.numprocesses = 0  # No controller starts under `-n0`.
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self.given_history = getattr(config.option, "muster_history", None)
        self._overrule(config.option)
        config.option.basetemp = self._base_temp
        self.given_processes = getattr(config.option, "numprocesses", None)
        if self._serial:
            config.known_args_namespace.numprocesses = 0
            xdist.stand_down(config)
        return (yield)


class ResultReporter:
    """A plugin that puts the tests in order, and sends the target's result to the owner."""

    def __init__(self, channel: Channel, target: str, order: Sequence[str] | None) -> None:
        """Without an `order`, tests run as the command line has them."""
        self._channel = channel
        self._target = target
        self._order = order
        self._pid = os.getpid()
        self._ids: dict[str, str] = {}
        self._result = TargetResult("passed", "")

    def _arrange(self, session: pytest.Session) -> None:
        self._ids = {item.nodeid: bare_id(item) for item in session.items}
        if self._order is not None:
            items = {bare_id(item): item for item in session.items}
            session.items = [items[test] for test in self._order if test in items]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        session.config.option.continue_on_collection_errors |= self._order is not None
        self._arrange(session)
        return (yield)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._channel.send(TrialTestStarted(self._ids.get(nodeid, nodeid)))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # A test has forked, and its child has returned to pytest.
        if self._ids.get(report.nodeid) != self._target:
            return
        is_skip = report.skipped and type(report) is pytest.TestReport
        if self._result.outcome != "failed" and (report.failed or is_skip):
            self._result = TargetResult(report.outcome, _summary(report))
        if report.failed or report.when == "teardown":
            self._channel.send(self._result)


def _summary(report: pytest.TestReport) -> str:
    if hasattr(report, "wasxfail"):
        return "it is expected to fail"
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return pytest_internals.first_line_of_failure(report)


class TrialSpec(NamedTuple):
    arguments: list[str]
    target: str
    order: list[str] | None
    in_new_interpreter: bool
    variables: environment.Changes  # to apply before that interpreter starts


def serve(run_folder: str, channel: str) -> NoReturn:
    """The main function of the template that trials are forked from."""
    preloader = Preloader()
    forked = serving.wait_for_fork(Channel(adopt(int(channel))), Path(run_folder), preloader)
    os.close(forked.tickets)
    for stream in 1, 2:
        redirect(stream, Path(forked.folder, "output"))
    serving.forget_our_hash_seed()
    if (spec := memo.read(forked.shared[0])).in_new_interpreter:
        environment.apply(spec.variables)
        for descriptor in forked.channel, forked.shared[0]:
            os.set_inheritable(descriptor, True)
        command = python.command(
            __name__, "run", forked.folder, forked.channel, forked.shared[0],
            path=sys.path, flags=cpython.interpreter_flags(),
        )  # fmt: skip
        os.execv(sys.executable, command)
    lifecycle.reset_after_fork(preloader)
    run(forked.folder, str(forked.channel), str(forked.shared[0]), preloader)


def run(folder: str, descriptor: str, spec: str, preloader: Preloader | None = None) -> NoReturn:
    arguments, target, order, *_ = memo.read(int(spec))
    os.close(int(spec))
    channel, preloader = Channel(adopt(int(descriptor))), preloader or Preloader()
    HiddenModules(preloader, channel.send)
    sys.argv[:] = ["pytest", *arguments]
    vars(sys.modules["__main__"]).update(__file__=pytest.__file__, __spec__=_SPEC_OF_MAIN)
    no_side_effects = NoSideEffects(Path(folder, "tmp"), serial=order is not None)
    status = pytest.main(
        arguments, plugins=[no_side_effects, ResultReporter(channel, target, order)]
    )
    lifecycle.end_interpreter(preloader, int(status))

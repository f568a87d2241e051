"""Collects the suite once, in this process, and holds the inquiry where the tests would run."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from pytest_muster import keys, options
from pytest_muster.compat import timeouts
from pytest_muster.config.ids import bare_id
from pytest_muster.config.settings import Settings
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.history.records import Run
from pytest_muster.markers.requests import Requests
from pytest_muster.processes.output import sent_to, tail
from pytest_muster.selection.nearest import Names
from pytest_muster.startup.imports import ImportLog
from pytest_muster.tools.why import orders, subject
from pytest_muster.tools.why.commands import Commands, without_shuffling
from pytest_muster.tools.why.inquiry import Finding, Inquiry, InquiryError
from pytest_muster.tools.why.subject import Harmless
from pytest_muster.tools.why.trials import Trials

_USUAL_LIMIT = 60.0
_LEAST_PATIENCE = 120.0
_LINES_SHOWN = 25


@dataclass(frozen=True)
class Question:
    test: str
    arguments: Sequence[str]
    runs: int | None
    timeout: float | None
    last_run: Callable[[pytest.Config, str | None, str], Run | None]  # --muster-history, a test


@dataclass
class Answer:
    test: str
    finding: Finding
    trials: int
    not_forked_because: str | None
    left_out: dict[str, str]
    recorded_arguments: list[str] = field(default_factory=list)


class PytestError(InquiryError):
    """pytest never got as far as the test. `lines` are its last words."""

    def __init__(self, message: str, lines: Sequence[str]) -> None:
        super().__init__(message)
        self.lines = lines


def ask(question: Question, say: Callable[[str], None]) -> Answer:
    with tempfile.TemporaryDirectory(prefix="muster-why-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        host = _Host(question, folder, say)
        sys.argv[:] = ["pytest", *question.arguments]
        with sent_to(folder / "output"):
            try:
                code = pytest.main(list(question.arguments), plugins=[host.harmless, host])
            finally:
                sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        if host.answer:
            return host.answer
        if host.error:
            raise host.error
        if code == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        lines = tail(folder / "output").strip().splitlines()[-_LINES_SHOWN:]
        raise PytestError(f"pytest ended with status {int(code)} before it ran the test", lines)


class _Host:
    def __init__(self, question: Question, folder: Path, say: Callable[[str], None]) -> None:
        self.answer: Answer | None = None
        self.error: Exception | None = None
        self.harmless = Harmless(folder / "tmp", serial=True)
        self._question = question
        self._say = say
        self._origin = keys.InitialState()
        self._began = time.monotonic()
        file, *self._names = question.test.split("::", 1)
        self._file = Path(os.path.abspath(file))
        self._arguments = list(question.arguments)
        self._collection_errors: list[pytest.CollectReport] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        self._imports = ImportLog()
        early_config.add_cleanup(self._imports.stop)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        paths = {Path(os.path.abspath(each.partition("::")[0])) for each in config.args}
        if self._file.is_file() and paths.isdisjoint([self._file, *self._file.parents]):
            given = config.args_source is config.ArgsSource.ARGS
            self._arguments += [*([] if given else config.args), str(self._file)]
            config.args.append(str(self._file))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._imports.stop()
        try:
            self.answer = self._inquire(session, self._find(session))
        except Exception as error:  # pytest would print it where nobody looks
            self.error = error
        return True

    def _find(self, session: pytest.Session) -> pytest.Item:
        test, similar = self._question.test, []
        for item in session.items:
            names = bare_id(item).split("::", 1)[1:]
            if test in (item.nodeid, bare_id(item)) or (item.path, names) == (
                self._file,
                self._names,
            ):
                return item
            if item.path == self._file:
                similar.append(bare_id(item))
        for report in self._collection_errors:
            if session.config.rootpath / report.fspath in (self._file, *self._file.parents):
                lines = report.longreprtext.splitlines()[-_LINES_SHOWN:]
                raise PytestError(f"{report.nodeid} cannot be collected", lines)
        nearest = Names(similar or map(bare_id, session.items)).nearest(test)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise InquiryError(f"no selected test has the id {test}{hint}")

    def _inquire(self, session: pytest.Session, item: pytest.Item) -> Answer:
        question, target = self._question, bare_id(item)
        run = question.last_run(session.config, self.harmless.given_history, target)
        places = _places(session)
        arguments = [*self._arguments, *without_shuffling(session.config)]
        policy = self._policy(session)
        trials = Trials(policy, target, arguments, self._limits(session, run))
        commands = Commands(
            session, question.arguments, was_distributed=self.harmless.was_distributed
        )
        collected = list(places)
        candidates = {f"run {run.id}": orders.earlier_in(run, target)} if run else {}
        candidates["collection"] = collected[: collected.index(target)]
        # A shuffled or parallel run that left no history may have run any test first.
        candidates["collection, with this test last"] = [t for t in collected if t != target]
        to_try: dict[str, list[str]] = {}
        for name, tests in candidates.items():
            company = [test for test in tests if places.get(test) == places[target]]
            if company not in to_try.values():
                to_try[name] = company
        inquiry = Inquiry(trials, commands, question.runs, self._say)
        finding = inquiry.explain(to_try)
        recorded = list(run.settings.arguments) if run else []
        why_cold = "of --muster-start=spawn" if policy.mode == "spawn" else None
        return Answer(target, finding, trials.count, why_cold, inquiry.left_out, recorded)

    def _policy(self, session: pytest.Session) -> StartPolicy:
        config = session.config
        config.stash[keys.INITIAL_STATE] = self._origin
        settings = Settings.read(config)
        settings = replace(settings, start="spawn" if settings.start == "spawn" else "preload")
        policy = StartPolicy(config, settings, self._say, main=subject.__name__)
        policy.libraries.log = self._imports
        policy.record_collection(session)
        return policy

    def _limits(self, session: pytest.Session, run: Run | None) -> Callable[[str | None], float]:
        config, given = session.config, self._question.timeout
        configured = options.read(config, "timeout", timeouts.parse_seconds, None)
        default = timeouts.default_limit(config, configured)
        attempts = run.attempts if run else ()
        durations = {each.test: each.duration for each in attempts if not each.cause}
        limits: dict[str | None, float] = {}
        for item in session.items:
            test, limit = bare_id(item), default
            if marker := item.get_closest_marker("timeout"):
                with contextlib.suppress(ValueError):
                    limit = timeouts.marked_limit(marker, default)
            usual = max(_USUAL_LIMIT, 5 * durations.get(test, 0))
            limits[test] = given or (limit.seconds if math.isfinite(limit.seconds) else usual)
        patience = max(_LEAST_PATIENCE, 10 * (time.monotonic() - self._began))
        return lambda test: limits.get(test, patience)


_HERE = ("", 1)


def _places(session: pytest.Session) -> dict[str, object]:
    """For each test, a value that it has in common with those that can share its process."""
    requests = Requests(session.config)
    places: dict[str, object] = {}
    for item in session.items:
        places[bare_id(item)] = _HERE
        with contextlib.suppress(ValueError):
            request = requests.of(item, list(item.iter_markers()))
            places[bare_id(item)] = (
                item if request.needs.isolated else (request.backend, request.ranks)
            )
    return places

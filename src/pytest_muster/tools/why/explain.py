"""Collects the suite once, in this process, and searches for the cause in place of a run."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from pytest_muster import keys, options
from pytest_muster.compat import timeouts
from pytest_muster.config.ids import bare_id
from pytest_muster.config.settings import Settings
from pytest_muster.controller.loading import LoadingPlugin, SuiteLoad
from pytest_muster.history.records import Run
from pytest_muster.markers.requests import Requests
from pytest_muster.processes.output import sent_to, tail
from pytest_muster.selection.collected import Names
from pytest_muster.startup import environment
from pytest_muster.tools.why import predecessors, trial_main
from pytest_muster.tools.why.commands import Commands, without_shuffling
from pytest_muster.tools.why.search import CauseSearch, Finding, SearchError
from pytest_muster.tools.why.trial_main import NoSideEffects
from pytest_muster.tools.why.trials import Trials
from pytest_muster.util.text import file_of

_USUAL_LIMIT = 60.0
_LINES_SHOWN = 25
_ORDINARY_WORKER = ("", 1)  # no back end, one rank


@dataclass(frozen=True)
class Question:
    test: str
    arguments: Sequence[str]
    runs: int | None
    timeout: float | None
    # Its arguments are the config, the value of --muster-history and the test.
    last_run: Callable[[pytest.Config, str | None, str], Run | None]


@dataclass
class Answer:
    test: str
    finding: Finding
    trials: int
    not_forked_because: str | None
    left_out: dict[str, str]
    recorded_arguments: list[str] = field(default_factory=list)


class PytestError(SearchError):
    """pytest never got as far as the test. `lines` are its last output."""

    def __init__(self, message: str, lines: Sequence[str]) -> None:
        super().__init__(message)
        self.lines = lines


def ask(question: Question, say: Callable[[str], None]) -> Answer:
    with tempfile.TemporaryDirectory(prefix="muster-why-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        explainer = _Explainer(question, folder, say)
        sys.argv[:] = ["pytest", *question.arguments]
        with sent_to(folder / "output"):
            try:
                code = pytest.main(
                    list(question.arguments), plugins=[explainer.no_side_effects, explainer]
                )
            finally:
                sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        if explainer.answer:
            return explainer.answer
        if explainer.error:
            raise explainer.error
        if code == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        lines = tail(folder / "output").strip().splitlines()[-_LINES_SHOWN:]
        raise PytestError(f"pytest ended with status {int(code)} before it ran the test", lines)


class _Explainer(LoadingPlugin):
    """Owns the session that collects the suite, and the answer that it arrives at."""

    def __init__(self, question: Question, folder: Path, say: Callable[[str], None]) -> None:
        super().__init__(self._begin_load)
        self.answer: Answer | None = None
        self.error: Exception | None = None
        self.no_side_effects = NoSideEffects(folder / "tmp", serial=True)
        self._question = question
        self._say = say
        self._origin = keys.InitialState()
        file, *self._names = question.test.split("::", 1)
        self._file = Path(os.path.abspath(file))
        self._arguments = list(question.arguments)

    def _begin_load(self, config: pytest.Config) -> SuiteLoad:
        # The number of threads that a worker gets depends on `-n`.
        config.known_args_namespace.numprocesses = self.no_side_effects.given_processes or None
        try:
            settings = Settings.read(config)
        except pytest.UsageError as error:
            self.error = error
            raise
        finally:
            config.known_args_namespace.numprocesses = 0
        settings = replace(settings, start="spawn" if settings.start == "spawn" else "preload")
        config.stash[keys.INITIAL_STATE] = self._origin
        # A failure under plain pytest happened without the variables that a controller sets.
        has_controller = options.wants_controller(config) and (
            self.no_side_effects.given_processes != 0
        )
        return SuiteLoad(
            config, settings, self._say, template_main=trial_main.__name__,
            sets_variables=has_controller,
        )  # fmt: skip

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        paths = {Path(os.path.abspath(file_of(each))) for each in config.args}
        if self._file.is_file() and paths.isdisjoint([self._file, *self._file.parents]):
            given = config.args_source is config.ArgsSource.ARGS
            self._arguments += [*([] if given else config.args), str(self._file)]
            config.args.append(str(self._file))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        try:
            self.load.finish(session)
            self.answer = self._search(session, self._find(session))
        except Exception as error:  # pytest's own output is not shown.
            self.error = error
        return True

    def _find(self, session: pytest.Session) -> pytest.Item:
        test, similar = self._question.test, []
        for item in session.items:
            names = bare_id(item).split("::", 1)[1:]
            is_same_path = item.path == self._file and names == self._names
            if is_same_path or test in (item.nodeid, bare_id(item)):
                return item
            if item.path == self._file:
                similar.append(bare_id(item))
        for report in self.collection_errors:
            if session.config.rootpath / report.fspath in (self._file, *self._file.parents):
                lines = report.longreprtext.splitlines()[-_LINES_SHOWN:]
                raise PytestError(f"{report.nodeid} cannot be collected", lines)
        nearest = Names(similar or map(bare_id, session.items)).nearest(test)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise SearchError(f"no selected test has the id {test}{hint}")

    def _search(self, session: pytest.Session, item: pytest.Item) -> Answer:
        question, target = self._question, bare_id(item)
        run = question.last_run(session.config, self.no_side_effects.given_history, target)
        kinds = _process_kinds(session)
        arguments = [*self._arguments, *without_shuffling(session.config)]
        policy = self.load.policy
        worker_environment = session.config.stash[keys.INITIAL_STATE].environment
        undo = environment.changes(worker_environment, self._origin.environment)
        trials = Trials(policy, target, arguments, self._limits(session, run), undo)
        was_distributed = bool(self.no_side_effects.given_processes)
        commands = Commands(session, question.arguments, was_distributed=was_distributed)
        collected = list(kinds)
        candidates = {f"run {run.id}": predecessors.earlier_in(run, target)} if run else {}
        candidates["collection"] = collected[: collected.index(target)]
        # A shuffled or parallel run that left no history may have run any test first.
        candidates["collection, with this test last"] = [t for t in collected if t != target]
        to_try: dict[str, list[str]] = {}
        for name, tests in candidates.items():
            earlier = [test for test in tests if kinds.get(test) == kinds[target]]
            if earlier not in to_try.values():
                to_try[name] = earlier
        search = CauseSearch(trials, commands, question.runs, self._say)
        finding = search.explain(to_try)
        recorded = list(run.settings.arguments) if run else []
        why_not_forked = "of --muster-start=spawn" if policy.mode == "spawn" else None
        return Answer(target, finding, trials.count, why_not_forked, search.left_out, recorded)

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
        return lambda test: limits.get(test, self.load.seconds_to_start())


def _process_kinds(session: pytest.Session) -> dict[str, object]:
    """For each test, a value that it has in common with those that can share its process."""
    requests = Requests(session.config)
    kinds: dict[str, object] = {}
    for item in session.items:
        kinds[bare_id(item)] = _ORDINARY_WORKER
        with contextlib.suppress(ValueError):
            request = requests.of(item, list(item.iter_markers()))
            kinds[bare_id(item)] = (
                item if request.needs.isolated else (request.backend, request.ranks)
            )
    return kinds

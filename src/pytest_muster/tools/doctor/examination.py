"""Loads the suite to see what a run would do."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

import pytest

from pytest_muster import keys, options
from pytest_muster.compat import pytest_internals, xdist
from pytest_muster.config.settings import Settings
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.markers.requests import Request, Requests
from pytest_muster.processes import tree
from pytest_muster.startup import rules
from pytest_muster.startup.fork_mode import ForkWatch
from pytest_muster.tools.doctor import apart, dry_run, equipment
from pytest_muster.tools.doctor.findings import Findings, Obstacle, Problem, Start
from pytest_muster.tools.doctor.rehearsal import Rehearsal
from pytest_muster.tools.doctor.stopwatch import Stopwatch

_FIX_FOR_FORK = "move that into a fixture, or leave out --muster-start=fork"
_FIX_FOR_LIBRARY = "none is needed; to save its time, import it only in the tests that use it"
_FIX_FOR_WORKERS = "take ports, locks and files of fixed names in a session fixture"
_LINES_SHOWN = 25


def examine(arguments: Sequence[str], folder: Path) -> Findings:
    call = apart.Call(functools.partial(_look, arguments, folder), keys.InitialState(), folder)
    tree.kill_descendants()
    findings = call.told or Findings(equipment.survey())
    if call.told is None or not call.returned or call.code == pytest.ExitCode.INTERNAL_ERROR:
        findings.problems.append(_early_end(call))
    if error := findings.machine.gpu_error:
        hint = "hint: to run without GPUs, set CUDA_VISIBLE_DEVICES to nothing"
        message = f"the GPU driver does not work: {error}"
        findings.problems.append(Problem(message, pytest.ExitCode.USAGE_ERROR, [hint]))
    return findings


def _early_end(call: apart.Call[Findings]) -> Problem:
    lines = call.output.strip().splitlines()
    if call.returned:
        message = "pytest ended before it had collected the suite"
        return Problem(message, call.code or pytest.ExitCode.USAGE_ERROR, lines[-_LINES_SHOWN:])
    # A crash's stack has the innermost frame first.
    stack = next((at for at, line in enumerate(lines) if "Fatal Python error" in line), None)
    shown = lines[-_LINES_SHOWN:] if stack is None else lines[stack : stack + _LINES_SHOWN]
    message = f"pytest {tree.describe_exit(call.code)} while it loaded the suite"
    return Problem(message, pytest.ExitCode.INTERNAL_ERROR, shown)


def _look(arguments: Sequence[str], folder: Path, tell: Callable[[Findings], None]) -> int:
    examiner = _Examiner(tell)
    return dry_run.load(arguments, folder, examiner, examiner.stopwatch)


class _Examiner:
    """A plugin that does what the controller does while a suite loads."""

    def __init__(self, tell: Callable[[Findings], None]) -> None:
        self.stopwatch = Stopwatch()
        self._tell = tell
        self._errors: list[pytest.CollectReport] = []
        self._has_debugger = False
        self._has_begun = False

    def _begin(self, config: pytest.Config) -> None:
        self._has_begun = True
        self._settings = Settings.read(config)
        rules.set_variables(config, self._settings.threads)
        self._policy = StartPolicy(config, self._settings, lambda text: None)
        self._fork_watch = ForkWatch(config) if self._settings.mode == "fork" else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        if keys.INITIAL_STATE in early_config.stash:
            self._begin(early_config)
            self._policy.libraries.watch()

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        if not self._has_begun:  # A conftest file has loaded muster.
            self._begin(config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        xdist.pose_as_controller(session.config)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_load_initial_conftests")
    def pytest_before_options_are_overruled(self, early_config: pytest.Config) -> Generator[None]:
        given = vars(early_config.known_args_namespace)
        self._has_debugger = bool(given.get("usepdb") or given.get("trace"))
        if "muster_html" in given and options.is_set(early_config, "html"):
            from pytest_muster.reports.page.plugin import page_path

            page_path(early_config)  # refuses what a run would
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._policy.libraries.stop_watching()
        config, collection = session.config, self.stopwatch.read(session)
        added = [name for backends in config.hook.pytest_muster_backends() for name in backends]
        findings = Findings(equipment.survey(self._settings, added), None, collection)
        findings.problems += _collection_problems(session, self._errors)
        requests, refusals = _requests(session)
        findings.problems += refusals
        self._tell(findings)
        findings.start = self._start(session, list(requests.values()), collection.seconds)
        self._tell(findings)
        return True

    def _start(self, session: pytest.Session, requests: list[Request], seconds: float) -> Start:
        config, settings, policy = session.config, self._settings, self._policy
        if xdist.distribution(config)[0] == 0 or self._has_debugger:
            return Start(settings.start, None, None, [])
        ranks = max((request.ranks for request in requests if request.backend), default=0)
        mode = settings.mode
        start = Start(settings.start, mode, mode if ranks else None, [], bool(settings.cluster))
        if self._fork_watch:
            self._fork_watch.conclude()
            if hazard := self._fork_watch.hazard:
                start.obstacles.append(Obstacle("fork", False, *hazard, _FIX_FOR_FORK))
            return start
        policy.record_collection(session)
        rehearsal = Rehearsal(config, policy, settings.slots, seconds)
        has_workers = any(not request.backend for request in requests)
        if has_workers and not rehearsal.can_load(0):
            start.workers = None
            deed = "cannot load the suite, although the first process can"
            start.obstacles.append(Obstacle("workers", False, "a worker", deed, _FIX_FOR_WORKERS))
            return start
        if ranks:
            rehearsal.can_load(ranks)
        start.libraries = sorted({e.module.partition(".")[0] for e in policy.library_order()[0]})
        start.obstacles += [
            Obstacle("preload", only_for_ranks, f"importing {module}", reason, _FIX_FOR_LIBRARY)
            for module, (reason, only_for_ranks, _) in policy.libraries.left_out.items()
            if reason
        ]
        return start


def _collection_problems(
    session: pytest.Session, errors: list[pytest.CollectReport]
) -> list[Problem]:
    if not errors and not session.items:
        return [Problem("no tests are selected", pytest.ExitCode.NO_TESTS_COLLECTED)]
    goes_on = session.config.option.continue_on_collection_errors
    code = pytest.ExitCode.TESTS_FAILED if goes_on else pytest.ExitCode.INTERRUPTED
    return [
        Problem(f"{each.nodeid or '.'} cannot be collected", code, _gist(each)) for each in errors
    ]


def _gist(report: pytest.CollectReport) -> list[str]:
    lines = report.longreprtext.splitlines()
    return ([line[4:] for line in lines if line.startswith("E   ")] or lines)[-_LINES_SHOWN:]


def _requests(session: pytest.Session) -> tuple[dict[pytest.Item, Request], list[Problem]]:
    """What each test that can start asks for, and why the others cannot."""
    reader, requests = Requests(session.config), {}
    refused: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for item in session.items:
        try:
            request = reader.of(item, list(item.iter_markers()))
            if not (missing := rules.missing_framework(request.backend)):
                requests[item] = request
            elif pytest_internals.skip_reason(item) is None:
                raise ValueError(missing)
        except ValueError as error:
            refused[str(error)] += 1
            examples.setdefault(str(error), item.nodeid)
    return requests, [
        Problem(
            f"{examples[reason]}{f' and {count - 1} more' * (count > 1)} cannot run",
            pytest.ExitCode.TESTS_FAILED,
            [reason],
        )
        for reason, count in refused.items()
    ]

"""A pytest session that loads the suite as one with `--muster` does, and stops before any test."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

import pytest

from pytest_muster import keys, options
from pytest_muster.compat import pytest_internals, xdist
from pytest_muster.config.settings import Settings
from pytest_muster.controller.loading import LoadingPlugin, SuiteLoad
from pytest_muster.markers.requests import Request, Requests
from pytest_muster.startup import rules
from pytest_muster.tools.doctor.child_check import check_children
from pytest_muster.tools.doctor.findings import (
    Findings,
    Obstacle,
    Problem,
    StartSummary,
    detect_machine,
)
from pytest_muster.tools.doctor.stopwatch import Stopwatch
from pytest_muster.tools.doctor.worker_check import WorkerCheck
from pytest_muster.tools.why.trial_main import NoSideEffects

_FIX_FOR_FORK = "move that into a fixture, or leave out --muster-start=fork"
_FIX_FOR_LIBRARY = "none is needed; to save its time, import it only in the tests that use it"
_FIX_FOR_WORKERS = "take ports, locks and files of fixed names in a session fixture"
LINES_SHOWN = 25
# The doctor imports muster before pytest starts, and that warning is not the suite's fault.
_NO_REWRITE_WARNING = ("-W", "ignore::pytest.PytestAssertRewriteWarning")


def run(arguments: Sequence[str], folder: Path, save: Callable[[Findings], None]) -> int:
    """`save` gets the findings whenever there are more, as the process may die at any time."""
    at = arguments.index("--") if "--" in arguments else len(arguments)
    sys.argv[:] = ["pytest", "--muster", *arguments]
    dry_run = _DryRun(save)
    plugins = [NoSideEffects(folder / "tmp", serial=False), dry_run, dry_run.stopwatch]
    return pytest.main(
        ["--muster", *arguments[:at], *_NO_REWRITE_WARNING, *arguments[at:]], plugins
    )


class _DryRun(LoadingPlugin):
    """Owns the doctor's pytest session, and what is found out in it."""

    def __init__(self, save: Callable[[Findings], None]) -> None:
        super().__init__(lambda config: SuiteLoad(config, Settings.read(config), lambda text: None))
        self.stopwatch = Stopwatch()
        self._save = save

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_cmdline_main")
    def pytest_before_configuring(self, config: pytest.Config) -> Generator[None, object, object]:
        config.option.update_snapshots = False  # syrupy would delete every snapshot as unused.
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        xdist.pose_as_controller(session.config)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_load_initial_conftests")
    def pytest_before_options_are_overruled(self, early_config: pytest.Config) -> Generator[None]:
        early_config.stash[keys.IN_WORKER] = True  # No controller starts in a worker.
        given = vars(early_config.known_args_namespace)
        if "muster_html" in given and options.is_set(early_config, "html"):
            from pytest_muster.reports.page.plugin import page_path

            page_path(early_config)  # This refuses any path that a run would refuse.
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        # This is set only now, because a suite may load less under --collect-only.
        session.config.option.collectonly = True
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        config, collection = session.config, self.stopwatch.read(session)
        self.load.finish(session)
        added = [name for backends in config.hook.pytest_muster_backends() for name in backends]
        findings = Findings(detect_machine(self.load.settings, added), None, collection)
        findings.problems += _collection_problems(session, self.collection_errors)
        requests, refusals, findings.backends_used = _requests(session)
        findings.problems += refusals
        self._save(findings)
        findings.start = self._start(session, list(requests.values()))
        self._save(findings)
        if findings.start.workers:
            findings.children = check_children(self.load, requests)
            self._save(findings)
        return True

    def _start(self, session: pytest.Session, requests: list[Request]) -> StartSummary:
        config, settings, policy = session.config, self.load.settings, self.load.policy
        if xdist.distribution(config)[0] == 0:
            return StartSummary(settings.start, None, None, [])
        ranks = max((request.ranks for request in requests if request.backend), default=0)
        mode = policy.mode
        start = StartSummary(
            settings.start, mode, mode if ranks else None, [], bool(settings.cluster)
        )
        if fork_watch := self.load.fork_watch:
            fork_watch.conclude()
            if hazard := fork_watch.hazard:
                start.obstacles.append(Obstacle("fork", False, *hazard, _FIX_FOR_FORK))
            return start
        check = WorkerCheck(config, self.load)
        has_workers = any(not request.backend for request in requests)
        if has_workers and not check.can_load(0):
            start.workers = None
            deed = "cannot load the suite, although the first process can"
            start.obstacles.append(Obstacle("workers", False, "a worker", deed, _FIX_FOR_WORKERS))
            return start
        if ranks:
            check.can_load(ranks)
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
        Problem(f"{each.nodeid or '.'} cannot be collected", code, _error_lines(each))
        for each in errors
    ]


def _error_lines(report: pytest.CollectReport) -> list[str]:
    lines = report.longreprtext.splitlines()
    return ([line[4:] for line in lines if line.startswith("E   ")] or lines)[-LINES_SHOWN:]


def _requests(
    session: pytest.Session,
) -> tuple[dict[pytest.Item, Request], list[Problem], list[str]]:
    """What each test that can start asks for, why the others cannot, and the back ends of all."""
    reader, requests = Requests(session.config), {}
    refused: Counter[str] = Counter()
    examples: dict[str, str] = {}
    backends: set[str] = set()
    for item in session.items:
        if "mpi_pool_executor" in getattr(item, "fixturenames", ()):
            backends.add("mpi")  # A pool needs what this back end needs.
        try:
            request = reader.of(item, list(item.iter_markers()))
            backends.add(request.backend)
            if not (missing := rules.missing_framework(request.backend)):
                requests[item] = request
            elif pytest_internals.skip_reason(item) is None:
                raise ValueError(missing)
        except ValueError as error:
            refused[str(error)] += 1
            examples.setdefault(str(error), item.nodeid)
    problems = []
    for reason, count in refused.items():
        tests = f"{examples[reason]} and {count - 1} more" if count > 1 else examples[reason]
        problems.append(Problem(f"{tests} cannot run", pytest.ExitCode.TESTS_FAILED, [reason]))
    return requests, problems, sorted(filter(None, backends))

"""`--muster-html`: writes the page when the controller's run is over."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_muster import keys, options
from pytest_muster.config.run_notes import at_exit
from pytest_muster.config.settings import history_location
from pytest_muster.history.arguments import arguments_to_show
from pytest_muster.history.recorder import History
from pytest_muster.history.records import CASE, JOB, Metric, Run
from pytest_muster.keys import SUITE_PROPERTIES
from pytest_muster.reports.page.content import tally_of
from pytest_muster.reports.page.document import CaseList, write_document, write_page
from pytest_muster.util.outputs import PAGE, check_output, is_stream

_UNFINISHED = """<main><h1>This run is still going, or was killed</h1>
<p>Or it could not start, and its log says why.
<code>muster report --html FILE</code> shows what its history holds so far.</p></main>"""
_NO_WORKERS = """<main><h1>This run has no page</h1>
<p>It had no workers, so its verdicts are only in its log and its JUnit report.</p></main>"""


def page_path(config: pytest.Config) -> Path:
    typed = options.on_command_line(config, "html")
    base = config.invocation_params.dir if typed else config.rootpath

    def parse(text: str) -> Path:
        path = base / os.path.expanduser(text)
        if os.path.isdir(path):
            raise ValueError("expected a file, and this is a folder")
        if path.suffix == ".py":  # `--muster-html test_ops.py` would overwrite the tests.
            raise ValueError("expected the file to write the page to, and this is Python's")
        # A bad place for the history is refused later, when the last page is gone.
        with contextlib.suppress(pytest.UsageError):
            if os.path.realpath(path) == os.path.realpath(str(history_location(config))):
                raise ValueError("this is the history; name another file")
        try:
            check_output(path, PAGE)
        except OSError as error:
            raise ValueError(error.strerror) from None
        return path

    return options.read(config, "html", parse, base)


def _case_list(config: pytest.Config, named: Path) -> CaseList | None:
    properties = config.stash.get(SUITE_PROPERTIES, {})
    return CaseList(named, properties[JOB], properties.get(CASE, "")) if JOB in properties else None


def replace_last_page(config: pytest.Config, *, has_workers: bool) -> None:
    """Put a notice in the page's place, or a run that writes none would leave a green one."""
    named = page_path(config)
    cases = _case_list(config, named)
    path = cases.page if cases else named
    try:
        if cases:
            cases.set_result("still going, or killed" if has_workers else "no page", is_ok=False)
        if not is_stream(path):
            write_document(path, _UNFINISHED if has_workers else _NO_WORKERS)
    except OSError as error:
        reason = "a part of its path is a file" if type(error) is FileExistsError else None
        message = f"--muster-html: cannot write {named}: {reason or error.strerror}"
        raise pytest.UsageError(message) from None


class Page:
    """Writes the report over the notice that `replace_last_page` has left."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._history: History = config.stash[keys.HISTORY]
        self._history.keep_run()
        named = page_path(config)
        self._cases = _case_list(config, named)
        self._path = self._cases.page if self._cases else named
        self._remark, self._has_failed = "", False

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        yield  # The rest runs after the history has the run's end, and before the summary.
        if hasattr(self._config, "workerinput"):
            return
        run, metrics = self._history.kept_run()
        if run.ended is None:
            run = self._ended_early(run, int(session.exitstatus))
        self._write(run, metrics)

        def correct(exit_code: int) -> None:
            if exit_code != run.exit_code and not is_stream(self._path):
                self._write(replace(run, exit_code=exit_code), metrics)

        at_exit(session, correct)

    def _write(self, run: Run, metrics: list[Metric]) -> None:
        try:
            write_page(run, metrics, self._path)
            if self._cases:
                counts = [f"{count} {status}" for status, count in tally_of(run).items()]
                counts += [f"exit code {run.exit_code}"] if run.exit_code else []
                self._cases.set_result(", ".join(counts) or "no tests", is_ok=not run.exit_code)
            self._remark = f"report page: {self._path}"
        except OSError as error:
            self._remark, self._has_failed = f"cannot write {self._path}: {error.strerror}", True

    def _ended_early(self, run: Run, exit_code: int) -> Run:
        """No test ran, so the history has nothing but the errors."""
        config = self._config
        arguments = arguments_to_show(config.invocation_params.args)
        settings = replace(run.settings, root=str(config.rootpath), arguments=arguments)
        return replace(
            run, settings=settings, ended=time.time(), exit_code=exit_code, finished=True
        )

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._remark:
            terminalreporter.write_sep("-", self._remark, red=self._has_failed)

"""`--muster-html`: writes the page when the controller's run is over."""

from __future__ import annotations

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

_UNFINISHED = """<main><h1>This run is still going, or was killed</h1>
<p><code>muster report --html FILE</code> shows what its history holds so far.</p></main>"""


def page_path(config: pytest.Config) -> Path:
    typed = options.on_command_line(config, "html")
    base = config.invocation_params.dir if typed else config.rootpath

    def parse(text: str) -> Path:
        path = base / os.path.expanduser(text)
        if os.path.isdir(path):
            raise ValueError("expected a file, and this is a folder")
        if path.suffix == ".py":  # `--muster-html test_ops.py` would overwrite the tests.
            raise ValueError("expected the file to write the page to, and this is Python's")
        if os.path.realpath(path) == os.path.realpath(str(history_location(config))):
            raise ValueError("this is the history; name another file")
        return path

    return options.read(config, "html", parse, base)


class Page:
    """Owns the page's file: a placeholder while the run lasts, and the report when it ends."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._history: History = config.stash[keys.HISTORY]
        self._history.keep_run()
        self._path = named = page_path(config)
        self._cases: CaseList | None = None
        self._remark, self._has_failed = "", False
        if JOB in (properties := config.stash.get(SUITE_PROPERTIES, {})):
            self._cases = CaseList(named, properties[JOB], properties.get(CASE, ""))
            self._path = self._cases.page
        # Without a placeholder, a run that is killed would leave the last run's green page.
        try:
            if self._cases:
                self._cases.set_result("still going, or killed", is_ok=False)
            if not self._is_stream():
                write_document(self._path, _UNFINISHED)
        except OSError as error:
            reason = "a part of its path is a file" if type(error) is FileExistsError else None
            message = f"--muster-html: cannot write {named}: {reason or error.strerror}"
            raise pytest.UsageError(message) from None

    def _is_stream(self) -> bool:
        """A pipe or a terminal can take only one page."""
        return self._path.is_fifo() or self._path.is_char_device()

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
            if exit_code != run.exit_code and not self._is_stream():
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

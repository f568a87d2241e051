"""The view of a run: a line for each thing that matters and, on a terminal, what is running now."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pytest

from pytest_muster.compat import pytest_internals
from pytest_muster.frameworks.failures import tells_of_a_busy_port
from pytest_muster.history.records import FAILURES, NODE, Attempt
from pytest_muster.reports.failure_repr import FailureRepr
from pytest_muster.util.clock import monotonic
from pytest_muster.util.text import one_line

_MOST_RUNNING_SHOWN = 8
_LOG_PROGRESS_EVERY = 30.0
_BAR_WIDTH = 24
_CONTENTION = "ran out of memory beside other tests; it will run again, alone"
_COLLISION = "found a port in use beside other tests; it will run again, alone"
_WORDS = {"xfailed": "XFAIL", "xpassed": "XPASS", "crash": "CRASHED", "timeout": "TIMEOUT"}
_COLOURS = {
    "PASSED": "green", "FAILED": "red", "ERROR": "red", "CRASHED": "red", "TIMEOUT": "red",
    "RETRY": "purple", "FLAKY": "purple", "RUNNING": "cyan",
}  # fmt: skip


class Running(NamedTuple):
    worker: str
    seconds: float
    test: str


class Terminal:
    """Owns the live view. It is a plugin, since it counts reports for pytest's reporter."""

    def __init__(self, config: pytest.Config, total: int | None) -> None:
        """Without a `total` of tests, pytest's reporter keeps the view, and this adds notes."""
        self._config = config
        self._total = total or 0
        self._only_adds_notes = total is None
        self._finished = 0
        self._failed = 0
        self._started = self._logged = monotonic()
        self._drawn = 0  # lines of the live view that are on the screen
        self._mid_line = False
        self._label = ""  # of the last output
        self.is_lent = False  # A debugger has the screen, and what is written now is shown later.
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        self._reporter: pytest.TerminalReporter | None = reporter
        # Another plugin's reporter keeps its own view.
        self._is_ours = type(reporter) is pytest.TerminalReporter and not self._only_adds_notes
        self._verbosity = (
            config.get_verbosity(pytest.Config.VERBOSITY_TEST_CASES) if reporter else 0
        )
        self._is_live = bool(reporter and self._is_ours and pytest_internals.can_redraw(reporter))
        self._failure_view: Any = None
        if type(reporter) is pytest.TerminalReporter:
            pytest_internals.take_over_failures(reporter, self._show_failure)
        if reporter and self._is_ours:
            pytest_internals.take_over_progress(config, reporter)
            pytest_internals.index_teardown_reports(reporter)
            config.pluginmanager.register(self)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        assert self._reporter
        category = self._config.hook.pytest_report_teststatus(report=report, config=self._config)[0]
        pytest_internals.count_in_summary(self._reporter, category, report)

    def _show_failure(
        self, session: pytest.Session, report: object, write: Callable[[Any], None]
    ) -> None:
        is_ours = self._is_ours or isinstance(getattr(report, "longrepr", None), FailureRepr)
        if not (is_ours and isinstance(report, pytest.TestReport) and report.failed):
            write(report)
            return
        if self._failure_view is None:
            from pytest_muster.reports.failure_view import FailureView  # A green run needs none.

            self._failure_view = FailureView(session, is_standalone=self._only_adds_notes)
        self._failure_view.show(report, write)

    def attempt(self, test: str, attempt: Attempt, *, is_flaky: bool = False) -> None:
        if nodes := dict(attempt.properties).get(NODE):
            test = f"{test} on {nodes}"
        if not attempt.final:
            is_contention = attempt.cause == "contention"
            why = (
                _COLLISION
                if tells_of_a_busy_port(attempt.details + attempt.output)
                else _CONTENTION
            )
            self.retry(attempt.duration, test, why if is_contention else attempt.message)
            return
        failed = attempt.outcome in FAILURES
        self._finished += 1
        self._failed += failed
        if self._verbosity > 0 or (self._verbosity == 0 and (failed or is_flaky)):
            word = _WORDS.get(attempt.cause if failed else attempt.outcome, attempt.outcome.upper())
            counter = f"({self._finished:{len(str(self._total))}}/{self._total})"
            columns = f"[{attempt.duration:8.3f}s] {counter}"
            self._status("FLAKY" if is_flaky else word, columns, test, attempt.message)

    def retry(self, seconds: float, test: str, detail: str) -> None:
        if self._verbosity >= 0:
            self._status("RETRY", f"[{seconds:8.3f}s] {self._no_counter}", test, detail)

    def slow(self, seconds: float, test: str) -> None:
        self._status("SLOW", f"[>{seconds:7.3f}s] {self._no_counter}", test)

    @property
    def _no_counter(self) -> str:
        return " " * (2 * len(str(self._total)) + 3)

    def _status(self, word: str, columns: str, test: str, detail: str = "") -> None:
        if self._reporter and self._is_ours:
            self.clear()
            self._reporter.write(f"{word:>8}", bold=True, **{_COLOURS.get(word, "yellow"): True})
            self._reporter.write(f" {columns} {one_line(test)}\n")
            if first_line := detail.strip().partition("\n")[0]:
                self._reporter.write(f"{'':9}{one_line(first_line[:300])}\n")
            self._reporter.flush()

    def say(self, text: str) -> None:
        if self._reporter:
            self._mid_line |= self._only_adds_notes  # pytest's dots leave the line open.
            self.clear()
            self._reporter.write_line(f"muster: {text}")
            self._reporter.flush()

    def show_output(self, text: str, label: str = "") -> None:
        """`label` begins each line."""
        if self._reporter:
            if label != self._label:
                self._label = label
                self.clear()
            if label:
                start = "" if self._mid_line else label
                if self._only_adds_notes and start:
                    self._reporter.ensure_newline()
                text = start + text[:-1].replace("\n", f"\n{label}") + text[-1:]
            self._erase()
            pytest_internals.write_output(self._reporter, text)
            self._mid_line = not text.endswith("\n")

    def refresh(self, now: float, running: Sequence[Running]) -> None:
        if not (self._reporter and self._is_ours) or self._verbosity < 0 or self.is_lent:
            return
        counts = f"{self._finished}/{self._total}"
        counts += f", {self._failed} failed" if self._failed else ""
        if self._is_live and not self._mid_line:
            self._draw(now, counts, running)
        elif now - self._logged > _LOG_PROGRESS_EVERY and self._verbosity == 0:
            self._logged = now
            self._status("RUNNING", f"[{now - self._started:8.3f}s]", counts)

    def _draw(self, now: float, counts: str, running: Sequence[Running]) -> None:
        assert self._reporter
        columns, rows = shutil.get_terminal_size()
        columns, rows = columns or 80, rows or 24  # Python 3.10 gives 0 for an unknown size.
        filled = _BAR_WIDTH * self._finished // max(1, self._total)
        bar = "#" * filled + "." * (_BAR_WIDTH - filled)
        shown = sorted(running, key=lambda each: -each.seconds)
        shown = shown[: max(0, min(_MOST_RUNNING_SHOWN, rows - 3))]
        lines = [f"{'RUNNING':>8} [{now - self._started:7.1f}s] [{bar}] {counts}"]
        lines += [
            f"{worker:>8} [{seconds:7.1f}s] {ascii(test)[1:-1]}" for worker, seconds, test in shown
        ]
        if len(running) > len(shown):
            lines.append(f"{'':8} and {len(running) - len(shown)} more")
        self._erase()
        # A line that wrapped would be only half erased.
        self._reporter.write("".join(f"{line[: columns - 1]}\n" for line in lines), flush=True)
        self._drawn = len(lines)

    def _erase(self) -> None:
        if self._reporter and self._drawn:
            self._reporter.write(f"\x1b[{self._drawn}A\x1b[J")
            self._drawn = 0

    def clear(self) -> None:
        """Leave the cursor at the start of an empty line."""
        self._erase()
        if self._reporter and self._mid_line:
            self._reporter.write("\n")
            self._mid_line = False

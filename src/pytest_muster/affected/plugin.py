"""The controller's side of `--muster-affected`: selects or orders the tests, and says why."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import pytest

from pytest_muster import keys, options
from pytest_muster.affected.ledger import PassLedger
from pytest_muster.affected.loading import LoadWatch
from pytest_muster.affected.marks import Trace
from pytest_muster.affected.snapshot import MOST_FILES
from pytest_muster.compat import ordering, snapshots
from pytest_muster.config.evidence import options_that_count
from pytest_muster.config.ids import bare_id, xdist_groups
from pytest_muster.config.settings import Settings
from pytest_muster.history.records import FAILURES
from pytest_muster.util.text import counted

_FAILED, _AFFECTED, _UNAFFECTED = range(3)
_REPORTS = ("xmlpath", "htmlpath", "log_file", "report_log")


class AffectedTests:
    """Owns the reason for which each test runs."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._is_only = options.affected(config) == "only"
        self._reasons: dict[pytest.Item, str] = {}
        self._left_out = 0
        self._attempts: dict[str, int | None] = {}
        self._is_compared = False
        self._loading: LoadWatch | None = None
        self._ledger, self._obstacle = None, ""
        if settings.history is None:
            self._obstacle = "the history is off"
        elif settings.cluster:
            self._obstacle = "nothing is recorded on a cluster"
        else:
            place = settings.history
            path = Path(f"{place if isinstance(place, Path) else place.fallback}.affected")
            variables = config.stash[keys.INITIAL_STATE].environment
            ledger = PassLedger(path, os.path.realpath(config.rootpath), variables)
            if ledger.is_too_large:
                self._obstacle = f"the project has over {MOST_FILES:,} files"
            else:
                self._ledger = ledger
                config.add_cleanup(ledger.close)

    def before_loading(self) -> None:
        if not self._ledger:
            return
        self._ledger.watch_files()
        if self._settings.mode == "fork":  # Workers inherit the record.
            from pytest_muster.affected import recorder

            recorder.start(self._config)
        self._loading = LoadWatch(self._config)
        self._config.add_cleanup(self._loading.stop)

    def _end_loading(self) -> None:
        if self._ledger and self._loading:
            self._ledger.note_loading(self._loading.so_far())
            self._loading.stop()
            self._loading = None

    def pytest_runtest_logstart(self) -> None:
        self._end_loading()  # Tests may be running in this process after all.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        if self._is_only and (what := next(_needs_of_a_whole_run(self._config), None)):
            raise pytest.UsageError(
                f"--muster-affected=only leaves tests out, and {what} needs a whole run"
                "\nhint: use --muster-affected=first"
            )
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        if self._ledger:
            self._choose(session.items, self._ledger)
        return (yield)

    def _choose(self, items: list[pytest.Item], ledger: PassLedger) -> None:
        config = self._config
        chosen = sorted(options_that_count(config, self._settings).items())
        if self._loading:
            ledger.note_loading(self._loading.so_far())
        known = ledger.compare(chosen, config.inipath, _reports(config))
        self._is_compared = True
        # pytest's cache also knows of the runs without this option.
        cache = getattr(config, "cache", None)
        failed = {*ledger.failed, *(cache.get("cache/lastfailed", ()) if cache else ())}
        seen = set()
        for item in items:
            test = bare_id(item)
            item.stash[keys.TIER] = _FAILED if test in failed else _AFFECTED
            if test in failed:
                self._reasons[item] = "it failed last time"
            elif test in seen:
                self._reasons[item] = "another test has the same id"
            elif reason := known.get(test, "no pass is recorded"):
                self._reasons[item] = reason
            else:
                item.stash[keys.TIER] = _UNAFFECTED
            seen.add(test)
        self._complete_groups(items)
        if self._is_only and (left_out := [item for item in items if item not in self._reasons]):
            self._left_out = len(left_out)
            items[:] = [item for item in items if item in self._reasons]
            snapshots.keep_unused(config)
            config.hook.pytest_deselected(items=left_out)

    def _complete_groups(self, items: Sequence[pytest.Item]) -> None:
        """Tests that are kept together may build on each other, so all of them run or none."""
        implied, scope = ordering.groups(self._config, items), self._settings.group
        groups = defaultdict(list)
        for number, item in enumerate(items):
            owner = item.getparent(pytest.Class) if scope == "class" else None
            names = [
                *xdist_groups(item),
                implied.get(number),
                scope != "test" and (owner or item.path),
            ]
            for name in filter(None, names):
                groups[name].append(item)
        count = -1
        while count != (count := len(self._reasons)):
            for members in groups.values():
                if any(item in self._reasons for item in members):
                    for item in members:
                        self._reasons.setdefault(item, "its group runs")

    def pytest_report_collectionfinish(self, items: Sequence[pytest.Item]) -> list[str]:
        if self._obstacle:
            return [f"muster: every test counts as affected, because {self._obstacle}"]
        verbosity, total = self._config.get_verbosity(), len(items) + self._left_out
        lines = [f"muster: {len(self._reasons)} of {counted(total, 'test')} affected"]
        if verbosity > 0:
            lines += [f"  {i.nodeid}: {self._reasons[i]}" for i in items if i in self._reasons]
        return lines if verbosity >= 0 else []

    def before_testing(self) -> None:
        if self._ledger:
            self._ledger.forget_opens()

    def note_attempt(
        self,
        test: str,
        traces: Sequence[Trace | None],
        reports: Sequence[pytest.TestReport],
        is_void: bool,
    ) -> None:
        """Take one trace from each rank. A test that has passed only on a retry gets no record."""
        self._end_loading()
        if self._ledger:
            has_failed = any(each.failed and each.when == "teardown" for each in reports)
            bits = self._ledger.take(test, [*filter(None, traces)], has_failed_teardown=has_failed)
            is_clean = all(report.passed for report in reports) and test not in self._attempts
            if not is_void:
                self._attempts[test] = bits if is_clean and all(traces) else None

    def note_end_of_worker(self, trace: Trace, *, has_failed: bool) -> None:
        """A worker that has waited for more tests tears its last fixtures down outside any."""
        if self._ledger:
            self._ledger.take("", [trace], has_failed_teardown=has_failed)

    def note_verdict(self, test: str, outcome: str, *, is_flaky: bool) -> None:
        if self._ledger:
            bits = self._attempts.get(test) if outcome == "passed" else None
            self._ledger.note_result(test, bits, has_failed=is_flaky or outcome in FAILURES)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if self._ledger and self._is_compared:
                self._save(self._ledger)

    def _save(self, ledger: PassLedger) -> None:
        try:
            ledger.save()
        except OSError as error:
            if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
                reporter.write_line(f"muster: what the tests depend on is not saved: {error}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._left_out and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK


def _needs_of_a_whole_run(config: pytest.Config) -> Iterator[str]:
    for name in "shard", "resume", "waives-check":
        if options.is_set(config, name):
            yield f"--muster-{name}"
    measuring = config.pluginmanager.get_plugin("_cov")
    if measuring and measuring.cov_controller and measuring.options.cov_fail_under:
        yield "a coverage threshold"
    if "trim" in str(getattr(config.option, "inline_snapshot", "")):
        yield "--inline-snapshot=trim"


def _reports(config: pytest.Config) -> set[str]:
    given = [getattr(config.option, name, None) for name in _REPORTS]
    given += [*(getattr(config.option, "cov_report", None) or {}).values()]
    given += [*options.read_all(config, "html", str), *options.read_all(config, "debug", str)]
    found = {os.path.realpath(each) for each in given if isinstance(each, str)}
    for descriptor in 1, 2:
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return found

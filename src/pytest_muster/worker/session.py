"""A worker's pytest session. It starts its own or, in the start mode `fork`, inherits one."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import zlib
from collections.abc import Generator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_muster import keys
from pytest_muster.compat import coverage, plugins, pytest_internals, reruns, xdist
from pytest_muster.frameworks import backends
from pytest_muster.protocol.messages import Loading, OtherTests, StaleModules
from pytest_muster.protocol.spec import Invocation
from pytest_muster.startup import bytecode, cuda_check, lifecycle
from pytest_muster.startup.imports import ImportLog
from pytest_muster.startup.withheld import WithheldReads
from pytest_muster.util.text import file_of
from pytest_muster.worker import device_list, matching
from pytest_muster.worker.worker import Worker


def continue_inherited(worker: Worker, session: pytest.Session) -> NoReturn:
    """Be a worker in the session that the template was forked from."""
    config: Any = session.config
    xdist.pose_as_worker(config, worker.spec.workerinputs[worker.rank])
    xdist.detach_report_writers(config)
    reruns.connect_forked_worker(config)
    worker.measure_coverage()
    worker.adopt(config)
    worker.prepare_backend()
    worker.join(config)
    try:
        with pytest_internals.own_cleanups(config):
            with worker.serving(session, session.items) as tests:
                for item, following in tests:
                    config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            os.chdir(session.startpath)
            session.exitstatus = pytest.ExitCode(bool(session.testsfailed))
            config.hook.pytest_sessionfinish(session=session, exitstatus=session.exitstatus)
            worker.check_exit_status(session.exitstatus)
    except pytest.exit.Exception as stop:
        worker.check_exit_status(stop.returncode or 0)
    except Exception:
        worker.error = worker.error or traceback.format_exc()
    coverage.save(config)
    worker.finish(config)
    if worker.has_lost_its_peers:
        lifecycle.end_at_once(worker.preloader, 0)
    lifecycle.end_inherited_session(worker.preloader, 0)


class NewSession:
    """The plugin that makes a worker of a pytest run that loads the suite for itself."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._invocation = worker.invocation
        self._deselected: list[pytest.Item] = []
        self._errors: list[str] = []
        self._config: pytest.Config | None = None  # once it serves
        self._files = set(worker.spec.files or ())
        self._skipped = set(worker.spec.inert_files) - self._files
        self._loading = contextlib.ExitStack()

    def run(self) -> NoReturn:
        with cuda_check.guarded(runs_tests=True):
            status = self._run_pytest()
        self._end(status)

    def _run_pytest(self) -> int:
        worker, invocation = self._worker, self._invocation
        self._pose_as_the_program()
        bytecode.distrust_outdated()
        worker.measure_coverage()
        early, suite = backends.entry(worker.spec.backend).early_variables, invocation.environment
        os.environ.update({name: suite[name] for name in suite if name.startswith(early)})
        worker.prepare_backend()
        if not worker.spec.backend:
            worker.connection.send(Loading())
        if not invocation.must_match:  # A cluster's leases know nothing of the suite's own list.
            self._loading.enter_context(device_list.held(worker.spec, worker.rank))
        self._log = ImportLog(worker.spec.excluded_modules)
        self._loading.callback(self._log.stop)
        # A library imported ahead may have imported a plugin, whose asserts are then not rewritten.
        tolerant = ["-W", "ignore::pytest.PytestAssertRewriteWarning"]
        given = invocation.arguments
        at = given.index("--") if "--" in given else len(given)  # It goes last, after `-W error`.
        ours = [self, WithheldReads()] if invocation.must_match else [self]
        try:
            return int(pytest.main([*given[:at], *tolerant, *given[at:]], plugins=ours))
        except (Exception, SystemExit) as error:
            return self._status_after(error)

    def _pose_as_the_program(self) -> None:
        """Tests may look at these, and multiprocessing does."""
        sys.argv[:] = self._invocation.argv
        main, (file, name) = vars(sys.modules["__main__"]), self._invocation.main
        if file and "__file__" not in main:
            main.update(__file__=file, __spec__=name and ModuleSpec(name, None, origin=file))

    def _status_after(self, error: BaseException) -> int:
        if isinstance(error, SystemExit) and not error.code:
            return 0
        text = "".join(traceback.format_exception(error))
        if self._config:
            self._worker.error = self._worker.error or text
        else:
            os.write(2, text.encode(errors="replace"))
        return pytest.ExitCode.INTERNAL_ERROR

    def _end(self, status: int) -> NoReturn:
        worker = self._worker
        if self._config:
            worker.check_exit_status(status)
            worker.finish(self._config)
        elif worker.stale:
            worker.connection.send(StaleModules(worker.stale, self._log.libraries()))
        status = 0 if self._config else status or 1
        if worker.has_lost_its_peers:
            lifecycle.end_at_once(worker.preloader, status)
        if worker.spec.backend:
            lifecycle.end_rank(worker.preloader, status)
        lifecycle.end_interpreter(worker.preloader, status)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        early_config.stash[keys.IN_WORKER] = True
        if self._worker.spec.backend:
            early_config.stash[keys.IN_RANK] = True
        xdist.pose_as_worker(early_config, self._worker.spec.workerinputs[self._worker.rank])
        coverage.keep_earlier_data(early_config)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        spec = self._worker.spec
        xdist.stand_down(config)
        seed = zlib.crc32(spec.run_id.encode()) if spec.backend else None
        plugins.set_worker_options(config, seed)
        plugins.configure_some_as_serial(config)
        vars(config.option).update(self._invocation.options)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self._worker.adopt(session.config)
        # pytest refuses an id whose file yields no such test.
        if self._files and not any("::" in each for each in session.config.args):
            session.config.pluginmanager.register(_PartialLoad(self._files, self._skipped))
        return (yield)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += items

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if (matched := self._match(session)) is not None:
            self._worker.join(session.config)
        # Joining imports the framework, which may turn out stale.
        if matched is not None and not self._worker.stale:
            self._config = session.config
            with self._worker.serving(session, *matched) as tests:
                for item, following in tests:
                    session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        return True

    def _match(
        self, session: pytest.Session
    ) -> tuple[list[pytest.Item | None], list[str], str] | None:
        """Returns each test's item, unexpected tests and collection errors, or None to run none."""
        worker = self._worker
        self._loading.close()
        if worker.stale or (worker.spec.is_early and not worker.wait_until_wanted()):
            return None
        invocation = worker.invocation  # The controller has collected by now.
        items, unexpected = matching.match(invocation, session.items, self._deselected)
        unexpected = [] if self._files or invocation.is_partial else unexpected
        errors, missing = "\n".join(self._errors), self._missing(session, invocation, items)
        if invocation.must_match and (missing or unexpected):
            worker.give_up(OtherTests(missing, unexpected, errors))
        is_warm = worker.preloader.steps and not worker.spec.backend
        if is_warm and (missing or unexpected) and not errors:
            worker.connection.send(OtherTests(missing, unexpected, errors))
            return None
        if missing and errors and not worker.spec.backend:
            os.write(2, errors.encode(errors="replace"))
            return None
        return items, unexpected, errors

    def _missing(
        self, session: pytest.Session, invocation: Invocation, items: Sequence[pytest.Item | None]
    ) -> list[str]:
        root = str(session.config.rootpath)
        return [
            test
            for test, item in zip(invocation.tests, items, strict=True)
            if not item and (not self._files or f"{root}/{file_of(test)}" in self._files)
        ]


class _PartialLoad:
    """This plugin collects only some files, and imports the others for their side effects."""

    def __init__(self, collected: set[str], skipped: set[str]) -> None:
        self._collected = collected
        self._skipped = skipped

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return str(collection_path) in self._skipped or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector) -> list[pytest.Item] | None:
        return None if str(collector.path) in self._collected else []

"""Turns a pytest session into a worker's, in every start mode."""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import process_time
from typing import Any, NoReturn

import pytest

from pytest_muster import keys
from pytest_muster.children.records import ChildContext
from pytest_muster.children.stacks import write_stacks
from pytest_muster.children.tracker import ChildTracker
from pytest_muster.compat import benchmarks, coverage, ordering, plugins, pytest_internals, reruns
from pytest_muster.frameworks import backends
from pytest_muster.frameworks.backends.base import Backend, RankContext
from pytest_muster.processes import folders, memo
from pytest_muster.protocol.messages import (
    SIGNAL,
    CannotJoin,
    Finished,
    Loaded,
    NextAction,
    Ready,
    StopRun,
    WarmChildStarts,
    WorkerMessage,
)
from pytest_muster.protocol.spec import Invocation, OutputFiles, WorkerSpec
from pytest_muster.startup import insulation
from pytest_muster.startup.hidden import HiddenModules, Stale
from pytest_muster.startup.imports import ImportRecorder
from pytest_muster.startup.preloading import Preloader
from pytest_muster.util.clock import monotonic
from pytest_muster.worker.connection import Connection, JunitForwarder, ReportBuffer
from pytest_muster.worker.debugging import Debugging
from pytest_muster.worker.gpu_memory import GpuGauge
from pytest_muster.worker.loop import Loop
from pytest_muster.worker.monitor import Health, Meter
from pytest_muster.worker.muting import mute_reporting_hooks

_LEAST_EARLY_WAIT = 5.0


def _keep_base_temp(config: pytest.Config, base_temp: Path | None) -> None:
    """Let `tmp_path` work after a test, in any worker, has emptied the temporary folder."""
    factory: Any = getattr(config, "_tmp_path_factory", None)
    if not (factory and base_temp):
        return
    usual = factory.getbasetemp

    def getbasetemp() -> Path:
        folders.restore(base_temp.parent)
        return folders.restore(usual())

    factory.getbasetemp = getbasetemp


class Worker:
    """Owns this process's spec, its connection, and its back end if it is a rank."""

    def __init__(
        self,
        folder: Path,
        rank: int,
        spec: WorkerSpec,
        invocation_memo: int,
        connection: Connection,
        preloader: Preloader,
    ) -> None:
        self._began = monotonic()
        self.folder = folder
        self.rank = rank
        self.spec = spec
        self.invocation: Invocation = memo.read(invocation_memo)
        self._invocation_memo = invocation_memo
        if not spec.is_early:
            os.close(invocation_memo)
        self.connection = connection
        self.abandoned = False  # Other ranks may be dead, or this process's GPU context.
        self.error: str | None = None
        self.preloader = preloader
        self.stale: list[Stale] = []
        self._reports: ReportBuffer | None = None
        self._loop: Loop | None = None
        self._backend: Backend | None = None
        if spec.backend:
            gpus = spec.gpus_per_rank
            place = RankContext(
                rank, spec.ranks, gpus, folder, connection.gather, spec.site, len(spec.visible_gpus)
            )
            self._backend = backends.create(spec.backend, place)
            insulation.insulate()
        HiddenModules(preloader, self.stale.append)

    @property
    def has_lost_its_peers(self) -> bool:
        """Exit handlers could then wait for other ranks for ever."""
        return self.abandoned and bool(self.spec.backend)

    @property
    def _files(self) -> OutputFiles:
        return OutputFiles.of(self.folder, self.rank)

    def measure_coverage(self) -> None:
        if self.invocation.coverage:
            coverage.measure_this_worker(self.invocation.coverage, self.folder.parent)

    def prepare_backend(self) -> None:
        if self._backend:
            self._while_joining(self._backend.prepare)

    def _while_joining(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Exception:
            self.give_up(CannotJoin(traceback.format_exc()))

    def give_up(self, message: WorkerMessage) -> NoReturn:
        self.connection.send(message)
        os._exit(0)

    def wait_until_wanted(self) -> bool:
        """An early worker waits here. It keeps the identity and folder that the suite has seen."""
        # The controller may be waiting for a lock that the suite has taken in this process.
        waited = monotonic() - self._began
        seconds = max(1, _LEAST_EARLY_WAIT + 3 * process_time() - waited)
        if (final := self.connection.ask(Loaded(), seconds)) is None:
            return False
        self.invocation = memo.read(self._invocation_memo)
        os.close(self._invocation_memo)
        early = self.spec
        os.environ.update(
            {n: v for n, v in final.environment.items() if n not in early.environment}
        )
        self.spec = replace(final, base_temp=early.base_temp)
        return True

    def adopt(self, config: pytest.Config) -> None:
        spec, files = self.spec, self._files
        base_temp = spec.base_temp
        if base_temp and spec.backend:
            base_temp = base_temp.with_name(f"{base_temp.name}-rank{self.rank}")
        pytest_internals.use_base_temp(config, base_temp)
        _keep_base_temp(config, base_temp)
        pytest_internals.move_capture(config, files.uncaptured, files.stdout, files.stderr)
        pytest_internals.mute_reporter(config)
        if getattr(config.option, "xmlpath", None):
            pytest_internals.replace_junit_writer(config, JunitForwarder(config, self.connection))
        self.connection.catch_crashes()
        self._debugging = Debugging(config, self.connection)

    @contextlib.contextmanager
    def serving(
        self,
        session: pytest.Session,
        items: Sequence[pytest.Item | None],
        unexpected: Sequence[str] = (),
        collection_errors: str = "",
    ) -> Iterator[Loop]:
        """The block runs the loop's tests."""
        config, spec, connection = session.config, self.spec, self.connection
        own_tree = os.getppid() if spec.ranks == 1 else os.getpid()
        gauge = GpuGauge(own_tree) if spec.visible_gpus else None
        meter = Meter(gauge, is_rank=self._backend is not None)
        imports = ImportRecorder(spec.excluded_modules) if spec.learns else None
        self._reports = ReportBuffer(config, connection)
        health = Health(config, gauge)
        self._loop = Loop(
            session, items, connection, self._reports, meter, health, self._backend, imports,
            self.stale, self._track_children(config, own_tree),
        )  # fmt: skip
        self._loop.collection_errors = collection_errors
        self._loop.expected_imports = spec.expected_imports
        for plugin in meter, self._reports, self._loop, self._loop.timer:
            config.pluginmanager.register(plugin)
        if keys.RECORDER in config.stash:
            config.stash[keys.RECORDER].end_loading(self.preloader.steps, str(self.folder))
        self._fit_other_plugins(config, items)
        self._debugging.serve(self.invocation.debugging)
        # The controller has collected too, and has shown the same warnings and output.
        self._reports.take_warnings()
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self._files.uncaptured, 0)
        session.testsfailed, session.testscollected = 0, len(items)
        connection.send(Ready(list(unexpected)))
        try:
            yield self._loop
        except pytest.exit.Exception as stop:
            connection.send(StopRun("exit", stop.msg, stop.returncode, in_test=True))
        except KeyboardInterrupt:
            if os.getpid() == connection.pid:
                connection.send(
                    StopRun("interrupt", "a test raised KeyboardInterrupt", in_test=True)
                )
        except BaseException:
            # pytest or a plugin has an internal error. Dying of it blames the running test.
            os.write(2, traceback.format_exc().encode(errors="replace"))
            os._exit(pytest.ExitCode.INTERNAL_ERROR)
        self.abandoned = self._loop.next_action is NextAction.ABANDON or connection.test is not None
        if os.getpid() != connection.pid:
            os._exit(1)
        try:
            self._loop.tear_down_outside_tests(None)
        except BaseException:
            self.error = traceback.format_exc()

    def _track_children(self, config: pytest.Config, root: int) -> ChildTracker | None:
        settings, connection = self.spec.children, self.connection
        if settings.mode == "off":
            return None
        folder = str(self.folder / f"children{self.rank}")
        context = ChildContext(folder, settings.mode, settings.lessons, self.spec.project, SIGNAL)
        connection.on_interruption = lambda: write_stacks(root, SIGNAL)
        tracker = ChildTracker(settings, context, lambda: connection.send(WarmChildStarts()))
        config.pluginmanager.register(tracker)
        return tracker

    def _fit_other_plugins(
        self, config: pytest.Config, items: Sequence[pytest.Item | None]
    ) -> None:
        plugins.leave_observers_to_the_controller(config)
        uncaptured = self._files.uncaptured
        os.close(os.open(uncaptured, os.O_CREAT, 0o600))  # Another worker's test may remove it.
        mute_reporting_hooks(config, uncaptured)
        ordering.recall_results(items, self.spec.earlier_results)
        if benchmarks.is_timing(config):
            config.pluginmanager.register(benchmarks.BenchmarkSender())

    def join(self, config: pytest.Config) -> None:
        """Meet the gang's other ranks, if this is a rank."""
        if (backend := self._backend) is None:
            return
        reruns.disable_in_rank(config)
        place, backend.is_debugged = backend.place, bool(self.invocation.debugging)
        config.stash[keys.RANK_INFO] = keys.RankInfo(place.rank, place.size, self._shared_folder)
        name = self.spec.backend
        for joiners in config.hook.pytest_muster_backends():
            if name in joiners and name not in backends.BUILT_IN:
                self._while_joining(lambda: joiners[name](place.rank, place.size))  # noqa: B023
                break
        else:
            self._while_joining(backend.join)
        self.connection.gather(None)  # No rank starts a test unless all can.
        if place.size > 1:
            self.connection.watch_for_waits(backend)

    def _shared_folder(self) -> Path:
        """Returns a new folder for the running test. Ranks agree on its name without meeting."""
        base: Path | None = self.spec.base_temp or self.folder
        if self.spec.site.nodes > 1:
            base = self.spec.shared_temp
        if base is None:
            pytest.fail(
                "these ranks are on several nodes, which share no folder; name gang_tmp_path "
                "among the test's arguments, or use --muster-ray-tree=shared",
                pytrace=False,
            )
        folder = base.with_name(f"{base.name}-gang") / f"test{self.connection.test}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def _has_failures(self) -> bool:
        return self._reports is not None and self._reports.has_failures

    def check_exit_status(self, status: int) -> None:
        """A hook may fail the session for what it found in this process."""
        is_explained = status == pytest.ExitCode.TESTS_FAILED and self._has_failures
        if status and not is_explained:
            self.error = self.error or f"a hook set the session's exit status to {int(status)}"

    def finish(self, config: Any) -> None:
        if self._backend and not self.abandoned:
            # A rank that left early would cut off the others' last collectives.
            self.connection.gather(None)
            self._backend.leave()
        origins = self._loop.thread_origins if self._loop else {}
        alive = [
            f"the thread {thread.name!r}, started by {origins.get(thread, 'the suite')}"
            for thread in threading.enumerate()
            if not thread.daemon and thread is not threading.main_thread()
        ]
        warnings = self._reports.take_warnings() if self._reports else []
        config.workeroutput |= {"exitstatus": 0, "shouldfail": False, "shouldstop": False}
        trace = config.stash[keys.RECORDER].end_test() if keys.RECORDER in config.stash else None
        self.connection.send(Finished(config.workeroutput, warnings, self.error, alive, trace))

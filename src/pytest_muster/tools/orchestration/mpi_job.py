"""One MPI job with a pool in it, as the test's process sees it: tasks go out, outcomes come in."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import select
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor, Future
from multiprocessing.connection import Connection
from time import sleep
from types import ModuleType
from typing import Any

from pytest_muster.frameworks import threads
from pytest_muster.frameworks.backends.mpi import (
    job_environment,
    local_launcher,
    split_environment,
)
from pytest_muster.processes import mpi_segments, python
from pytest_muster.processes.service import Service
from pytest_muster.processes.tree import is_alive
from pytest_muster.tools.orchestration import mpi_worker
from pytest_muster.tools.orchestration.mpi_worker import Locations, PoolSettings, TaskOutcome
from pytest_muster.util.clock import monotonic

_WATCH_MILLISECONDS = 100
_OUTPUT_SECONDS = 0.3
_EXIT_SECONDS = 10


class WorkerError(Exception):
    """The traceback of an exception in a worker. It replaces one that cannot be pickled."""


class MpiJob:
    """Owns the `mpiexec` process, the queue of tasks and their futures.

    A thread receives the outcomes, and fails every future when a worker dies.
    """

    def __init__(self, size: int, modules: Iterable[ModuleType], pickle: Any) -> None:
        self.error: BrokenExecutor | None = None
        self._pickle = pickle
        self._lock = threading.RLock()
        self._waiting: collections.deque[tuple[Future[Any], object]] = collections.deque()
        self._running: dict[Connection, Future[Any]] = {}
        # A future is neither waiting nor running while its result is being set.
        self._unfinished: set[Future[Any]] = set()
        self.is_stopped = self.has_lost_a_worker = False
        whole = _environment(size)
        environment, rest = split_environment(whole)
        command = ["-n", str(size), *python.command(mpi_worker.__name__, "main")]
        self.service = Service("the MPI pool", command, environment, local_launcher(whole))
        settings = PoolSettings(size, sys.path, _locate(modules), rest)
        ready = self.service.handshakes(settings, size)
        self._workers = sorted(ready, key=lambda worker: ready[worker].rank)
        self._idle = collections.deque(self._workers)
        self._pids = [ready[worker].pid for worker in self._workers]
        # All have attached these by now. Whoever was to remove them later might be killed first.
        mpi_segments.unlink(*self._pids)
        self._listener = threading.Thread(target=self._listen, name="muster-mpi-pool", daemon=True)
        self._listener.start()

    def submit(self, task: object) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self.error:
                raise self.error
            self._unfinished.add(future)
            future.add_done_callback(self._unfinished.discard)
            self._waiting.append((future, task))
            self._dispatch()
        return future

    def unfinished(self) -> set[Future[Any]]:
        return {future for future in self._unfinished.copy() if not future.done()}

    def check(self) -> BrokenExecutor | None:
        """Return `error`, after waiting for it if a worker has only just died."""
        if not all(map(is_alive, self._pids)):
            self._listener.join()
        return self.error

    def stop(self) -> None:
        """End the job. If tasks are running, it is killed at once and they fail."""
        self.check()  # A worker that died earlier must not count as stopped by us.
        self.is_stopped = True
        try:
            if not (self.error or self._running):
                for worker in self._workers:
                    with contextlib.suppress(OSError):
                        worker.send(None)
                deadline = monotonic() + _EXIT_SECONDS  # Workers may have exit handlers.
                while any(map(is_alive, self._pids)) and monotonic() < deadline:
                    sleep(0.01)
        finally:
            self.service.kill()
            self._listener.join()
            self.service.stop()

    def _dispatch(self) -> None:
        # Tasks wait here until a worker is free, so that they can still be cancelled.
        while self._waiting and self._idle:
            future, task = self._waiting.popleft()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                pickled = self._pickle.dumps(task)
            except Exception as error:
                future.set_exception(error)
                continue
            self._running[worker := self._idle.popleft()] = future
            with contextlib.suppress(OSError):  # The listener thread reports a broken connection.
                worker.send(pickled)

    def _listen(self) -> None:
        poll = select.poll()  # `Connection.poll` never times out while a test freezes the clock.
        ranks = {worker.fileno(): rank for rank, worker in enumerate(self._workers)}
        for descriptor in ranks:
            poll.register(descriptor, select.POLLIN)
        dead: list[int] = []
        try:
            with contextlib.suppress(EOFError, OSError):
                while not dead:
                    events = {ranks[each]: flags for each, flags in poll.poll(_WATCH_MILLISECONDS)}
                    # A death comes first, since the others' outcomes may be only its echoes.
                    dead = [rank for rank, flags in events.items() if flags & select.POLLHUP]
                    if not events:  # A worker's fork may keep its connection open.
                        dead = [rank for rank, pid in enumerate(self._pids) if not is_alive(pid)]
                    for rank in () if dead else events:
                        self._complete(self._workers[rank])
        finally:
            self._fail(dead)

    def _complete(self, worker: Connection) -> None:
        outcome = worker.recv()
        result, error = self._unpack(outcome)
        with self._lock:
            future = self._running.pop(worker)
            self._idle.append(worker)
            self._dispatch()
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)

    def _unpack(self, outcome: TaskOutcome) -> tuple[object, BaseException | None]:
        try:
            value = self._pickle.loads(outcome.pickled)
        except BaseException as error:
            return None, WorkerError(outcome.traceback) if outcome.traceback else error
        if not outcome.traceback:
            return value, None
        value.__cause__ = WorkerError(outcome.traceback)
        return None, value

    def _fail(self, dead: list[int]) -> None:
        if self.is_stopped:
            error = BrokenExecutor("the MPI pool was stopped before this task had finished")
        else:
            self.has_lost_a_worker = True
            # Some launchers end the other workers too, and say in their output who was first.
            self.service.has_ended(within=_OUTPUT_SECONDS)
            which = f" (rank {dead[0]})" if len(dead) == 1 else ""
            text = f"a worker of the MPI pool died{which}\n{self.service.last_output()}"
            error = BrokenExecutor(text.rstrip())
            self.service.kill()  # This deletes the output, so it comes last.
        with self._lock:
            self.error = error
            futures = list(self._running.values())
            futures += [each for each, _ in self._waiting if each.set_running_or_notify_cancel()]
            self._running.clear()
            self._waiting.clear()
        for future in futures:
            future.set_exception(error)


def _environment(size: int) -> dict[str, str]:
    return (
        job_environment(os.environ) | threads.shares(os.environ, size) | {"PYTHONUNBUFFERED": "1"}
    )


def _locate(modules: Iterable[ModuleType]) -> Locations:
    locations: Locations = {}
    for module in modules:
        for name in itertools.accumulate(module.__name__.split("."), "{}.{}".format):
            found = sys.modules.get(name)
            folders = list(getattr(found, "__path__", ())) or None
            locations[name] = getattr(found, "__file__", None), folders
    return locations

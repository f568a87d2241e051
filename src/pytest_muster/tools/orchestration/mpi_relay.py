"""Runs under mpiexec: owns the MPI pool, and passes tasks to it without unpickling them.

MPI ends a whole job when one process dies, so the test's own process must not be part of it.
"""

from __future__ import annotations

import faulthandler
import functools
import os
import sys
import threading
import traceback
from concurrent.futures import Future
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any, NamedTuple

from pytest_muster.processes import mpi_segments
from pytest_muster.processes.output import redirect
from pytest_muster.processes.service import call_owner

# This maps a module's name to its file and, for a package, to its folders.
Locations = dict[str, tuple[str | None, list[str] | None]]


class PoolSettings(NamedTuple):
    size: int
    path: list[str]
    locations: Locations
    variables: dict[str, str]  # The launcher had no room for these.


class TaskOutcome(NamedTuple):
    pickled: bytes  # the result or the exception; empty for an exception that cannot be pickled
    traceback: str = ""


def main(folder: str) -> None:
    from mpi4py.futures import MPIPoolExecutor

    owner, sending = call_owner(folder), threading.Lock()
    settings = owner.recv()

    def answer(number: int, future: Future[TaskOutcome]) -> None:
        error = future.exception()
        with sending:
            owner.send((number, TaskOutcome(b"", repr(error)) if error else future.result()))

    with MPIPoolExecutor(
        settings.size, _prepare, (settings, folder), main=False, path=sys.path,
        mpi_info={},  # By default, MPI may start fewer workers than were asked for.
    ) as pool:  # fmt: skip
        *_, pids = pool.map(_gather_pids, range(settings.size))
        segments = {path for pid in (os.getpid(), *pids) for path in mpi_segments.of_process(pid)}
        owner.send((pids, segments))
        while message := owner.recv():
            number, task = message
            pool.submit(_run, task).add_done_callback(functools.partial(answer, number))


# The rest runs in the pool's workers.


class _SuiteFinder:
    """Finds modules where pytest did: with `--import-mode=importlib`, no path leads there."""

    def __init__(self, locations: Locations) -> None:
        self._locations = locations

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._locations:
            return None
        file, folders = self._locations[name]
        if file:
            return spec_from_file_location(name, file, submodule_search_locations=folders)
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = folders or []
        return spec


def _prepare(settings: PoolSettings, folder: str) -> None:
    os.environ.update(settings.variables)
    # Output bypasses mpiexec, which may forward it after the task's result or the worker's death.
    for stream in 1, 2:
        redirect(stream, f"{folder}/output")
    faulthandler.enable()
    sys.path[:] = [*settings.path, *(each for each in sys.path if each not in settings.path)]
    finder: Any = _SuiteFinder(settings.locations)
    sys.meta_path.insert(0, finder)


def _gather_pids(_: int) -> list[int]:
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(os.getpid())


def _run(task: bytes) -> TaskOutcome:
    from mpi4py import MPI

    try:
        function, args, kwargs = MPI.pickle.loads(task)
        return TaskOutcome(MPI.pickle.dumps(function(*args, **kwargs)))
    except BaseException as error:
        text = f"in worker {MPI.COMM_WORLD.Get_rank()}\n{traceback.format_exc()}"
        try:
            return TaskOutcome(MPI.pickle.dumps(error), text)
        except Exception:
            return TaskOutcome(b"", text)

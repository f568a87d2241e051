"""The executor that tests get. Importing this starts MPI, as importing `mpi4py.futures` does."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Collection
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from mpi4py import MPI
from mpi4py.futures import MPIPoolExecutor

from pytest_muster.tools.orchestration.mpi_job import MpiJob


class SupervisedPoolExecutor(MPIPoolExecutor):
    """Hands its tasks to a pool in an MPI job of its own, which can die and be replaced."""

    def __init__(self, size: int, modules: Collection[ModuleType]) -> None:
        super().__init__(size)
        self.size = size
        self._modules = modules
        self._is_open = True
        self.job = MpiJob(size, modules, MPI.pickle)

    @property
    def num_workers(self) -> int:
        return self.size if self._is_open and not self.job.error else 0

    def bootup(self, wait: bool = True) -> SupervisedPoolExecutor:
        if not self._is_open:
            raise RuntimeError("cannot bootup after shutdown")
        return self

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not self._is_open:
            raise RuntimeError("cannot submit after shutdown")
        return self.job.submit((fn, args, kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. The workers keep running until the fixture ends."""
        self._is_open = False
        for future in self.job.unfinished() if cancel_futures else ():
            future.cancel()
        if wait:
            concurrent.futures.wait(self.job.unfinished())

    def restart(self) -> None:
        self.job.stop()
        self.job = MpiJob(self.size, self._modules, MPI.pickle)
        self._is_open = True

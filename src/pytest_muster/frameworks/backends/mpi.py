"""MPI ranks, which muster starts and supervises like any others.

`mpiexec` starts only a small proxy for each rank, which passes its MPI identity on to that rank.
"""

from __future__ import annotations

import ctypes
import linecache
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from pytest_muster.frameworks import open_ports
from pytest_muster.frameworks.backends.base import (
    LOOPBACK,
    LOOPBACK_INTERFACE,
    Backend,
    RankContext,
    SyncState,
)
from pytest_muster.processes import mpi_segments, python
from pytest_muster.processes.channel import Channel, adopt

_JOB_VARIABLES = ("PMI_", "PMIX_", "OMPI_", "PRTE_", "HYDRA_", "HYDI_", "MPI_", "MPIR_", "I_MPI_")
_NEEDED_AT_START = (*_JOB_VARIABLES, "PATH", "HOME", "TMPDIR", "LD_", "PYTHON")
_INHERITED_JOB = re.compile(r"PMIX?_(?!MCA)|OMPI_(COMM|UNIVERSE|APP)_|HYDI_")
_DEFAULTS = {
    # Open MPI refuses root, and more ranks than cores.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    # The job is on one host, so nothing needs to listen beyond loopback.
    "OMPI_MCA_btl": "^tcp",
    "HYDRA_IFACE": LOOPBACK_INTERFACE,
    "MPIR_CVAR_CH3_INTERFACE_HOSTNAME": LOOPBACK,
    "FI_TCP_IFACE": LOOPBACK_INTERFACE,
    "FI_SOCKETS_IFACE": LOOPBACK_INTERFACE,
    "UCX_TLS": "^tcp",
}
_MOST_GFORKER_VARIABLES = 180  # gforker refuses 194 variables, and adds some of its own.
_MOST_COMMUNICATORS = 200  # MPICH runs out at 2,048, and tests make their own.
# mpi4py's methods are native and leave no frame, so this is matched against the calling line.
_BLOCKING_CALL = re.compile(
    r"\.(barrier|bcast|(all)?(reduce|gatherv?)|reduce_scatter\w*|scatterv?|alltoall[vw]?|(ex)?scan"
    r"|s?send|recv|sendrecv\w*|m?probe|wait(all|any|some)|dup|split_type|create_\w+)\("
    r"|\.(?-i:Wait|Split)\(",
    re.IGNORECASE,
)


def find_mpiexec() -> str | None:
    # The MPI wheels put it beside the interpreter, which need not be on PATH.
    return shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def find_local_mpiexec(environment: Mapping[str, str]) -> str:
    # MPICH's usual launcher listens on every interface. The one for a single host opens no port.
    usual = str(find_mpiexec())
    if local := shutil.which(f"{usual}.gforker"):
        return local
    remedy = "install MPICH's mpiexec.gforker beside it (pip install mpich), or "
    open_ports.check(usual, environment, remedy)
    return usual


def split_environment(environment: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the variables that the launcher has room for, and those that must go past it."""
    first = (*_NEEDED_AT_START, "FI_", "UCX_", "MPICH_", "OMP_", "LC_", "LANG")
    items = sorted(environment.items(), key=lambda item: not item[0].startswith(first))
    return dict(items[:_MOST_GFORKER_VARIABLES]), dict(items[_MOST_GFORKER_VARIABLES:])


def job_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables for a new job on this host, without those of any job that we are part of."""
    return _DEFAULTS | {name: environ[name] for name in environ if not _INHERITED_JOB.match(name)}


class Mpi(Backend):
    spins = True

    def __init__(self, place: RankContext) -> None:
        super().__init__(place)
        self._worlds: list[Any] = []  # the original COMM_WORLD, then one for each test

    def prepare(self) -> None:
        super().prepare()
        for name in filter(_INHERITED_JOB.match, list(os.environ)):
            del os.environ[name]
        os.environ.update(_DEFAULTS | dict(os.environ))
        with socket.socket(socket.AF_UNIX) as listener:
            # The path is relative, because a socket's path is limited to about a hundred bytes.
            here = os.getcwd()
            os.chdir(self.place.folder)
            listener.bind(f"mpi{self.place.rank}")
            os.chdir(here)
            listener.listen()
            self.place.gather(None)
            launcher = self._launch() if self.place.rank == 0 else None
            listener.settimeout(0.1)
            while not (proxy := _accept(listener)):
                if launcher and launcher.poll() is not None:
                    raise RuntimeError(f"mpiexec failed:\n{self._log.read_text(errors='replace')}")
        self._proxy = proxy  # The proxy exits when this channel closes.
        job, descriptors = proxy.receive()
        os.environ.update(job | {"PMI_FD": str(descriptors[0])} if descriptors else job)

    @property
    def _log(self) -> Path:
        return self.place.folder / "mpiexec.log"

    def _launch(self) -> subprocess.Popen[bytes]:
        proxy = python.script(__name__, "run_proxy")
        env = {
            name: value for name, value in os.environ.items() if name.startswith(_NEEDED_AT_START)
        }
        command = [
            find_local_mpiexec(os.environ),
            "-n",
            str(self.place.size),
            sys.executable,
            "-c",
            proxy,
        ]
        with self._log.open("wb") as log:
            self._launcher = subprocess.Popen(
                command, env=env, cwd=self.place.folder, stdin=subprocess.DEVNULL, stdout=log,
                stderr=log,
            )  # fmt: skip
        return self._launcher

    def join(self) -> None:
        from mpi4py import MPI

        if not MPI.Is_initialized():
            MPI.Init_thread()
        if (size := MPI.COMM_WORLD.Get_size()) != self.place.size:
            raise RuntimeError(
                f"MPI started with {size} ranks, not {self.place.size}: "
                f"{find_mpiexec()} must belong to the MPI library that mpi4py loads"
            )

    def begin_test(self) -> None:
        """Give each test a new communicator behind `COMM_WORLD`.

        A rank can leave a small broadcast or send without a partner, and MPI has no way to tell.
        On a communicator that is never used again, such a message does no harm.
        """
        mpi = sys.modules["mpi4py.MPI"]
        if not self._worlds:
            self._worlds.append(mpi.Intracomm(mpi.COMM_WORLD))
        self._worlds.append(self._worlds[0].Dup())
        self._worlds[-1].Set_name("MPI_COMM_WORLD")
        _replace_comm_world(self._worlds[-1])
        if len(self._worlds) == 2:
            self.place.gather(None)
            mpi_segments.unlink(os.getpid())  # A gang that fails would leave them behind.

    def is_communicating(self, frame: FrameType) -> bool:
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        return bool(_BLOCKING_CALL.search(line))

    def sync_state(self) -> SyncState:
        finalized = sys.modules["mpi4py.MPI"].Is_finalized()
        return SyncState(not finalized and len(self._worlds) < _MOST_COMMUNICATORS)

    def leave(self) -> None:
        if self._worlds:
            _replace_comm_world(self._worlds[0])
        finalize()


def finalize() -> None:
    """Finalize MPI. mpi4py does so when an interpreter ends, but ranks exit without that step."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() is True and not mpi.Is_finalized():
        mpi.Finalize()


def _replace_comm_world(communicator: Any) -> None:
    # The object is overwritten in place, because test modules keep references to it.
    mpi = sys.modules["mpi4py.MPI"]
    target, source = mpi._addressof(mpi.COMM_WORLD), mpi._addressof(communicator)
    ctypes.memmove(target, source, mpi._sizeof(communicator))


def _accept(listener: socket.socket) -> Channel | None:
    try:
        return Channel(adopt(listener.accept()[0].detach()))
    except TimeoutError:
        return None


def run_proxy() -> None:
    rank = os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"mpi{rank}")
        job = {name: value for name, value in os.environ.items() if name.startswith(_JOB_VARIABLES)}
        Channel(connection).send(job, [int(job["PMI_FD"])] if "PMI_FD" in job else [])
        connection.recv(1)

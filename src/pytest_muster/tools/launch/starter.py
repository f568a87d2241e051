"""The far side of a launch: a light template, whose children turn into the launched programs."""

from __future__ import annotations

import json
import os
import pickle
import select
import signal
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

from pytest_muster.frameworks import mpi_segments
from pytest_muster.processes import template, tree
from pytest_muster.processes.channel import Channel, Socket, adopt
from pytest_muster.processes.output import redirect
from pytest_muster.tools.launch.inside import sitecustomize

# Open MPI, MPICH, torchrun, Paddle. MPI's come first: the others may be left from a user's shell.
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "RANK", "PADDLE_TRAINER_ID")


class Command(NamedTuple):
    arguments: list[str]
    env: dict[str, str]
    log: str


class Rank(NamedTuple):
    number: int
    program: list[str]
    env: dict[str, str]  # on top of the one that it is started with
    log: str
    journal: str
    coverage: tuple[str, str] | None
    store: tuple[str, int] | None  # to wake


class Store(NamedTuple):
    """Serve torch's `env://`, as torchrun's agent does. Carries the listening socket."""


def serve(folder: str, channel: str) -> None:
    os._exit(_obey(*template.serve(Channel(adopt(int(channel))), folder, lambda imports: None)))


def _obey(folder: str, position: int, channel: int, tickets: int) -> int:
    os.close(tickets)
    order, descriptors = Channel(adopt(channel)).receive()
    os.setpgid(0, 0)  # a script that signals its whole group must not reach its keeper
    if isinstance(order, Store):
        _serve_store(adopt(descriptors[0]))
    _execute(_command_of(order) if isinstance(order, Rank) else order)


def _command_of(rank: Rank) -> Command:
    env = os.environ | rank.env
    orders = {"rank": rank.number, "journal": rank.journal, "python_path": env.get("PYTHONPATH")}
    ours = {
        sitecustomize.ORDERS: json.dumps(
            {**orders, "coverage": rank.coverage, "store": rank.store}
        ),
        "PYTHONPATH": os.pathsep.join(filter(None, [sitecustomize.FOLDER, env.get("PYTHONPATH")])),
    }
    return Command([sys.executable, "-u", *rank.program], env | ours, rank.log)


def _execute(command: Command) -> NoReturn:
    redirect(1, command.log)
    redirect(2, command.log)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(command.arguments[0], command.arguments, command.env)


def _serve_store(listener: Socket) -> NoReturn:
    # torch's own server would listen on every interface, and would end with rank 0.
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    poll.poll()
    from torch.distributed import TCPStore

    address, port = listener.getsockname()[:2]
    _store = TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    while True:
        signal.pause()


def stand_in(file: str) -> None:
    """What another launcher starts for each rank: it runs the rank, and says how that ended."""
    number = next(int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ)
    rank: Rank = pickle.loads(Path(file).read_bytes())[number]
    pid = tree.fork(lambda: _execute(_command_of(rank)))
    # Launchers signal whole groups, so the rank hears it too.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def abort(*_: object) -> None:
        # How MPICH's local launcher ends a job. A rank that stayed would return from MPI_Abort.
        mpi_segments.unlink(pid)
        tree.send_signal(pid, signal.SIGKILL)
        sitecustomize.report(rank.journal, number, "aborted", None)
        os._exit(1)

    signal.signal(signal.SIGINT, abort)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    sitecustomize.report(rank.journal, number, "exited", code)
    os._exit(code if code >= 0 else 128 - code)

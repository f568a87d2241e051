"""A light template whose children exec the launched programs, and a wrapper for one rank."""

from __future__ import annotations

import json
import os
import pickle
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from pytest_muster.frameworks.backends.torch_group import serve_store
from pytest_muster.processes import mpi_segments, template, tree
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.output import redirect
from pytest_muster.tools.launch.inside import sitecustomize

# MPI's variables come first, because torchrun's and Paddle's may be left in a user's shell.
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "RANK", "PADDLE_TRAINER_ID")


class ExecCommand(NamedTuple):
    arguments: list[str]
    env: dict[str, str]
    log: str


class RankSpec(NamedTuple):
    number: int
    program: list[str]
    log: str
    journal: str
    coverage: tuple[str, str] | None
    env: Mapping[str, str] = {}  # added to the inherited environment
    store: tuple[str, int] | None = None  # where to connect as the script imports torch


class ServeStore(NamedTuple):
    """Tells a child to serve torch's store. The listening socket is sent with it."""


def serve(folder: str, channel: str) -> None:
    forked = template.serve(Channel(adopt(int(channel))), folder, lambda imports: None)
    _run_child(forked.folder, forked.position, forked.channel, forked.tickets)


def _run_child(folder: str, position: int, channel: int, work_queue: int) -> NoReturn:
    os.close(work_queue)
    message, descriptors = Channel(adopt(channel)).receive()
    os.setpgid(0, 0)  # A script that signals its whole group must not reach the reaper.
    if isinstance(message, ServeStore):
        _store = serve_store(adopt(descriptors[0]))  # It has its own process, to outlast rank 0.
        while True:
            signal.pause()
    _execute(_command_of(message) if isinstance(message, RankSpec) else message)


def _command_of(rank: RankSpec) -> ExecCommand:
    env = {**os.environ, **rank.env}
    path = env.get("PYTHONPATH")
    settings = [rank.number, rank.journal, rank.coverage, rank.store, path]
    env[sitecustomize.SETTINGS] = json.dumps(settings)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [sitecustomize.FOLDER, path]))
    return ExecCommand([sys.executable, "-u", *rank.program], env, rank.log)


def _execute(command: ExecCommand) -> NoReturn:
    redirect(1, command.log)
    redirect(2, command.log)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(command.arguments[0], command.arguments, command.env)


def rank_wrapper(file: str) -> None:
    """Run one rank and write its exit to the journal. Other launchers start this for each rank."""
    number = next(int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ)
    rank: RankSpec = pickle.loads(Path(file).read_bytes())[number]
    pid = tree.fork(lambda: _execute(_command_of(rank)))
    # Launchers signal whole groups, so the rank gets SIGTERM too.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def abort(*_: object) -> None:
        # MPICH's local launcher aborts with SIGINT. A surviving rank would return from MPI_Abort.
        mpi_segments.unlink(pid)
        tree.send_signal(pid, signal.SIGKILL)
        sitecustomize.report(rank.journal, number, "aborted", None)
        os._exit(1)

    signal.signal(signal.SIGINT, abort)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    sitecustomize.report(rank.journal, number, "exited", code)
    os._exit(code if code >= 0 else 128 - code)

"""The first steps of a worker, in each start mode."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_muster import keys
from pytest_muster.compat import cpython
from pytest_muster.frameworks import threads
from pytest_muster.frameworks.backends.base import variables
from pytest_muster.processes import memo, python
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.output import redirect
from pytest_muster.processes.reaper import Forked
from pytest_muster.processes.supervisor import PARENT_FOLDER
from pytest_muster.protocol.spec import OutputFiles, WorkerSpec
from pytest_muster.startup import environment, insulation, lifecycle, serving, withheld
from pytest_muster.startup.preloading import Preloader
from pytest_muster.util import clock
from pytest_muster.worker.connection import Connection
from pytest_muster.worker.session import NewSession, continue_inherited
from pytest_muster.worker.worker import Worker


def serve(run_folder: str, channel: str) -> NoReturn:
    """The main function of a template that is a new interpreter."""
    withheld.guard()
    _serve(Channel(adopt(int(channel))), Path(run_folder), Preloader())


def serve_forked(
    channel: Channel, run_folder: Path, preloader: Preloader, origin: keys.InitialState
) -> NoReturn:
    """The main function of a template that was forked from the controller, which has unwound."""
    environment.apply(environment.changes(environment.snapshot(), origin.environment))
    sys.path[:] = [*origin.path, *(entry for entry in sys.path if entry not in origin.path)]
    _serve(channel, run_folder, preloader)


def _serve(channel: Channel, run_folder: Path, preloader: Preloader) -> NoReturn:
    insulation.insulate()
    forked = serving.wait_for_fork(channel, run_folder, preloader)
    NewSession(_become_worker(forked, preloader)).run()


def serve_session(
    channel: Channel, run_folder: Path, preloader: Preloader, session: pytest.Session
) -> NoReturn:
    """The main function of a template that was forked with the suite loaded."""
    with lifecycle.never_returning():
        forked = serving.wait_for_fork(channel, run_folder, preloader)
        lifecycle.forget_exit_handlers()
        continue_inherited(_become_worker(forked, preloader), session)


def run_spawned(folder: str, *numbers: str) -> NoReturn:
    withheld.guard()
    insulation.insulate()
    position, channel, tickets, *shared = map(int, numbers)
    forked = Forked(folder, position, channel, tickets, tuple(shared))
    NewSession(_worker(forked, memo.read(shared[0]), Preloader())).run()


def _become_worker(forked: Forked, preloader: Preloader) -> Worker:
    spec: WorkerSpec = memo.read(forked.shared[0])
    rank = spec.site.ranks[forked.position]
    for descriptor in 1, 2:
        redirect(descriptor, OutputFiles.of(Path(forked.folder), rank).uncaptured)
    os.environ.update(spec.environment | {PARENT_FOLDER: forked.folder})
    if spec.backend:
        os.environ.update(variables(rank, spec.ranks, spec.run_id, spec.site))
    if spec.mode == "spawn":
        descriptors = forked.channel, forked.tickets, *forked.shared
        for end in descriptors:
            os.set_inheritable(end, True)
        flags = cpython.interpreter_flags()
        arguments = forked.folder, forked.position, *descriptors
        command = python.command(__name__, "run_spawned", *arguments, path=sys.path, flags=flags)
        os.execv(sys.executable, command)
    lifecycle.reset_after_fork(preloader, spec.random_state)
    threads.resize_pools(spec.resized_threads)
    return _worker(forked, spec, preloader)


def _worker(forked: Forked, spec: WorkerSpec, preloader: Preloader) -> Worker:
    serving.forget_our_hash_seed()
    folder, rank = Path(forked.folder), spec.site.ranks[forked.position]
    connection = Connection(forked.channel, forked.tickets, OutputFiles.of(folder, rank).stacks)
    spec_memo, invocation_memo, pauses = forked.shared
    clock.share_pauses(pauses)
    os.close(spec_memo)
    os.close(pauses)
    os.set_inheritable(invocation_memo, False)
    return Worker(folder, rank, spec, invocation_memo, connection, preloader)

"""The program behind the script `pytest`: the server, and what its forks become."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from pytest_muster import keys
from pytest_muster.compat import pytest_internals
from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.output import redirect
from pytest_muster.processes.reaper import ChildWatcher
from pytest_muster.server.branches import Delivery, LeaveLoop
from pytest_muster.server.client import SERVE
from pytest_muster.server.orders import Order
from pytest_muster.server.root import Root
from pytest_muster.startup import descriptors, lifecycle
from pytest_muster.startup.preloading import Preloader
from pytest_muster.startup.served import RunPytest, ServedRun, WantTemplate
from pytest_muster.worker.main import serve_forked

SERVER_NAME = "muster-server"  # what `ps` shows


def main() -> NoReturn:
    if sys.argv[1:2] != [SERVE]:
        sys.exit(pytest_internals.console_main())
    preloader, name = Preloader(), tree.rename(SERVER_NAME)
    order, sockets = _serve(Root(int(sys.argv[2]), int(sys.argv[3]), preloader).serve)
    channels = [Channel(adopt(each)) for each in sockets]
    if isinstance(order.purpose, WantTemplate):
        _, run_folder, origin = order.purpose
        _take_on(order, name)
        for stream in 1, 2:
            redirect(stream, run_folder / "templates.log")
        serve_forked(channels[0], run_folder, preloader, origin)
    assert isinstance(order.purpose, RunPytest)
    client, link = _fork_for_client(*channels)
    _take_on(order, name)
    lifecycle.reset_after_fork(preloader)
    keys.unclaimed.append(ServedRun(link, client, preloader, order.purpose, list(order.done)))
    lifecycle.end_interpreter(preloader, pytest_internals.console_main())


def _serve(loop: Callable[[], object]) -> Delivery:
    """This returns only in a fork that is to be a run or a template."""
    while True:
        try:
            loop()
        except LeaveLoop as fork:
            if isinstance(loop := fork.args[0], Delivery):
                return loop
        except BaseException:  # The libraries' exit handlers are for the runs.
            os._exit(1)
        else:
            os._exit(0)


def _take_on(order: Order, name: str) -> None:
    tree.rename(name)
    order.command.adopt()
    lifecycle.renew_standard_modules()


def _fork_for_client(client: Channel, link: Channel) -> list[Channel]:
    """This returns in the run, with the client's descriptors. Its parent stays to wait for it."""
    try:
        client.send(("ready", None))
        numbers, received = client.receive()
    except (OSError, EOFError):
        os._exit(0)
    kept = [descriptors.above(max(numbers), each.socket.fileno()) for each in (client, link)]
    link.close()
    watcher, parent = ChildWatcher(client), os.getpid()
    if pid := tree.fork_quietly():
        for descriptor in *received, *kept:
            os.close(descriptor)
        _wait_for(pid, client, watcher)
    # Ctrl-Z stops a group only if it has a parent in another group of its session.
    os.setpgid(0, 0)
    watcher.leave()
    tree.die_with(parent)
    client, link = (Channel(adopt(each)) for each in kept)
    if not descriptors.place(numbers, received):
        client.try_send(("cold", "a library has a file open under the number of a descriptor"))
        os._exit(0)
    descriptors.reopen_streams()
    return [client, link]


def _wait_for(run: int, client: Channel, watcher: ChildWatcher) -> NoReturn:
    """Pass the client's signals to the run, and the run's fate to the client."""
    with contextlib.suppress(OSError):  # Whoever comes first makes the group.
        os.setpgid(run, run)
    while True:
        if watcher.wait():
            try:
                number = client.receive()[0]
            except EOFError:
                os.killpg(run, signal.SIGKILL)
                os._exit(0)
            # The others come from a terminal, which signals a whole job.
            is_for_one = number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
            tree.send_signal(run if is_for_one else -run, number)
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if child[0] == run and os.WIFSTOPPED(child[1]):
                    client.try_send(("stopped", os.WSTOPSIG(child[1])))
                elif child[0] == run:
                    client.try_send(("exited", os.waitstatus_to_exitcode(child[1])))
                    os._exit(0)

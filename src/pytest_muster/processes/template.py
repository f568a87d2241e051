"""An idle, single-threaded process with its imports done, which forks gangs on request."""

from __future__ import annotations

import os
import shutil
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_muster.processes import leftovers, reaper, tree
from pytest_muster.processes.channel import Channel, adopt


class Fork(NamedTuple):
    """Start a gang. Carries the descriptors that `reaper.start_ranks` takes."""

    folder: str


class ShareWithRanks(NamedTuple):
    """Carries descriptors for every rank of the next gang. A large gang's `Fork` has no room."""


class ForkTemplate(NamedTuple):
    """Fork a second template, which serves the channel that this message carries."""


class Load(NamedTuple):
    """Import modules before any gang needs them."""

    imports: Any


class Serving(NamedTuple):
    pid: int


class Unsafe(NamedTuple):
    """An import made this template unfit to fork. It ends once the gangs below it have."""

    module: str
    reason: str


def serve(channel: Channel, folder: str, load: Callable[[Any], Unsafe | None]) -> reaper.Forked:
    """Become a template. This returns only in the ranks, so that they have none of its frames.

    `folder` is the run's folder. The template removes it if the controller has died.
    """
    watcher = reaper.ChildWatcher(channel)
    channel.try_send(Serving(os.getpid()))
    children: set[int] = set()
    shared: list[int] = []
    fit = True
    while fit or children:
        readable = watcher.wait()
        _reap(children)
        if not readable:
            continue
        try:
            request, descriptors = channel.receive()
        except EOFError:
            tree.kill_descendants()
            leftovers.remove(folder)
            shutil.rmtree(folder, ignore_errors=True)
            break
        match request if fit else None:
            case Load(imports):
                if unsafe := load(imports):
                    channel.try_send(unsafe)
                    fit = False
            case Fork() | ForkTemplate() if (pid := _try_to_fork()) != 0:
                if pid:
                    children.add(pid)
            case ShareWithRanks():
                shared = descriptors
                continue
            case Fork(gang_folder):
                watcher.leave()
                return reaper.start_ranks(gang_folder, descriptors, shared)
            case ForkTemplate():
                watcher.leave()
                channel, children = Channel(adopt(descriptors.pop())), set()
                watcher = reaper.ChildWatcher(channel)
                channel.try_send(Serving(os.getpid()))
        for descriptor in *descriptors, *shared:
            os.close(descriptor)
        shared = []
    tree.kill_descendants()
    os._exit(0)


def _try_to_fork() -> int | None:
    """A refusal must not end the template, as the gangs below it would end too."""
    try:
        return tree.fork_quietly()
    except BlockingIOError:
        os.write(2, reaper.NO_MORE_PROCESSES)
        return None


def _reap(children: set[int]) -> None:
    """Reap children. A reaper that was killed left orphans here, and those are ended too."""
    ended = tree.reap()
    children.difference_update(pid for pid, _ in ended)
    if any(code < 0 for _, code in ended):
        for orphan in set(tree.children(os.getpid())) - children:
            for pid in orphan, *tree.descendants(orphan):
                tree.send_signal(pid, signal.SIGKILL)

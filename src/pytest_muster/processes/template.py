"""An idle, single-threaded process with its imports done, which forks gangs on request."""

from __future__ import annotations

import os
import shutil
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_muster.processes import reaper, tree
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.watcher import ChildWatcher


class Fork(NamedTuple):
    """Start a gang. Carries the descriptors that `keeper.keep` takes."""

    folder: str


class ForkTemplate(NamedTuple):
    """Fork a second template, which serves the channel that this message carries."""


class Load(NamedTuple):
    """Import ahead."""

    imports: Any


class Serving(NamedTuple):
    pid: int


class Unsafe(NamedTuple):
    """An import made this template unfit to fork. It ends once the gangs below it have."""

    module: str
    reason: str


def serve(channel: Channel, folder: str, load: Callable[[Any], Unsafe | None]) -> reaper.Forked:
    """Become a template. This returns only in the ranks, so that they have none of its frames.

    `folder` is the run's. It is removed here if the controller cannot do it.
    """
    watcher = ChildWatcher(channel)
    channel.try_send(Serving(os.getpid()))
    ours: set[int] = set()
    fit = True
    while fit or ours:
        readable = watcher.wait()
        _bury(ours)
        if not readable:
            continue
        try:
            request, descriptors = channel.receive()
        except EOFError:
            tree.kill_descendants()
            shutil.rmtree(folder, ignore_errors=True)
            break
        match request if fit else None:
            case Load(imports):
                if unsafe := load(imports):
                    channel.try_send(unsafe)
                    fit = False
            case Fork() | ForkTemplate() if pid := tree.fork_quietly():
                ours.add(pid)
            case Fork(gang_folder):
                watcher.leave()
                return reaper.start_ranks(gang_folder, descriptors)
            case ForkTemplate():
                watcher.leave()
                channel, ours = Channel(adopt(descriptors.pop())), set()
                watcher = ChildWatcher(channel)
                channel.try_send(Serving(os.getpid()))
        for descriptor in descriptors:
            os.close(descriptor)
    tree.kill_descendants()
    os._exit(0)


def _bury(ours: set[int]) -> None:
    """Reap children. A keeper that was killed left orphans here, and those are ended too."""
    ended = tree.reap()
    ours.difference_update(pid for pid, _ in ended)
    if any(code < 0 for _, code in ended):
        for orphan in set(tree.children(os.getpid())) - ours:
            for pid in orphan, *tree.descendants(orphan):
                tree.send_signal(pid, signal.SIGKILL)

"""The parent of one gang's ranks. It reports how each one ended, then ends all that they left.

Orphans are adopted here, so everything below a keeper belongs to its gang, and nothing else does.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.watcher import ChildWatcher


class Spawned(NamedTuple):
    reaper: int
    ranks: tuple[int, ...]


class Exited(NamedTuple):
    rank: int
    code: int  # negative for a signal


class Forked(NamedTuple):
    """What a rank's new process knows."""

    folder: str  # the gang's
    position: int  # among the gang's ranks on this machine
    channel: int
    tickets: int


def start_ranks(folder: str, descriptors: Sequence[int]) -> Forked:
    """Become a keeper. This returns only in the ranks, so that they have none of its frames.

    `descriptors` holds the keeper's channel, and then each rank's channel and tickets.
    """
    channel = Channel(adopt(descriptors[0]))
    watcher = ChildWatcher(channel)
    reaper = os.getpid()
    living: dict[int, int] = {}
    try:
        for rank, ends in enumerate(zip(descriptors[1::2], descriptors[2::2], strict=True)):
            if pid := tree.fork_quietly():
                living[pid] = rank
                continue
            watcher.leave()
            tree.die_with(reaper)
            for descriptor in set(descriptors[1:]) - set(ends):
                os.close(descriptor)
            return Forked(folder, rank, *ends)
        for descriptor in descriptors[1:]:
            os.close(descriptor)
        channel.try_send(Spawned(reaper, tuple(living)))
        while living and not watcher.wait():
            for pid, code in tree.reap():
                if pid in living:
                    channel.try_send(Exited(living.pop(pid), code))
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    tree.kill_descendants()
    os._exit(0)

"""The parent of one gang's ranks. It reports how each one ended, then ends all that they left.

Orphans are adopted here, so everything below a reaper belongs to its gang, and nothing else does.
"""

from __future__ import annotations

import os
import select
import signal
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from pytest_muster.processes import leftovers, tree
from pytest_muster.processes.channel import Channel, adopt

# A reaper survives these signals, whoever sends them. It ends when its channel closes.
_SIGNALS = (
    signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1,
    signal.SIGUSR2,
)  # fmt: skip

NO_MORE_PROCESSES = b"the limit on processes (ulimit -u, or a cgroup's pids.max) is reached\n"


class Spawned(NamedTuple):
    reaper: int
    ranks: tuple[int, ...]


class Exited(NamedTuple):
    rank: int
    code: int  # negative for a signal


class Hold(NamedTuple):
    """Carries a descriptor that is to stay open for as long as any process of the gang lives."""


class Forked(NamedTuple):
    """What a rank's new process inherits from the reaper."""

    folder: str  # the gang's folder
    position: int  # among the gang's ranks on this machine
    channel: int
    tickets: int
    shared: tuple[int, ...] = ()  # descriptors that every rank gets


def _wake_up(number: int, frame: FrameType | None) -> None:
    pass


class ChildWatcher:
    """Owns the signal handling of a process that does nothing but wait for its children."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self._handlers = {number: signal.signal(number, _wake_up) for number in _SIGNALS}
        signal.set_wakeup_fd(self._wake_writer, warn_on_full_buffer=False)
        if os.getsid(0) != os.getpid():
            os.setsid()  # This process must survive a kill of the run's group, to clean up.
        tree.adopt_orphans()

    def wait(self) -> bool:
        """Sleep until a child ends or the channel is readable. Returns whether it is readable."""
        poll = select.poll()
        poll.register(self._wake_reader, select.POLLIN)
        poll.register(self._channel.socket, select.POLLIN)
        ready = dict(poll.poll())
        if self._wake_reader in ready:
            os.read(self._wake_reader, 4096)
        return self._channel.socket.fileno() in ready

    def leave(self) -> None:
        """Give a newly forked child the signal handling that the suite set up."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        os.close(self._wake_reader)
        os.close(self._wake_writer)
        self._channel.close()


def start_ranks(folder: str, descriptors: Sequence[int], shared: Sequence[int]) -> Forked:
    """Become a reaper. This returns only in the ranks, so that they have none of its frames.

    `descriptors` holds the reaper's channel, and then each rank's channel and tickets.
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
            return Forked(folder, rank, *ends, tuple(shared))
        for descriptor in *descriptors[1:], *shared:
            os.close(descriptor)
        channel.try_send(Spawned(reaper, tuple(living)))
        while living and not (watcher.wait() and _is_dismissed(channel)):
            for pid, code in tree.reap():
                if pid in living:
                    channel.try_send(Exited(living.pop(pid), code))
    except BlockingIOError:
        os.write(2, NO_MORE_PROCESSES)
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    tree.kill_descendants()
    leftovers.remove(folder)
    os._exit(0)


def _is_dismissed(channel: Channel) -> bool:
    try:
        return not isinstance(channel.receive()[0], Hold)
    except EOFError:
        return True

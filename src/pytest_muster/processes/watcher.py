"""What a process needs in order to do nothing but look after its children."""

from __future__ import annotations

import os
import select
import signal
from types import FrameType

from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel

# A parent outlives these, whoever sends them: it ends when its channel does, and then cleans up.
_SIGNALS = (
    signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1,
    signal.SIGUSR2,
)  # fmt: skip


def _wake_up(number: int, frame: FrameType | None) -> None:
    pass


class ChildWatcher:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._alarm, self._bell = os.pipe()
        os.set_blocking(self._bell, False)
        self._handlers = {number: signal.signal(number, _wake_up) for number in _SIGNALS}
        signal.set_wakeup_fd(self._bell, warn_on_full_buffer=False)
        if os.getsid(0) != os.getpid():
            os.setsid()  # so that killing the run's process group leaves someone to clean up
        tree.adopt_orphans()

    def wait(self) -> bool:
        """Sleep until a child ends or the channel has something to read. True for the latter."""
        poll = select.poll()
        poll.register(self._alarm, select.POLLIN)
        poll.register(self._channel.socket, select.POLLIN)
        ready = dict(poll.poll())
        if self._alarm in ready:
            os.read(self._alarm, 4096)
        return self._channel.socket.fileno() in ready

    def leave(self) -> None:
        """Give a newly forked child the signal handling that the suite set up."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        os.close(self._alarm)
        os.close(self._bell)
        self._channel.close()

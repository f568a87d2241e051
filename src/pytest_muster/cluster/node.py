"""The process on each node: a station whose orders and news go through a channel."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

from pytest_muster.cluster.messages import Batch, Briefing, Coverage, Failed
from pytest_muster.cluster.workplace import Workplace
from pytest_muster.compat import coverage
from pytest_muster.machine import limits
from pytest_muster.machine.gpus import GpuError, open_driver
from pytest_muster.node import orders
from pytest_muster.node.agent import Station
from pytest_muster.node.host import survey
from pytest_muster.node.orders import News
from pytest_muster.node.templates import Templates
from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.supervisor import PARENT_FOLDER, Supervisor
from pytest_muster.protocol import messages
from pytest_muster.protocol.spec import Source
from pytest_muster.util.clock import monotonic

_LEVEL_EVERY = 1.0  # it is also the sign of life
# A node's processes die in any order. If this one follows a worker, the worker's test is blameless.
_TO_SEE_IF_THE_NODE_DIES = 2.0


def main(descriptor: int) -> None:
    channel = Channel(adopt(descriptor))
    os.environ.pop(PARENT_FOLDER, None)
    tree.adopt_orphans()
    supervisor = Supervisor()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # as when its machine shuts down
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            channel.send(None)
            if failure := _serve(channel, channel.receive()[0], supervisor):
                channel.send(failure)
                # Until the controller hangs up, so that this node is not tried again.
                while channel.socket.recv(1 << 16):
                    pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        tree.kill_descendants()
        supervisor.close()


def _serve(channel: Channel, briefing: Briefing, supervisor: Supervisor) -> Failed | None:
    try:
        Node(channel, briefing, supervisor).serve()
    except (OSError, GpuError) as error:
        return Failed(str(error))
    except Exception:
        return Failed(traceback.format_exc())
    return None


class Node:
    def __init__(self, channel: Channel, briefing: Briefing, supervisor: Supervisor) -> None:
        self._channel = channel
        self._scratch = supervisor.folder
        self._place = place = Workplace(briefing, self._scratch)
        self._coverage: dict[int, Path] = {}  # the folder for each gang's data
        self._struck: dict[int, float] = {}  # when each such gang's end may be told
        self._ended: list[News] = []
        templates = Templates(supervisor, place.origin, place.folder, briefing.hash_seed)
        templates.get(Source("preload", place.inwards(briefing.libraries)))
        name, address, slots, share, _ = briefing.offer
        driver, memory = open_driver(os.environ), limits.memory()
        host = survey(driver, slots, slots, min(share or memory.total, memory.total))
        capacity = host.capacity._replace(memory=min(host.memory, memory.available))
        host = host._replace(capacity=capacity, name=name, address=address)
        self._station = Station(host, driver, templates, lambda: place.invocation, _LEVEL_EVERY)
        supervisor.wake_for(channel)
        channel.send(host)

    def serve(self) -> None:
        while not self._channel.ended:
            if news := list(self._gather()):
                self._channel.send(Batch(monotonic(), news))
            for gang, order in self._channel.drain():
                if isinstance(order, orders.Start):
                    order = self._localise(gang, order)
                self._station.obey(gang, order)

    def _localise(self, gang: int, start: orders.Start) -> orders.Start:
        inwards, assignment = self._place.inwards, start.assignment
        assignment.files = inwards(assignment.files)
        assignment.inert_files = inwards(assignment.inert_files)
        assignment.environment = inwards(assignment.environment)
        assignment.workerinputs = inwards(assignment.workerinputs)
        if assignment.base_temp:
            (self._scratch / "tmp").mkdir(exist_ok=True)
            assignment.base_temp = self._scratch / "tmp" / assignment.base_temp.name
        if coverage.is_wanted(assignment.workerinputs[0]):
            folder = self._coverage[gang] = Path(tempfile.mkdtemp(dir=self._scratch))
            assignment.environment |= coverage.measure_into(folder, assignment.workerinputs)
        return orders.Start(inwards(start.source), assignment)

    def _gather(self) -> Iterator[News]:
        for gang, rank, message in self._station.poll():
            if isinstance(message, orders.Remains) and message.was_struck:
                self._struck[gang] = monotonic() + _TO_SEE_IF_THE_NODE_DIES
            news = gang, rank, self._for_the_controller(message)
            if isinstance(message, orders.Left):  # on hearing this, the controller judges a death
                self._ended.append(news)
                yield from self._coverage_of(gang)
            else:
                yield news
        for news in [each for each in self._ended if self._struck.get(each[0], 0) <= monotonic()]:
            self._ended.remove(news)
            self._struck.pop(news[0], None)
            yield news

    def _coverage_of(self, gang: int) -> Iterator[News]:
        if folder := self._coverage.pop(gang, None):
            if data := coverage.gather(folder, self._place.outwards):
                yield orders.NO_GANG, 0, Coverage(data)
            shutil.rmtree(folder)

    def _for_the_controller(self, message: object) -> object:
        """With paths that the user can open."""
        outwards = self._place.outwards
        if isinstance(message, messages.Phase | messages.Done):
            for report in message.reports:
                report["longrepr"] = outwards(report.get("longrepr"))
            if isinstance(message, messages.Done):
                message.warnings = outwards(message.warnings)
            return message
        has_paths = orders.Remains | orders.Left | messages.Finished | messages.OtherTests
        return outwards(message) if isinstance(message, has_paths) else message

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

from pytest_muster.cluster.messages import Coverage, EventBatch, Failed, NodeConfig
from pytest_muster.cluster.tree import RemoteTree
from pytest_muster.compat import coverage
from pytest_muster.machine import limits
from pytest_muster.machine.gpus import GpuError, open_driver
from pytest_muster.node import orders
from pytest_muster.node.agent import NodeAgent
from pytest_muster.node.host import detect_host
from pytest_muster.node.orders import News
from pytest_muster.node.templates import Templates
from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.supervisor import PARENT_FOLDER, Supervisor
from pytest_muster.protocol import messages
from pytest_muster.protocol.spec import StartRecipe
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


def _serve(channel: Channel, node_config: NodeConfig, supervisor: Supervisor) -> Failed | None:
    try:
        Node(channel, node_config, supervisor).serve()
    except (OSError, GpuError) as error:
        return Failed(str(error))
    except Exception:
        return Failed(traceback.format_exc())
    return None


class Node:
    def __init__(self, channel: Channel, node_config: NodeConfig, supervisor: Supervisor) -> None:
        self._channel = channel
        self._scratch = supervisor.folder
        self._place = place = RemoteTree(node_config, self._scratch)
        self._coverage: dict[int, Path] = {}  # the folder for each gang's data
        self._struck: dict[int, float] = {}  # when each such gang's end may be told
        self._ended: list[News] = []
        templates = Templates(supervisor, place.origin, place.folder, node_config.hash_seed)
        templates.get(StartRecipe("preload", place.to_node(node_config.libraries)))
        name, address, slots, share, _ = node_config.offer
        driver, memory = open_driver(os.environ), limits.memory()
        host = detect_host(driver, slots, slots, min(share or memory.total, memory.total))
        capacity = host.capacity._replace(memory=min(host.memory, memory.available))
        host = host._replace(capacity=capacity, name=name, address=address)
        self._station = NodeAgent(host, driver, templates, lambda: place.invocation, _LEVEL_EVERY)
        supervisor.wake_for(channel)
        channel.send(host)

    def serve(self) -> None:
        while not self._channel.ended:
            if news := list(self._gather()):
                self._channel.send(EventBatch(monotonic(), news))
            for gang, order in self._channel.drain():
                if isinstance(order, orders.StartRanks):
                    order = self._localise(gang, order)
                self._station.obey(gang, order)

    def _localise(self, gang: int, start: orders.StartRanks) -> orders.StartRanks:
        to_node, spec = self._place.to_node, start.spec
        spec.files = to_node(spec.files)
        spec.inert_files = to_node(spec.inert_files)
        spec.environment = to_node(spec.environment)
        spec.workerinputs = to_node(spec.workerinputs)
        if spec.base_temp:
            (self._scratch / "tmp").mkdir(exist_ok=True)
            spec.base_temp = self._scratch / "tmp" / spec.base_temp.name
        if coverage.is_wanted(spec.workerinputs[0]):
            folder = self._coverage[gang] = Path(tempfile.mkdtemp(dir=self._scratch))
            spec.environment |= coverage.measure_into(folder, spec.workerinputs)
        return orders.StartRanks(to_node(start.recipe), spec)

    def _gather(self) -> Iterator[News]:
        for gang, rank, message in self._station.poll():
            if isinstance(message, orders.ExitEvidence) and message.killed_externally:
                self._struck[gang] = monotonic() + _TO_SEE_IF_THE_NODE_DIES
            news = gang, rank, self._for_the_controller(message)
            if isinstance(
                message, orders.GangExited
            ):  # on hearing this, the controller judges a death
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
            if data := coverage.gather(folder, self._place.to_controller):
                yield orders.NO_GANG, 0, Coverage(data)
            shutil.rmtree(folder)

    def _for_the_controller(self, message: object) -> object:
        """With paths that the user can open."""
        to_controller = self._place.to_controller
        if isinstance(message, messages.Phase | messages.Done):
            for report in message.reports:
                report["longrepr"] = to_controller(report.get("longrepr"))
            if isinstance(message, messages.Done):
                message.warnings = to_controller(message.warnings)
            return message
        has_paths = (
            orders.ExitEvidence | orders.GangExited | messages.Finished | messages.OtherTests
        )
        return to_controller(message) if isinstance(message, has_paths) else message

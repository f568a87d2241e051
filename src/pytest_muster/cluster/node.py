"""The process on each node: an agent whose commands and events go through a channel."""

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
from pytest_muster.node.agent import NodeAgent
from pytest_muster.node.host import detect_host
from pytest_muster.node.templates import Templates
from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.supervisor import PARENT_FOLDER, Supervisor
from pytest_muster.protocol import messages
from pytest_muster.protocol.messages import GangEvent
from pytest_muster.protocol.spec import StartRecipe
from pytest_muster.util.clock import monotonic

_USAGE_EVERY = 1.0  # This message is also the sign of life.
# A node's processes die in any order. If this one follows a worker, the worker's test is blameless.
_TO_SEE_IF_THE_NODE_DIES = 2.0
_WITH_PATHS = (messages.ExitEvidence, messages.GangExited, messages.Finished, messages.OtherTests)


def main(descriptor: int) -> None:
    channel = Channel(adopt(descriptor))
    os.environ.pop(PARENT_FOLDER, None)
    tree.adopt_orphans()
    supervisor = Supervisor()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # A shutdown sends this signal.
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            channel.send(None)
            if failure := _serve(channel, channel.receive()[0], supervisor):
                channel.send(failure)
                # The relay would try this node again if it ended before the controller hung up.
                while channel.socket.recv(1 << 16):
                    pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        tree.kill_descendants()
        supervisor.close()


def _serve(channel: Channel, node_config: NodeConfig, supervisor: Supervisor) -> Failed | None:
    try:
        RemoteNode(channel, node_config, supervisor).serve()
    except (OSError, GpuError) as error:
        return Failed(str(error))
    except Exception:
        return Failed(traceback.format_exc())
    return None


class RemoteNode:
    """Owns a node's agent, and translates paths between it and the controller."""

    def __init__(self, channel: Channel, config: NodeConfig, supervisor: Supervisor) -> None:
        self._channel = channel
        self._scratch = supervisor.folder
        self._tree = copy = RemoteTree(config, self._scratch)
        self._coverage: dict[int, Path] = {}  # the folder for each gang's data
        self._delayed_until: dict[int, float] = {}  # by gang
        self._exits: list[GangEvent] = []  # that have yet to be sent
        templates = Templates(supervisor, copy.origin, copy.folder, config.hash_seed)
        templates.get(StartRecipe("preload", copy.to_node(config.libraries)))
        name, address, slots, share, _ = config.offer
        driver, memory = open_driver(os.environ), limits.memory()
        host = detect_host(driver, slots, slots, min(share or memory.total, memory.total))
        capacity = host.capacity._replace(memory=min(host.memory, memory.available))
        host = host._replace(capacity=capacity, name=name, address=address)
        self._agent = NodeAgent(host, driver, templates, lambda: copy.invocation, _USAGE_EVERY)
        supervisor.wake_for(channel)
        channel.send(host)

    def serve(self) -> None:
        while not self._channel.ended:
            if events := list(self._poll()):
                self._channel.send(EventBatch(monotonic(), events))
            for gang, command in self._channel.drain():
                if isinstance(command, messages.StartRanks):
                    command = self._localise(gang, command)
                self._agent.execute(gang, command)

    def _localise(self, gang: int, start: messages.StartRanks) -> messages.StartRanks:
        to_node, spec = self._tree.to_node, start.spec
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
        return messages.StartRanks(to_node(start.recipe), spec)

    def _poll(self) -> Iterator[messages.AgentEvent | Coverage]:
        for event in self._agent.poll():
            if not isinstance(event, GangEvent):
                yield event
                continue
            event = event._replace(message=(message := self._for_the_controller(event.message)))
            if isinstance(message, messages.ExitEvidence) and message.killed_externally:
                self._delayed_until[event.gang] = monotonic() + _TO_SEE_IF_THE_NODE_DIES
            if isinstance(message, messages.GangExited):  # This makes the controller blame a test.
                self._exits.append(event)
                yield from self._coverage_of(event.gang)
            else:
                yield event
        for event in list(self._exits):
            if self._delayed_until.get(event.gang, 0) <= monotonic():
                self._exits.remove(event)
                self._delayed_until.pop(event.gang, None)
                yield event

    def _coverage_of(self, gang: int) -> Iterator[Coverage]:
        if folder := self._coverage.pop(gang, None):
            if data := coverage.gather(folder, self._tree.to_controller):
                yield Coverage(data)
            shutil.rmtree(folder)

    def _for_the_controller(self, message: messages.GangMessage) -> messages.GangMessage:
        """Returns the message with paths that the user can open."""
        to_controller = self._tree.to_controller
        if isinstance(message, messages.Phase | messages.Done):
            for report in message.reports:
                report["longrepr"] = to_controller(report.get("longrepr"))
            if isinstance(message, messages.Done):
                message.warnings = to_controller(message.warnings)
            return message
        return to_controller(message) if isinstance(message, _WITH_PATHS) else message

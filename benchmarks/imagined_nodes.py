"""Stands in for Ray and its nodes, so that a real controller can be given thousands of workers.

As a pytest plugin it replaces the relay's command. As that command, it speaks for every node:
IMAGINED="NODES SLOTS SECONDS" says how many there are, and how long each test takes.
"""

from __future__ import annotations

import heapq
import itertools
import os
import selectors
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

from pytest_muster.cluster import transport
from pytest_muster.cluster.messages import Coverage, EventBatch, NodeConfig
from pytest_muster.cluster.ray_protocol import NodeOffer, ScanDone, Sender
from pytest_muster.node.host import Host
from pytest_muster.processes.channel import Channel
from pytest_muster.processes.service import call_owner
from pytest_muster.protocol import messages
from pytest_muster.scheduling.model import Capacity

_MEMORY = 1 << 40
Script = Iterator[float | None]  # yields seconds to sleep, or None to wait for a ticket


def _report(test: str, when: str, seconds: float = 0.0) -> list[dict[str, Any]]:
    path, _, name = test.partition("::")
    now = time.time()
    return [{
        "$report_type": "TestReport", "nodeid": test, "location": (path, 0, name), "when": when,
        "keywords": {name: 1, path: 1}, "outcome": "passed", "longrepr": None, "sections": [],
        "user_properties": [], "duration": seconds, "start": now - seconds, "stop": now,
    }]  # fmt: skip


class Node:
    tests: ClassVar[list[str]] = []

    def __init__(self, channel: Channel, slots: int, seconds: float) -> None:
        self.channel = channel
        self.events: list[messages.AgentEvent | Coverage] = []
        self._workers: dict[int, Script] = {}
        self._waiting: set[int] = set()  # for a ticket
        self._slots = slots
        self._seconds = seconds
        self._tickets: dict[int, deque[int]] = {}

    def handle(self, message: Any) -> Script | None:
        """Returns a worker that can now go on."""
        if isinstance(message, NodeConfig):
            Node.tests, name = Node.tests or message.invocation.tests, message.offer.name
            self.channel.send(Host(Capacity(self._slots, _MEMORY), self._slots, _MEMORY, (), name))
            return self._signs_of_life()
        gang, command = message
        match command:
            case messages.StartRanks():
                self._tickets[gang] = deque()
                self._workers[gang] = self._worker(gang)
                self._waiting.add(gang)
            case messages.GiveTickets(tickets):
                self._tickets[gang] += tickets
                if gang in self._waiting:
                    self._waiting.remove(gang)
                    return self._workers[gang]
            case messages.TakeBack():
                self.events.append(
                    messages.GangEvent(gang, 0, messages.TakenBack(len(self._tickets[gang])))
                )
                self._tickets[gang].clear()
            case messages.AwaitGpuMemory():
                self.events.append(messages.GangEvent(gang, 0, messages.GpuMemoryFreed()))
        return None

    def _signs_of_life(self) -> Script:
        while True:
            self.events.append(messages.NodeUsage(0, ()))
            yield 1.0

    def _worker(self, gang: int) -> Script:
        tickets = self._tickets[gang]

        def say(*said: messages.GangMessage) -> None:
            self.events += [messages.GangEvent(gang, 0, message) for message in said]

        def await_ticket() -> Script:
            while not tickets:
                self._waiting.add(gang)
                yield None

        say(messages.Ready([]))
        ticket = tickets.popleft()
        while ticket != messages.FINISH:
            if (test := ticket) >= 0:
                name = self.tests[test]
                say(messages.Phase(test, "setup", []))
                say(messages.Phase(test, "call", _report(name, "setup")))
                yield self._seconds
                say(*[messages.AtTeardown(test)] * (not tickets))
            yield from await_ticket()
            ticket = tickets.popleft()
            if test >= 0:
                say(messages.Phase(test, "teardown", _report(name, "call", self._seconds)))
                say(messages.Done(_report(name, "teardown")))
        say(messages.Finished({}, [], None, []), messages.RankExited(0), messages.GangExited())


def serve(folder: str) -> None:
    count, slots, seconds = os.environ["IMAGINED"].split()
    owner, selector = call_owner(folder), selectors.DefaultSelector()
    owner.recv()
    owner.send(None)
    selector.register(owner, selectors.EVENT_READ)
    agenda: list[tuple[float, int, Node, Script]] = []
    order, sender = itertools.count(), Sender(owner)
    for number in range(int(count)):
        ours, theirs = socket.socketpair()
        sender.send(NodeOffer(f"n{number}", "127.0.0.1", int(slots), _MEMORY, None), theirs)
        selector.register(
            ours, selectors.EVENT_READ, Node(Channel(ours), int(slots), float(seconds))
        )
    sender.send(ScanDone())
    while True:
        due: list[tuple[Node, Script | None]] = []
        for key, _ in selector.select(max(0, agenda[0][0] - time.monotonic()) if agenda else 1):
            if key.data is None:
                return
            due += [(key.data, key.data.handle(message)) for message in key.data.channel.drain()]
            if key.data.channel.ended:
                selector.unregister(key.fileobj)
        while agenda and agenda[0][0] <= time.monotonic():
            due.append(heapq.heappop(agenda)[2:])
        for node, script in due:
            if script and (pause := next(script, None)) is not None:
                heapq.heappush(agenda, (time.monotonic() + pause, next(order), node, script))
        for node in {node for node, _ in due if node.events}:
            events, node.events = node.events, []
            node.channel.try_send(EventBatch(time.monotonic(), events))


if __name__ == "__main__":
    serve(sys.argv[1])
else:
    vars(transport)["python"] = SimpleNamespace(command=lambda *_: [sys.executable, "-m", __name__])

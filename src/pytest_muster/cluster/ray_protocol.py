"""What the controller asks of the relay, and what it gets back. Both import this module."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from socket import socket
from typing import NamedTuple


class NodeRequest(NamedTuple):
    address: str
    shipped: str | None  # the working tree, unless nodes have it already
    most_slots: int | None  # on each node
    local_slots: int  # of a cluster that is started for the run
    most_memory: int | None


class NodeOffer(NamedTuple):
    """A node's share, held by an actor. A socket to its agent follows this message."""

    name: str
    address: str
    slots: int
    memory: int
    shipped: str | None  # where Ray has put the working tree


class NodeRejected(NamedTuple):
    name: str
    reason: str


class ScanDone(NamedTuple):
    """Each node that had room at the start has been offered, or found unfit."""

    gpus: int = 0  # that the cluster has, free or not


class Unreachable(NamedTuple):
    reason: str


FromRelay = NodeOffer | NodeRejected | ScanDone | Unreachable


class Sender:
    """Sends to the controller, in order, and never keeps the sender waiting.

    Otherwise the relay could wait to send an offer while the controller waits to send a config.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._thread = ThreadPoolExecutor(1)

    def send(self, message: object, attached: socket | None = None) -> None:
        """A socket that goes with the message is closed once it is sent."""
        self._thread.submit(self._deliver, message, attached)

    def _deliver(self, message: object, attached: socket | None) -> None:
        self._connection.send(message)
        if attached:
            with attached:
                send_handle(self._connection, attached.fileno(), 0)

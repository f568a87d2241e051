"""What the controller asks of the relay, and what it hears back. Light, as both import it."""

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
    """A node's share, held by an actor. A socket to its station follows this message."""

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


class Sender:
    """Sends to the controller, in order, and never keeps the sender waiting.

    Or unread offers would stop the relay from taking the briefing that holds up their reader.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._postman = ThreadPoolExecutor(1)

    def send(self, message: object, enclosure: socket | None = None) -> None:
        """The enclosure is closed once it has gone."""
        self._postman.submit(self._deliver, message, enclosure)

    def _deliver(self, message: object, enclosure: socket | None) -> None:
        self._connection.send(message)
        if enclosure:
            with enclosure:
                send_handle(self._connection, enclosure.fileno(), 0)

"""The ports at which ranks meet. On one machine they are on loopback, and ours alone."""

from __future__ import annotations

import socket
from contextlib import ExitStack
from typing import NamedTuple

from pytest_muster.frameworks.backends.base import LOOPBACK
from pytest_muster.tools.launch.layout import Layout
from pytest_muster.tools.launch.request import LaunchError


class Rendezvous(NamedTuple):
    address: str
    store_port: int  # of torch's store, which we serve
    spare_port: int  # for a server of someone else's: Paddle's store, or another launcher's
    endpoints: list[str]  # Paddle's, by rank
    listener: socket.socket | None  # of torch's store, on the machine of rank 0


def arrange(layout: Layout, master_port: int, stack: ExitStack) -> Rendezvous:
    """The sockets stay open until `stack` is closed."""
    if not (address := layout.addresses[0]):
        listener = stack.enter_context(_listen(LOOPBACK, 0))
        spare, *ports = (_reserve(stack) for _ in range(1 + layout.size))
        endpoints = [f"{LOOPBACK}:{port}" for port in ports]
        return Rendezvous(LOOPBACK, listener.getsockname()[1], spare, endpoints, listener)
    # Machines cannot agree on free ports, so they count up from the given one.
    seats = zip(layout.addresses, layout.local_ranks(), strict=True)
    endpoints = [f"{machine}:{master_port + 2 + local_rank}" for machine, local_rank in seats]
    ours = stack.enter_context(_listen(address, master_port)) if 0 in layout.local else None
    return Rendezvous(address, master_port, master_port + 1, endpoints, ours)


def _listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise LaunchError(f"rank 0's machine cannot listen at {address}:{port}: {error}") from None


def _reserve(stack: ExitStack) -> int:
    # Bound but not listening: the kernel gives it to nobody else, and a server can still bind.
    held = stack.enter_context(socket.socket())
    held.bind((LOOPBACK, 0))
    for option in socket.SO_REUSEADDR, socket.SO_REUSEPORT:
        held.setsockopt(socket.SOL_SOCKET, option, 1)
    return int(held.getsockname()[1])

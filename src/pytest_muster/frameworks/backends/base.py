"""The base class of back ends, and what they share: torchrun's variables and a reserved port.

A new back end subclasses `Backend`, and most need only `join`. It imports its framework inside
methods, and listens only on `self.place.site.address`. docs/architecture.md lists the other files.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

MOST_RANKS = 126  # One message starts a gang, with two descriptors a rank, and Linux allows 253.
LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


class NodeRanks(NamedTuple):
    """The ranks of a gang that are on one machine."""

    ranks: range
    node_rank: int = 0
    nodes: int = 1
    address: str = LOOPBACK  # where the gang's other machines reach this one
    master_address: str = LOOPBACK


class RankContext(NamedTuple):
    """One rank's place in its gang."""

    rank: int
    size: int
    gpus_per_rank: int
    folder: Path  # shared by the ranks on this machine
    gather: Callable[[Any], list[Any]]  # Waits for every rank, and returns what each one passed.
    site: NodeRanks
    visible_gpus: int = 0  # It can exceed the lease, for a test that has not declared its GPUs.

    @property
    def local_rank(self) -> int:
        return self.site.ranks.index(self.rank)


class SyncState(NamedTuple):
    """A rank's state after a test. A gang is reused only if all its ranks are in step."""

    sound: bool = True  # False if this rank cannot run another test
    counts: tuple[tuple[object, int], ...] = ()  # Ranks that have a count must agree on it.
    balances: tuple[tuple[object, int], ...] = ()  # Each balance must add up to zero.


def in_step(sync_states: list[SyncState]) -> bool:
    counts: dict[object, int] = {}
    balances: dict[object, int] = {}
    for sync_state in sync_states:
        if any(counts.setdefault(name, count) != count for name, count in sync_state.counts):
            return False
        for name, balance in sync_state.balances:
            balances[name] = balances.get(name, 0) + balance
    return all(sync_state.sound for sync_state in sync_states) and not any(balances.values())


def variables(rank: int, size: int, run_id: str, site: NodeRanks | None = None) -> dict[str, str]:
    here, node_rank, nodes, _, master_address = site or NodeRanks(range(size))
    numbers = {
        "RANK": rank, "ROLE_RANK": rank, "WORLD_SIZE": size, "ROLE_WORLD_SIZE": size,
        "LOCAL_RANK": here.index(rank), "LOCAL_WORLD_SIZE": len(here),
        "NODE_RANK": node_rank, "GROUP_RANK": node_rank, "GROUP_WORLD_SIZE": nodes,
    }  # fmt: skip
    return {name: str(number) for name, number in numbers.items()} | {
        "ROLE_NAME": "default", "MASTER_ADDR": master_address,
        "TORCHELASTIC_RUN_ID": run_id, "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0", "TORCHELASTIC_ERROR_FILE": "",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }  # fmt: skip


def _interface_with(address: str) -> str | None:
    if ipaddress.ip_address(address).is_loopback:
        return LOOPBACK_INTERFACE
    import psutil

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in [a.address for a in own]), None)


def interface_variables(interface: str) -> dict[str, str]:
    # Without the sign, NCCL takes the name as a prefix, so that eth1 includes eth10.
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}


def reserve_port(address: str) -> socket.socket:
    """Bind a free port without listening, so the kernel hands it to nobody but a server of ours."""
    held = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    held.bind((address, 0))
    for option in socket.SO_REUSEADDR, socket.SO_REUSEPORT:
        held.setsockopt(socket.SOL_SOCKET, option, 1)
    return held


class Backend:
    """Owns one rank's connection to its gang. Every rank calls the methods in the order below."""

    def __init__(self, place: RankContext) -> None:
        self.place = place
        self.port = 0
        self.is_debugged = False  # Ranks may then wait for hours, for one that is at a prompt.
        self._socket: socket.socket | None = None

    def prepare(self) -> None:
        """Reserve `self.port` on rank 0's machine. An override must call this one first.

        In a process that collects for itself, this runs before the suite is imported.
        """
        if interface := _interface_with(self.place.site.address):
            for name, value in interface_variables(interface).items():
                os.environ.setdefault(name, value)
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        self._reserve_master_port()

    def join(self) -> None:
        """Connect to the other ranks, once, before the first test."""

    def begin_test(self) -> None:
        """Reset whatever the previous test may have left in the framework."""

    def is_communicating(self, frame: FrameType) -> bool:
        """Whether the main thread, stuck at this frame, waits for other ranks.

        A watchdog thread asks this during a test, to find deadlocks before the timeout.
        """
        return False

    @property
    def spins(self) -> bool:
        """Whether this rank may be keeping a core busy only because it waits for others."""
        return False

    def sync_state(self) -> SyncState:
        """Describe this rank after a test, so that a gang that is out of step gets replaced."""
        return SyncState()

    def leave(self) -> None:
        """Disconnect. Only the ranks of a healthy gang get here."""

    def _reserve_master_port(self) -> None:
        if self.place.rank == 0:
            if self._socket:
                self._socket.close()
            self._socket = reserve_port(self.place.site.address)
        self.port = self.place.gather(self._socket and self._socket.getsockname()[1])[0]
        os.environ["MASTER_PORT"] = str(self.port)

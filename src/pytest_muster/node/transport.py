"""The machines of a run, as the controller talks to them: this one alone, or a cluster's nodes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import pytest

from pytest_muster.compat import coverage
from pytest_muster.config.settings import Settings
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.machine.gpus import GpuError, open_driver
from pytest_muster.node.agent import NodeAgent
from pytest_muster.node.host import Host, detect_host
from pytest_muster.node.orders import NodeCommand
from pytest_muster.protocol.spec import Invocation

_LEVEL_EVERY = 0.25


class NodeConnected(NamedTuple):
    """The node is the last of the fleet's hosts."""


class NodeDisconnected(NamedTuple):
    """The node has died, and will say no more."""


class NodeRefused(NamedTuple):
    """A machine that cannot be a node of this run."""

    reason: str


class ClusterLost(NamedTuple):
    """No node will join any more."""

    reason: str


class Transport(Protocol):
    hosts: list[Host]  # by node, lost ones included

    def obey(self, node: int, gang: int, order: NodeCommand) -> None: ...

    def poll(self) -> Iterator[tuple[int, int, int, object]]:
        """Wait briefly for news: node, gang, rank and message."""

    def dismiss(self, node: int) -> None:
        """End all that runs on a node, and use it no more."""

    def close(self) -> None: ...


class LocalTransport:
    def __init__(
        self, settings: Settings, policy: StartPolicy, invocation: Callable[[], Invocation]
    ) -> None:
        try:
            driver = open_driver(os.environ)
        except GpuError as error:
            raise pytest.UsageError(
                f"the GPU driver does not work: {error}\n"
                "hint: to run without GPUs, set CUDA_VISIBLE_DEVICES to nothing"
            ) from None
        self.hosts = [detect_host(driver, settings.cores, settings.slots, settings.memory)]
        templates, early = policy.templates, policy.early
        self._station = NodeAgent(self.hosts[0], driver, templates, invocation, _LEVEL_EVERY, early)
        self._supervisor = templates.supervisor

    def obey(self, node: int, gang: int, order: NodeCommand) -> None:
        self._station.obey(gang, order)

    def poll(self) -> Iterator[tuple[int, int, int, object]]:
        for gang, rank, message in self._station.poll():
            yield 0, gang, rank, message

    def dismiss(self, node: int) -> None:
        self.close()

    def gather_coverage(self) -> None:
        if self._supervisor.has_folder:
            coverage.add_data_of_workers(self._supervisor.folder)

    def close(self) -> None:
        self.gather_coverage()
        self._supervisor.close()

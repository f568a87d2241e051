"""How the controller reaches its nodes. A run without a cluster has one, in its own process."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import pytest

from pytest_muster.compat import coverage
from pytest_muster.config.settings import Settings
from pytest_muster.machine.gpus import GpuError, open_driver
from pytest_muster.node.agent import NodeAgent
from pytest_muster.node.early import EarlyWorkers
from pytest_muster.node.host import Host, detect_host
from pytest_muster.node.templates import Templates
from pytest_muster.protocol.messages import NodeCommand, NodeEvent
from pytest_muster.protocol.spec import Invocation

_USAGE_EVERY = 0.25
_LIMITS = {errno.EMFILE: "open files (ulimit -n)", errno.EAGAIN: "processes (ulimit -u)"}


class Transport(Protocol):
    hosts: list[Host]  # by node, lost ones included
    shared_temp: Path | None  # a folder that all nodes of a cluster see

    def send(self, node: int, gang: int, command: NodeCommand) -> None:
        """This never waits for an answer."""

    def poll(self) -> Iterator[NodeEvent]:
        """Wait briefly for events. Commands may be sent while they are read."""

    def dismiss(self, node: int) -> None:
        """End all that runs on a node, and use it no more."""

    def close(self) -> None: ...


class LocalTransport:
    def __init__(
        self,
        settings: Settings,
        templates: Templates,
        early: EarlyWorkers,
        invocation: Callable[[], Invocation],
    ) -> None:
        try:
            driver = open_driver(os.environ)
        except GpuError as error:
            raise pytest.UsageError(
                f"the GPU driver does not work: {error}\n"
                "hint: to run without GPUs, set CUDA_VISIBLE_DEVICES to nothing"
            ) from None
        self.hosts = [detect_host(driver, settings.cores, settings.slots, settings.memory)]
        self.shared_temp: Path | None = None
        self.agent = NodeAgent(self.hosts[0], driver, templates, invocation, _USAGE_EVERY, early)
        self.supervisor = templates.supervisor

    def send(self, node: int, gang: int, command: NodeCommand) -> None:
        try:
            self.agent.execute(gang, command)
        except OSError as error:
            if error.errno not in _LIMITS:
                raise
            reason = f"workers cannot start: the limit on {_LIMITS[error.errno]} is too low"
            raise pytest.UsageError(reason) from None

    def poll(self) -> Iterator[NodeEvent]:
        return self.agent.poll()

    def dismiss(self, node: int) -> None:
        self.close()

    def gather_coverage(self) -> None:
        if self.supervisor.has_folder:
            coverage.add_data_of_workers(self.supervisor.folder)

    def close(self) -> None:
        self.gather_coverage()
        self.supervisor.close()

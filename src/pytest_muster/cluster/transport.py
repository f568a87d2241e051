"""The controller's end of a cluster."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import selectors
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import pytest

from pytest_muster import keys
from pytest_muster.cluster import ray_protocol
from pytest_muster.cluster.messages import Coverage, EventBatch, Failed, Input, NodeConfig
from pytest_muster.cluster.tree import other_names, own_import_path, working_tree
from pytest_muster.compat import coverage, snapshots
from pytest_muster.config.settings import ClusterSettings, Settings
from pytest_muster.frameworks import ray_head
from pytest_muster.node import orders
from pytest_muster.node.host import Host
from pytest_muster.node.transport import ClusterLost, NodeConnected, NodeDisconnected, NodeRefused
from pytest_muster.processes import python
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.service import Service, ServiceError
from pytest_muster.protocol.messages import Raised
from pytest_muster.protocol.spec import Invocation
from pytest_muster.selection.plugin import files_of
from pytest_muster.startup.preloading import ImportList
from pytest_muster.util.clock import monotonic

_POLL = 0.05
_LONGEST_SILENCE = 60.0  # a node speaks every second
_TO_ASSEMBLE = 600.0
_FOR_OTHERS_TO_FOLLOW = 3.0  # a job that ends frees all its nodes, and we hear of one first
_TO_CLEAN_UP = 20.0

News = tuple[int, int, int, object]


@dataclass(eq=False)
class _Line:
    name: str
    channel: Channel
    heard: float
    node: int | None = None  # until it has said what it has
    lag: float = math.inf  # our clock less its own, and the time of the quickest message


class RayTransport:
    def __init__(self, config: pytest.Config, settings: Settings, say: Callable[[str], None]):
        """Begins to connect, which goes on while pytest collects."""
        assert settings.cluster
        if importlib.util.find_spec("ray") is None:
            raise pytest.UsageError("--muster-ray needs Ray; run: pip install 'pytest-muster[ray]'")
        self.hosts: list[Host] = []
        self.shared_temp: Path | None = None  # a folder that every node sees
        self._config = config
        self._settings = cluster = settings.cluster
        self._say = say
        self._tree = working_tree(config.rootpath, config.invocation_params.dir)
        self._node_config: Callable[[ray_protocol.NodeOffer], NodeConfig] | None = None
        self._lines: list[_Line] = []
        self._line_to: dict[int, _Line] = {}
        self._is_surveyed = False
        self._gpus = 0  # of the whole cluster
        self._relay: Service | None = Service(
            "Ray", python.command("pytest_muster.cluster.relay", "main"), _switches(cluster)
        )
        shipped = None if cluster.is_shared else str(self._tree)
        wanted = ray_protocol.NodeRequest(
            cluster.address, shipped, cluster.most_slots, settings.slots, settings.memory
        )
        try:
            self._relay.introduce(wanted)
        except ServiceError as error:
            raise pytest.UsageError(f"--muster-ray: {error}") from None
        self._selector = selectors.PollSelector()
        self._selector.register(self._relay.connection, selectors.EVENT_READ)
        config.add_cleanup(self.close)

    def assemble(self, invocation: Invocation, libraries: ImportList, hash_seed: str) -> None:
        """Wait for the nodes that are free now or, if none is, for the first."""
        config, origin = self._config, self._config.stash[keys.INITIAL_STATE]
        if self._settings.is_shared:
            self.shared_temp = self._tree / ".muster" / f"tmp-{uuid.uuid4().hex}"
        else:
            snapshots.expect_copies(config)
        folder, invocation = _for_nodes(config, self._tree, invocation)
        aliases = other_names(self._tree, config.invocation_params.dir, origin.environment)
        inputs = list(_inputs(config))
        self._node_config = lambda offer: NodeConfig(
            offer, str(self._tree), aliases, str(folder), origin.environment,
            own_import_path(origin.path), invocation, inputs, libraries, hash_seed,
        )  # fmt: skip
        faults = self._wait(_TO_ASSEMBLE, lambda: self._is_surveyed)
        if not (self._is_surveyed or faults):
            faults = [f"the cluster was not ready in {_TO_ASSEMBLE:g} s"]
        if not (self._line_to or faults):
            wait = self._settings.wait
            self._say(f"no node of the cluster has a free CPU; waiting up to {wait:g} s for one")
            faults = self._wait(wait, lambda: bool(self._line_to))
            faults += [] if faults or self._line_to else ["no node of the cluster has a free CPU"]
            faults = faults or self._wait(_FOR_OTHERS_TO_FOLLOW, lambda: False)
        if faults:
            raise pytest.UsageError("--muster-ray: " + "\n".join(faults))
        if (taken := self._gpus - sum(len(host.gpus) for host in self.hosts)) > 0:
            self._say(
                f"{taken} of the cluster's {self._gpus} GPUs cannot be had now; "
                "a test that needs them is unmet"
            )

    def _wait(self, seconds: float, is_done: Callable[[], bool]) -> list[str]:
        faults, deadline = [], monotonic() + seconds
        while monotonic() < deadline:
            for *_, message in list(self.poll()):
                if isinstance(message, ClusterLost):
                    return [message.reason]
                faults += [message.reason] if isinstance(message, NodeRefused) else []
            # Nothing depends on the nodes' numbers yet, so those that are lost can be forgotten.
            self.hosts[:] = [self.hosts[node] for node in self._line_to]
            self._line_to = dict(enumerate(self._line_to.values()))
            for node, line in self._line_to.items():
                line.node = node
            if (faults or is_done()) and self._is_surveyed and len(self._lines) == len(self.hosts):
                break
        return faults

    def obey(self, node: int, gang: int, order: orders.NodeCommand) -> None:
        if line := self._line_to.get(node):
            line.channel.try_send((gang, order))

    def poll(self) -> Iterator[News]:
        for key, _ in self._selector.select(_POLL):
            if key.data is None:
                yield from self._hear_relay()
            elif not key.data.channel.ended:
                yield from self._hear(key.data)
        silent_since = monotonic() - _LONGEST_SILENCE
        for line in [line for line in self._lines if line.heard < silent_since]:
            # While this process was suspended, it heard nobody.
            if line.node is not None and not line.channel.readable():
                yield from self._lose(line)

    def _hear_relay(self) -> Iterator[News]:
        assert self._relay
        assert self._node_config
        connection = self._relay.connection
        try:
            message = connection.recv()
        except (EOFError, ConnectionError):
            reason = f"the connection to the cluster is lost\n{self._relay.last_output()}"
            message = ray_protocol.Unreachable(reason.rstrip())
        match message:
            case ray_protocol.NodeOffer(name):
                line = _Line(name, Channel(adopt(recv_handle(connection))), monotonic())
                self._lines.append(line)
                self._selector.register(line.channel.socket, selectors.EVENT_READ, line)
                line.channel.try_send(self._node_config(message))
            case ray_protocol.NodeRejected(name, reason):
                yield -1, orders.NO_GANG, 0, NodeRefused(f"node {name} {reason}")
            case ray_protocol.ScanDone(gpus):
                self._is_surveyed, self._gpus = True, gpus
            case ray_protocol.Unreachable(reason):
                self._selector.unregister(connection)
                yield -1, orders.NO_GANG, 0, ClusterLost(reason)

    def _hear(self, line: _Line) -> Iterator[News]:
        line.heard = monotonic()
        for message in line.channel.drain():
            match message:
                case EventBatch(sent, news):
                    line.lag = min(line.lag, line.heard - sent)
                    yield from self._unpack(line, news)
                case Host():
                    line.node = len(self.hosts)
                    self._line_to[line.node] = line
                    self.hosts.append(message)
                    yield line.node, orders.NO_GANG, 0, NodeConnected()
                case Failed(reason):
                    yield -1, orders.NO_GANG, 0, NodeRefused(f"node {line.name} is unfit: {reason}")
                    yield from self._lose(line)
        if line.channel.ended:
            yield from self._lose(line)

    def _unpack(self, line: _Line, news: list[orders.News]) -> Iterator[News]:
        assert line.node is not None
        for gang, rank, message in news:
            if isinstance(message, Coverage):
                coverage.add_data(self._config, message.data)
                continue
            if isinstance(message, Raised):  # which rank failed first is judged by our clock
                message = message._replace(at=message.at + line.lag)
            yield line.node, gang, rank, message

    def _lose(self, line: _Line) -> Iterator[News]:
        if line in self._lines:
            self._hang_up(line)
            if line.node is not None:
                yield line.node, orders.NO_GANG, 0, NodeDisconnected()

    def dismiss(self, node: int) -> None:
        self._hang_up(self._line_to[node])

    def _hang_up(self, line: _Line) -> None:
        self._lines.remove(line)
        self._line_to.pop(-1 if line.node is None else line.node, None)
        self._selector.unregister(line.channel.socket)
        line.channel.ended = True
        with contextlib.suppress(OSError):
            line.channel.socket.shutdown(socket.SHUT_RDWR)  # a conftest file may have forked
        line.channel.close()

    def close(self) -> None:
        relay, self._relay = self._relay, None
        if relay is None:
            return
        try:
            for line in list(self._lines):
                self._hang_up(line)
            if self._is_surveyed:  # it waits for nodes to clean up, and gives their shares back
                with contextlib.suppress(OSError, EOFError):
                    relay.connection.send(None)
                    deadline = monotonic() + _TO_CLEAN_UP
                    while relay.connection.poll(max(0, deadline - monotonic())):
                        relay.connection.recv_bytes()
        finally:
            relay.stop()
            if self.shared_temp:
                shutil.rmtree(self.shared_temp, ignore_errors=True)


def _switches(cluster: ClusterSettings) -> dict[str, str]:
    if cluster.address == "local":
        others = ray_head.OF_OTHER_CLUSTERS
        return {k: v for k, v in os.environ.items() if k not in others} | ray_head.switches()
    on_loopback = cluster.address.startswith(("127.", "localhost:", "[::1]:"))
    return ray_head.QUIET | (ray_head.ON_LOOPBACK if on_loopback else {}) | dict(os.environ)


def _inputs(config: pytest.Config) -> Iterator[Input]:
    for option in "list", "waives", "durations":
        paths = files_of(config, option)
        if all(path.is_file() for path in paths):
            yield from (Input(option, os.path.abspath(path), path.read_bytes()) for path in paths)


def _for_nodes(config: Any, tree: Path, invocation: Invocation) -> tuple[Path, Invocation]:
    """The folder that workers start in, and arguments that mean the same there."""
    folder, arguments = config.invocation_params.dir, invocation.arguments
    if not folder.is_relative_to(tree):
        arguments = [
            os.path.abspath(folder / word)
            if word in config.args and (folder / word.partition("::")[0]).exists()
            else word
            for word in arguments
        ]
        folder = tree
    # These choose by pytest's cache, which nodes may not have.
    is_partial = any(getattr(config.option, name, False) for name in ("lf", "stepwise"))
    return folder, invocation._replace(
        arguments=[f"--rootdir={config.rootpath}", *arguments],
        must_match=True,
        is_partial=is_partial or invocation.is_partial,
        coverage=None,
    )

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
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import pytest

from pytest_muster import keys
from pytest_muster.cluster import ray_protocol
from pytest_muster.cluster.messages import Coverage, EventBatch, Failed, FromNode, Input, NodeConfig
from pytest_muster.cluster.secrets import Secrets
from pytest_muster.cluster.tree import other_names, own_import_path, portable, working_tree
from pytest_muster.compat import coverage, snapshots
from pytest_muster.config.settings import ClusterSettings, Settings
from pytest_muster.frameworks import ray_head
from pytest_muster.node.host import Host
from pytest_muster.processes import python
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.service import Service, ServiceError
from pytest_muster.protocol import messages
from pytest_muster.protocol.messages import NodeEvent
from pytest_muster.protocol.spec import Invocation
from pytest_muster.selection.plugin import files_of
from pytest_muster.startup.preloading import ImportList
from pytest_muster.util.clock import monotonic
from pytest_muster.util.text import file_of

_POLL = 0.05
_LONGEST_SILENCE = 60.0  # A node sends its usage every second.
_TO_ASSEMBLE = 600.0
_FOR_OTHERS_TO_FOLLOW = 3.0  # A job that ends frees all its nodes, one after another.
_TO_CLEAN_UP = 20.0


@dataclass(eq=False)
class _Link:
    name: str
    channel: Channel
    heard: float
    node: int | None = None  # It gets a number once it has described its host.
    lag: float = math.inf  # Adding this turns its clock's times into ours.


class RayTransport:
    """Owns the relay, and a channel to each node."""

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
        shell = config.stash[keys.INITIAL_STATE].environment
        self._secrets = Secrets(shell, cluster.sent_variables)
        self._tree = working_tree(config.rootpath, config.invocation_params.dir)
        self._node_config: Callable[[ray_protocol.NodeOffer], NodeConfig] | None = None
        self._links: list[_Link] = []
        self._link_to: dict[int, _Link] = {}
        self._is_scanned = False
        self._gpus = 0  # of the whole cluster
        self._relay: Service | None = Service(
            "Ray",
            python.command("pytest_muster.cluster.relay", "main"),
            _switches(cluster, self._secrets),
        )
        shipped = None if cluster.is_shared else str(self._tree)
        wanted = ray_protocol.NodeRequest(
            cluster.address, shipped, cluster.most_slots, settings.slots, settings.memory
        )
        try:
            self._relay.handshake(wanted)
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
        variables, libraries = self._to_send(origin.environment), self._secrets.imports(libraries)
        invocation = invocation._replace(environment=self._to_send(invocation.environment))
        self._node_config = lambda offer: NodeConfig(
            offer, str(self._tree), aliases, str(folder), variables,
            own_import_path(origin.path), invocation, inputs, libraries, hash_seed,
        )  # fmt: skip
        errors = self._wait(_TO_ASSEMBLE, lambda: self._is_scanned)
        if not (self._is_scanned or errors):
            errors = [f"the cluster was not ready in {_TO_ASSEMBLE:g} s"]
        if not (self._link_to or errors):
            wait = self._settings.wait
            self._say(f"no node of the cluster has a free CPU; waiting up to {wait:g} s for one")
            errors = self._wait(wait, lambda: bool(self._link_to))
            errors += [] if errors or self._link_to else ["no node of the cluster has a free CPU"]
            errors = errors or self._wait(_FOR_OTHERS_TO_FOLLOW, lambda: False)
        if errors:
            raise pytest.UsageError("--muster-ray: " + "\n".join(errors))
        if (taken := self._gpus - sum(len(host.gpus) for host in self.hosts)) > 0:
            self._say(
                f"{taken} of the cluster's {self._gpus} GPUs cannot be had now; "
                "a test that needs them is unmet"
            )

    def _to_send(self, variables: Mapping[str, str]) -> dict[str, str]:
        named = ["PYTHONPATH", *self._settings.sent_variables]
        return self._secrets.mask(portable(variables, named))

    def _wait(self, seconds: float, is_done: Callable[[], bool]) -> list[str]:
        errors, deadline = [], monotonic() + seconds
        while monotonic() < deadline:
            for message in list(self.poll()):
                if isinstance(message, messages.ClusterLost):
                    return [message.reason]
                errors += [message.reason] if isinstance(message, messages.NodeRefused) else []
            # Nothing depends on the nodes' numbers yet, so those that are lost can be forgotten.
            self.hosts[:] = [self.hosts[node] for node in self._link_to]
            self._link_to = dict(enumerate(self._link_to.values()))
            for node, link in self._link_to.items():
                link.node = node
            if (errors or is_done()) and self._is_scanned and len(self._links) == len(self.hosts):
                break
        return errors

    def send(self, node: int, gang: int, command: messages.NodeCommand) -> None:
        if isinstance(command, messages.StartRanks):
            spec = replace(command.spec, environment=self._secrets.mask(command.spec.environment))
            command = messages.StartRanks(self._secrets.recipe(command.recipe), spec)
        if link := self._link_to.get(node):
            link.channel.try_send((gang, command))

    def poll(self) -> Iterator[NodeEvent]:
        for key, _ in self._selector.select(_POLL):
            if key.data is None:
                yield from self._read_relay()
            elif not key.data.channel.ended:
                yield from self._read_node(key.data)
        silent_since = monotonic() - _LONGEST_SILENCE
        for link in [link for link in self._links if link.heard < silent_since]:
            # While this process was suspended, it read nothing from any node.
            if link.node is not None and not link.channel.readable():
                yield from self._lose(link)

    def _read_relay(self) -> Iterator[NodeEvent]:
        assert self._relay
        assert self._node_config
        connection = self._relay.connection
        try:
            message: ray_protocol.FromRelay = connection.recv()
        except (EOFError, ConnectionError):
            reason = f"the connection to the cluster is lost\n{self._relay.last_output()}"
            message = ray_protocol.Unreachable(reason.rstrip())
        match message:
            case ray_protocol.NodeOffer(name):
                link = _Link(name, Channel(adopt(recv_handle(connection))), monotonic())
                self._links.append(link)
                self._selector.register(link.channel.socket, selectors.EVENT_READ, link)
                link.channel.try_send(self._node_config(message))
            case ray_protocol.NodeRejected(name, reason):
                yield messages.NodeRefused(f"node {name} {reason}")
            case ray_protocol.ScanDone(gpus):
                self._is_scanned, self._gpus = True, gpus
            case ray_protocol.Unreachable(reason):
                self._selector.unregister(connection)
                yield messages.ClusterLost(reason)

    def _read_node(self, link: _Link) -> Iterator[NodeEvent]:
        link.heard = monotonic()
        received: list[FromNode | None] = link.channel.drain()
        for message in received:
            match message:
                case EventBatch(sent):
                    link.lag = min(link.lag, link.heard - sent)
                    yield from self._unpack(link, message)
                case Host():
                    link.node = len(self.hosts)
                    self._link_to[link.node] = link
                    self.hosts.append(message)
                    yield messages.NodeConnected(link.node)
                case Failed(reason):
                    yield messages.NodeRefused(f"node {link.name} is unfit: {reason}")
                    yield from self._lose(link)
                case None:
                    pass  # This greeting has shown the relay that the node's process runs.
        if link.channel.ended:
            yield from self._lose(link)

    def _unpack(self, link: _Link, batch: EventBatch) -> Iterator[NodeEvent]:
        assert link.node is not None
        for event in batch.events:
            if isinstance(event, Coverage):
                coverage.add_data(self._config, event.data)
                continue
            # Which rank failed first is judged by the controller's clock.
            if isinstance(event, messages.GangEvent) and isinstance(
                raised := event.message, messages.Raised
            ):
                event = event._replace(message=raised._replace(at=raised.at + link.lag))
            yield event._replace(node=link.node)

    def _lose(self, link: _Link) -> Iterator[NodeEvent]:
        if link in self._links:
            self._disconnect(link)
            if link.node is not None:
                yield messages.NodeDisconnected(link.node)

    def dismiss(self, node: int) -> None:
        self._disconnect(self._link_to[node])

    def _disconnect(self, link: _Link) -> None:
        self._links.remove(link)
        self._link_to.pop(-1 if link.node is None else link.node, None)
        self._selector.unregister(link.channel.socket)
        link.channel.ended = True
        with contextlib.suppress(OSError):
            link.channel.socket.shutdown(socket.SHUT_RDWR)  # A conftest file may have forked.
        link.channel.close()

    def close(self) -> None:
        relay, self._relay = self._relay, None
        if relay is None:
            return
        try:
            for link in list(self._links):
                self._disconnect(link)
            if self._is_scanned:  # The relay lets nodes clean up, and gives their shares back.
                with contextlib.suppress(OSError, EOFError):
                    relay.connection.send(None)
                    deadline = monotonic() + _TO_CLEAN_UP
                    while relay.connection.poll(max(0, deadline - monotonic())):
                        relay.connection.recv_bytes()
        finally:
            relay.stop()
            if self.shared_temp:
                shutil.rmtree(self.shared_temp, ignore_errors=True)


def _switches(cluster: ClusterSettings, secrets: Secrets) -> dict[str, str]:
    if cluster.address == "local":
        others = ray_head.OF_OTHER_CLUSTERS
        inherited = os.environ | secrets.mask(portable(os.environ))  # The node gets these.
        return {k: v for k, v in inherited.items() if k not in others} | ray_head.switches()
    on_loopback = cluster.address.startswith(("127.", "localhost:", "[::1]:"))
    return ray_head.QUIET | (ray_head.ON_LOOPBACK if on_loopback else {}) | dict(os.environ)


def _inputs(config: pytest.Config) -> Iterator[Input]:
    for option in "list", "waives", "durations":
        paths = files_of(config, option)
        if all(path.is_file() for path in paths):
            yield from (Input(option, os.path.abspath(path), path.read_bytes()) for path in paths)


def _for_nodes(config: Any, tree: Path, invocation: Invocation) -> tuple[Path, Invocation]:
    """Returns the folder that workers start in, and arguments that mean the same there."""
    folder, arguments = config.invocation_params.dir, invocation.arguments
    if not folder.is_relative_to(tree):
        arguments = [
            os.path.abspath(folder / word)
            if word in config.args and (folder / file_of(word)).exists()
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

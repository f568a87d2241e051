"""What the controller exchanges with a node, apart from its agent's commands and events."""

from __future__ import annotations

from typing import NamedTuple

from pytest_muster.cluster.ray_protocol import NodeOffer
from pytest_muster.node.host import Host
from pytest_muster.protocol.messages import AgentEvent
from pytest_muster.protocol.spec import Invocation
from pytest_muster.startup.preloading import ImportList


class Input(NamedTuple):
    """A list, waive or durations file. It may lie outside the working tree, or be ignored there."""

    option: str
    path: str
    content: bytes


class NodeConfig(NamedTuple):
    """The run, as the controller's machine has it. A node turns the paths into its own."""

    offer: NodeOffer
    tree: str
    aliases: list[str]  # its other paths, through symbolic links
    folder: str  # where pytest was started
    environment: dict[str, str]  # before any conftest file
    import_path: list[str]
    invocation: Invocation
    inputs: list[Input]
    libraries: ImportList  # to import ahead
    hash_seed: str


class Failed(NamedTuple):
    """A node cannot go on. This may come in place of its `Host`."""

    reason: str


class Coverage(NamedTuple):
    """A data file, with the controller's paths."""

    data: bytes


class EventBatch(NamedTuple):
    sent: float  # by the node's monotonic clock
    events: list[AgentEvent | Coverage]


FromNode = Host | Failed | EventBatch

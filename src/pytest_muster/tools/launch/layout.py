"""Decides which ranks run on this machine, and on which of its GPUs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_muster.frameworks.backends.base import MOST_RANKS
from pytest_muster.machine.gpus import Gpu
from pytest_muster.tools.launch import documents, placement
from pytest_muster.tools.launch.documents import JsonValue
from pytest_muster.tools.launch.request import PLAN, RING, LaunchError, LaunchRequest
from pytest_muster.tools.launch.topology import (
    ClusterMachine,
    GpuLocation,
    RankMapping,
    Topology,
    read_mapping,
    read_topology,
)
from pytest_muster.util.text import counted

_MOST_GPUS_TO_MAP = 1024
_LEASE = "MUSTER_GPUS"  # A worker on a machine with GPUs has this variable.


class Layout(NamedTuple):
    addresses: list[str]  # each rank's machine; all empty if there is only this one
    local: list[int]  # the ranks that run here
    gpus: list[Gpu]  # the local ranks' GPUs; empty unless a file placed them

    @property
    def size(self) -> int:
        return len(self.addresses)

    def local_ranks(self) -> list[int]:
        """Each rank's number on its own machine."""
        counters = {address: itertools.count() for address in self.addresses}
        return [next(counters[address]) for address in self.addresses]

    @classmethod
    def on_one_machine(cls, ranks: int) -> Layout:
        return cls([""] * ranks, list(range(ranks)), [])


class LayoutPlanner:
    """Turns a request into a layout. It checks the topology before any process is started."""

    def __init__(self, request: LaunchRequest, visible: Sequence[Gpu]) -> None:
        self._request = request
        self._visible = visible
        self._topology = read_topology(request.topology) if request.topology else None
        if self._topology and request.program:
            self._this_machine(self._topology.machines)
        self.needs_planning_run = request.traffic == PLAN and not request.mapping

    def mapping(self, plan: Path | None) -> RankMapping | None:
        """Return None if no file says where ranks go. `plan` is what a planning run wrote."""
        request, topology = self._request, self._topology
        file = plan or (None if request.traffic in (RING, PLAN) else Path(request.traffic))
        if request.mapping:
            return self._read_mapping(documents.read(request.mapping))
        if not topology:
            return None
        if not file:
            return self._place(topology, None)
        document = documents.read(file)
        if plan and any(isinstance(item.data, dict) for item in document.items()):
            return self._read_mapping(document)
        matrix = placement.read_matrix(document)
        self._check_size(document, len(matrix))
        return self._place(topology, matrix)

    def _read_mapping(self, document: JsonValue) -> RankMapping:
        mapping = read_mapping(document, self._topology)
        self._check_size(document, len(mapping.locations))
        return mapping

    def _check_size(self, document: JsonValue, size: int) -> None:
        if self._request.ranks not in (None, size):
            raise document.error(f"has {size} ranks, but {self._request.ranks} were asked for")

    def _place(self, topology: Topology, matrix: placement.Traffic | None) -> RankMapping:
        locations = list(topology.gpus)
        # Several machines must all find the same mapping, so only a lone one skips hidden GPUs.
        if self._request.program and len(topology.machines) == 1:
            usable = self._by_local_id(locations)
            locations = [gpu for gpu in locations if gpu.local_id in usable]
        ranks = len(matrix) if matrix else self._request.ranks or len(locations) or 1
        if ranks > len(locations):
            cause = f"too few GPUs for {counted(ranks, 'rank')}: it lists {len(topology.gpus)}"
            if hidden := len(topology.gpus) - len(locations):
                cause += f", of which {hidden} not visible"
            raise LaunchError(f"{topology.file}: {cause}")
        if not self._request.auto_map:
            return RankMapping(topology.machines, locations[:ranks])
        if len(locations) > _MOST_GPUS_TO_MAP:
            raise LaunchError(f"{topology.file}: --auto-map takes up to {_MOST_GPUS_TO_MAP} GPUs")
        costs = placement.link_costs(topology, locations)
        chosen = placement.place(matrix or placement.ring(ranks), costs)
        return RankMapping(topology.machines, [locations[at] for at in chosen])

    def layout(self, mapping: RankMapping | None) -> Layout:
        ranks = self._request.ranks or 1
        layout = self._local_layout(mapping) if mapping else Layout.on_one_machine(ranks)
        if len(layout.local) > MOST_RANKS:
            raise LaunchError(
                f"one machine takes up to {MOST_RANKS} ranks, not {len(layout.local)}"
            )
        if any(layout.addresses) and (self._request.launcher or self._request.max_restarts):
            raise LaunchError("--launcher and --max-restarts need all ranks on one machine")
        return layout

    def _local_layout(self, mapping: RankMapping) -> Layout:
        here = self._this_machine(mapping.machines)
        local = {rank: gpu for rank, gpu in enumerate(mapping.locations) if gpu.machine == here}
        if not local:
            raise LaunchError(f"no rank is placed on the machine at {here.addr}")
        named: Collection[GpuLocation] = local.values()
        if self._topology and not mapping.sources:  # GPUs are numbered as in `_place`.
            named = [gpu for gpu in self._topology.gpus if gpu.machine == here]
        usable = self._by_local_id(named)
        for rank, gpu in local.items():
            if gpu.local_id not in usable:
                visible = ", ".join(map(str, sorted(usable))) or "none"
                cause = f"GPU {gpu.local_id} of rank {rank} is not visible (visible: {visible})"
                raise mapping.sources[rank].error(cause) if mapping.sources else LaunchError(cause)
        is_spread = len(local) < len(mapping.locations)
        addresses = [gpu.machine.addr if is_spread else "" for gpu in mapping.locations]
        return Layout(addresses, list(local), [usable[gpu.local_id] for gpu in local.values()])

    def _this_machine(self, machines: list[ClusterMachine]) -> ClusterMachine:
        host = self._request.host
        if not host and len(machines) == 1:
            return machines[0]
        named = [each for each in machines if host == each.addr]
        named = named or [each for each in machines if host == each.hostname]
        if len(named) != 1:
            known = ", ".join(each.addr for each in machines[:8])
            if len(machines) > 8:
                known += ", ..."
            raise LaunchError(f"--host must say which of these machines this one is: {known}")
        return named[0]

    def _by_local_id(self, locations: Collection[GpuLocation]) -> dict[int, Gpu]:
        """The visible GPUs, by the numbers that a file has for them."""
        physical = {gpu.index: gpu for gpu in reversed(self._visible)}
        named = {gpu.local_id for gpu in locations}
        fits = named <= physical.keys() or physical.keys() <= named
        if _LEASE in self._request.env and not fits:
            # A test cannot choose its lease, so its file then counts the leased GPUs from 0.
            return dict(enumerate(sorted(self._visible, key=lambda gpu: gpu.index)))
        return physical

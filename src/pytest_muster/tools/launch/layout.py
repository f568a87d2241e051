"""Decides which ranks run on this machine, and on which of its GPUs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_muster.machine.gpus import Gpu
from pytest_muster.tools.launch import documents, placement, traffic
from pytest_muster.tools.launch.documents import Value
from pytest_muster.tools.launch.rank_mapping import RankMapping, read_mapping
from pytest_muster.tools.launch.request import (
    MOST_LOCAL_RANKS,
    PLAN,
    RING,
    LaunchError,
    Request,
)
from pytest_muster.tools.launch.topology import Machine, Slot, Topology, read_topology
from pytest_muster.util.text import counted

_MOST_GPUS_TO_MAP = 1024
_LEASE = "MUSTER_GPUS"  # set in a worker on a machine with GPUs


class Layout(NamedTuple):
    addresses: list[str]  # of each rank's machine; all empty if there is only this one
    local: list[int]  # the ranks that run here
    gpus: list[Gpu]  # of the local ranks; empty unless a file placed them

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


class Planner:
    """Reads the request's files when it is made, so that their faults precede any process."""

    def __init__(self, request: Request, visible: Sequence[Gpu]) -> None:
        self._request = request
        self._visible = visible
        self._topology = read_topology(request.topology) if request.topology else None
        if self._topology and request.program:
            self._this_machine(self._topology.machines)
        self.needs_planning_run = request.traffic == PLAN and not request.mapping

    def mapping(self, plan: Path | None) -> RankMapping | None:
        """None if no file says where ranks go. `plan` is what a planning run wrote."""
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
        matrix = traffic.read_matrix(document)
        self._check_size(document, len(matrix))
        return self._place(topology, matrix)

    def _read_mapping(self, document: Value) -> RankMapping:
        mapping = read_mapping(document, self._topology)
        self._check_size(document, len(mapping.slots))
        return mapping

    def _check_size(self, document: Value, size: int) -> None:
        if self._request.ranks not in (None, size):
            raise document.fault(f"has {size} ranks, but {self._request.ranks} were asked for")

    def _place(self, topology: Topology, matrix: traffic.Traffic | None) -> RankMapping:
        slots = list(topology.gpus)
        # Machines do not know what the others can see, and all must find the same mapping.
        if self._request.program and len(topology.machines) == 1:
            usable = self._by_local_id(slots)
            slots = [slot for slot in slots if slot.local_id in usable]
        ranks = len(matrix) if matrix else self._request.ranks or len(slots) or 1
        if ranks > len(slots):
            hidden = len(topology.gpus) - len(slots)
            raise LaunchError(
                f"{topology.file}: too few GPUs for {counted(ranks, 'rank')}: it lists "
                f"{len(topology.gpus)}" + f", of which {hidden} not visible" * bool(hidden)
            )
        if not self._request.auto_map:
            return RankMapping(topology.machines, slots[:ranks])
        if len(slots) > _MOST_GPUS_TO_MAP:
            raise LaunchError(f"{topology.file}: --auto-map takes up to {_MOST_GPUS_TO_MAP} GPUs")
        chosen = placement.place(matrix or traffic.ring(ranks), traffic.costs(topology, slots))
        return RankMapping(topology.machines, [slots[at] for at in chosen])

    def layout(self, mapping: RankMapping | None) -> Layout:
        layout = (
            self._share(mapping) if mapping else Layout.on_one_machine(self._request.ranks or 1)
        )
        if len(layout.local) > MOST_LOCAL_RANKS:
            raise LaunchError(
                f"one machine takes up to {MOST_LOCAL_RANKS} ranks, not {len(layout.local)}"
            )
        if any(layout.addresses) and (self._request.launcher or self._request.max_restarts):
            raise LaunchError("--launcher and --max-restarts need all ranks on one machine")
        return layout

    def _share(self, mapping: RankMapping) -> Layout:
        here = self._this_machine(mapping.machines)
        local = {rank: slot for rank, slot in enumerate(mapping.slots) if slot.machine == here}
        if not local:
            raise LaunchError(f"no rank is placed on the machine at {here.addr}")
        named: Collection[Slot] = local.values()
        if self._topology and not mapping.sources:  # count the GPUs as `_place` did
            named = [slot for slot in self._topology.gpus if slot.machine == here]
        usable = self._by_local_id(named)
        for rank, slot in local.items():
            if slot.local_id not in usable:
                visible = ", ".join(map(str, sorted(usable))) or "none"
                cause = f"GPU {slot.local_id} of rank {rank} is not visible (visible: {visible})"
                raise mapping.sources[rank].fault(cause) if mapping.sources else LaunchError(cause)
        is_spread = len(local) < len(mapping.slots)
        addresses = [slot.machine.addr if is_spread else "" for slot in mapping.slots]
        return Layout(addresses, list(local), [usable[slot.local_id] for slot in local.values()])

    def _this_machine(self, machines: list[Machine]) -> Machine:
        host = self._request.host
        if not host and len(machines) == 1:
            return machines[0]
        named = [each for each in machines if host == each.addr]
        named = named or [each for each in machines if host == each.hostname]
        if len(named) != 1:
            known = ", ".join(each.addr for each in machines[:8]) + ", ..." * (len(machines) > 8)
            raise LaunchError(f"--host must say which of these machines this one is: {known}")
        return named[0]

    def _by_local_id(self, slots: Collection[Slot]) -> dict[int, Gpu]:
        """The visible GPUs, by the numbers that a file has for them."""
        physical = {gpu.index: gpu for gpu in reversed(self._visible)}
        named = {slot.local_id for slot in slots}
        fits = named <= physical.keys() or physical.keys() <= named
        if _LEASE in self._request.env and not fits:
            # A test cannot choose its lease, so its file then counts the leased GPUs from 0.
            return dict(enumerate(sorted(self._visible, key=lambda gpu: gpu.index)))
        return physical

"""Paddle's rank mapping: the machine and the GPU of each rank."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from pytest_muster.tools.launch.documents import Value
from pytest_muster.tools.launch.topology import Machine, Slot, Topology, read_machines


class RankMapping(NamedTuple):
    machines: list[Machine]
    slots: list[Slot]  # by rank
    sources: Sequence[Value] = ()  # by rank, if the mapping was read from a file

    def as_json(self) -> str:
        ranks: dict[Machine, dict[int, list[int]]] = {machine: {} for machine in self.machines}
        for rank, slot in enumerate(self.slots):
            ranks[slot.machine][rank] = [slot.local_id]
        lines = [json.dumps({**machine._asdict(), "ranks": ranks[machine]}) for machine in ranks]
        return "[\n  " + ",\n  ".join(lines) + "\n]\n"


def read_mapping(document: Value, topology: Topology | None) -> RankMapping:
    entries = read_machines(document)
    known = {machine.addr: machine for machine in (topology.machines if topology else entries)}
    owners: dict[Slot, int] = {}
    sources: dict[int, Value] = {}
    for machine, entry in entries.items():
        if machine.addr not in known:
            raise entry.field("addr").fault(f"the topology has no machine at {machine.addr}")
        ranks = entry.field("ranks")
        for key in ranks.entries():
            devices = ranks.field(key)
            if (rank := devices._replace(data=key).whole()) in sources:
                raise devices.fault(f"rank {rank} is already given at {sources[rank].place}")
            if len(devices.items()) != 1:
                raise devices.fault(f"a rank takes exactly one GPU, not {len(devices.items())}")
            slot = Slot(known[machine.addr], devices.items()[0].whole())
            if topology and slot not in topology.gpus:
                raise devices.fault(
                    f"unknown device: {topology.file} has no GPU {slot.local_id} at {machine.addr}"
                )
            if slot in owners:
                raise devices.fault(f"GPU {slot.local_id} is already taken by rank {owners[slot]}")
            owners[slot], sources[rank] = rank, devices
    in_order = range(len(sources) or 1)
    if missing := [rank for rank in in_order if rank not in sources]:
        raise document.fault(f"rank {missing[0]} is missing: ranks count from 0, without gaps")
    slots = sorted(owners, key=owners.__getitem__)
    return RankMapping(list(known.values()), slots, [sources[rank] for rank in in_order])

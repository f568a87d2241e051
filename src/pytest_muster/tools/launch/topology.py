"""Paddle's cluster file (machines, devices and directed links) and its rank mapping file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_muster.tools.launch import documents
from pytest_muster.tools.launch.documents import JsonValue

_DEVICE_TYPES = ("UNKNOWN", "CPU", "GPU", "XPU", "DCU", "NIC")
_LINK_TYPES = ("UNKNOWN", "LOC", "SYS", "PHB", "PIX", "PIB", "NVL", "NVB", "NET")
_DEVICE_FIGURES = ("sp_gflops", "dp_gflops", "hp_gflops", "memory")


class ClusterMachine(NamedTuple):
    hostname: str
    addr: str
    port: str


class GpuLocation(NamedTuple):
    """A GPU that a rank can be placed on."""

    machine: ClusterMachine
    local_id: int


class Topology(NamedTuple):
    file: Path
    machines: list[ClusterMachine]
    gpus: dict[GpuLocation, int]  # with their global ids, in the file's order
    bandwidths: dict[int, dict[int, float]]  # by the global ids of source and target


def _read_machines(entries: JsonValue) -> dict[ClusterMachine, JsonValue]:
    """Read the list of machines, which has the same form in both kinds of file."""
    machines: dict[ClusterMachine, JsonValue] = {}
    positions: dict[str, str] = {}
    for entry in entries.items():
        addr = entry.field("addr")
        machine = ClusterMachine(
            entry.field("hostname", "").text(), addr.text(), entry.field("port", "").text()
        )
        if not machine.addr:
            raise addr.unexpected("an address")
        if positions.setdefault(machine.addr, entry.position) != entry.position:
            raise addr.error(f"{machine.addr} is already the address of {positions[machine.addr]}")
        machines[machine] = entry
    if not machines:
        raise entries.error("lists no machine")
    return machines


def read_topology(file: Path) -> Topology:
    entries = _read_machines(documents.read(file).field("machines"))
    topology = Topology(file, list(entries), {}, {})
    positions: dict[object, str] = {}
    for machine, entry in entries.items():
        for device in entry.field("devices", []).items():
            kind = device.field("type", "UNKNOWN").choice(_DEVICE_TYPES)
            global_id = device.field("global_id").whole()
            local_id = device.field("local_id").whole()
            names = {
                global_id: f"device {global_id}",
                (machine, kind, local_id): f"{kind} {local_id}",
            }
            for key, name in names.items():
                if positions.setdefault(key, device.position) != device.position:
                    raise device.error(f"{name} is already listed as {positions[key]}")
            for figure in _DEVICE_FIGURES:
                device.field(figure, 0).amount()
            topology.bandwidths[global_id] = {}
            if kind == "GPU":
                topology.gpus[GpuLocation(machine, local_id)] = global_id
    # Links are read last, because one may lead to a later machine.
    for entry in entries.values():
        _add_links(entry.field("links", []).items(), topology.bandwidths)
    return topology


def _add_links(links: Sequence[JsonValue], bandwidths: dict[int, dict[int, float]]) -> None:
    def device(end: JsonValue) -> int:
        if (global_id := end.whole()) not in bandwidths:
            raise end.error(f"unknown device: none has the global_id {global_id}")
        return global_id

    for link in links:
        source = device(link.field("source_global_id"))
        target = device(link.field("target_global_id"))
        link.field("type", "UNKNOWN").choice(_LINK_TYPES)
        if (bandwidth := link.field("bandwidth", 0).amount()) > bandwidths[source].get(target, 0):
            bandwidths[source][target] = bandwidth


class RankMapping(NamedTuple):
    """The machine and the GPU of each rank."""

    machines: list[ClusterMachine]
    locations: list[GpuLocation]  # by rank
    sources: Sequence[JsonValue] = ()  # by rank, if the mapping was read from a file

    def as_json(self) -> str:
        ranks: dict[ClusterMachine, dict[int, list[int]]] = {each: {} for each in self.machines}
        for rank, gpu in enumerate(self.locations):
            ranks[gpu.machine][rank] = [gpu.local_id]
        lines = [json.dumps({**machine._asdict(), "ranks": ranks[machine]}) for machine in ranks]
        return "[\n  " + ",\n  ".join(lines) + "\n]\n"


def read_mapping(document: JsonValue, topology: Topology | None) -> RankMapping:
    entries = _read_machines(document)
    known = {machine.addr: machine for machine in (topology.machines if topology else entries)}
    owners: dict[GpuLocation, int] = {}
    sources: dict[int, JsonValue] = {}
    for machine, entry in entries.items():
        if machine.addr not in known:
            raise entry.field("addr").error(f"the topology has no machine at {machine.addr}")
        ranks = entry.field("ranks")
        for key in ranks.entries():
            devices = ranks.field(key)
            if (rank := devices._replace(data=key).whole()) in sources:
                raise devices.error(f"rank {rank} is already given at {sources[rank].position}")
            if len(devices.items()) != 1:
                raise devices.error(f"a rank takes exactly one GPU, not {len(devices.items())}")
            gpu = GpuLocation(known[machine.addr], devices.items()[0].whole())
            if topology and gpu not in topology.gpus:
                raise devices.error(
                    f"unknown device: {topology.file} has no GPU {gpu.local_id} at {machine.addr}"
                )
            if gpu in owners:
                raise devices.error(f"GPU {gpu.local_id} is already taken by rank {owners[gpu]}")
            owners[gpu], sources[rank] = rank, devices
    in_order = range(len(sources) or 1)
    if missing := [rank for rank in in_order if rank not in sources]:
        raise document.error(f"rank {missing[0]} is missing: ranks count from 0, without gaps")
    locations = sorted(owners, key=owners.__getitem__)
    return RankMapping(list(known.values()), locations, [sources[rank] for rank in in_order])

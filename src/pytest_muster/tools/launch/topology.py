"""Paddle's cluster file: machines, their devices, and the directed links between devices."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pytest_muster.tools.launch import documents
from pytest_muster.tools.launch.documents import Value

_DEVICE_TYPES = ("UNKNOWN", "CPU", "GPU", "XPU", "DCU", "NIC")
_LINK_TYPES = ("UNKNOWN", "LOC", "SYS", "PHB", "PIX", "PIB", "NVL", "NVB", "NET")
_DEVICE_FIGURES = ("sp_gflops", "dp_gflops", "hp_gflops", "memory")


class Machine(NamedTuple):
    hostname: str
    addr: str
    port: str


class Slot(NamedTuple):
    """A GPU that a rank can be placed on."""

    machine: Machine
    local_id: int


class Topology(NamedTuple):
    file: Path
    machines: list[Machine]
    gpus: dict[Slot, int]  # with their global ids, in the file's order
    bandwidths: dict[int, dict[int, float]]  # by the global ids of source and target


def read_machines(entries: Value) -> dict[Machine, Value]:
    """The list of machines, which a cluster file and a rank mapping spell alike."""
    machines: dict[Machine, Value] = {}
    places: dict[str, str] = {}
    for entry in entries.items():
        addr = entry.field("addr")
        machine = Machine(
            entry.field("hostname", "").text(), addr.text(), entry.field("port", "").text()
        )
        if not machine.addr:
            raise addr.unexpected("an address")
        if places.setdefault(machine.addr, entry.place) != entry.place:
            raise addr.fault(f"{machine.addr} is already the address of {places[machine.addr]}")
        machines[machine] = entry
    if not machines:
        raise entries.fault("lists no machine")
    return machines


def read_topology(file: Path) -> Topology:
    entries = read_machines(documents.read(file).field("machines"))
    topology = Topology(file, list(entries), {}, {})
    places: dict[object, str] = {}
    for machine, entry in entries.items():
        for device in entry.field("devices", []).items():
            kind = device.field("type", "UNKNOWN").choice(_DEVICE_TYPES)
            global_id, local_id = (
                device.field("global_id").whole(),
                device.field("local_id").whole(),
            )
            names = {
                global_id: f"device {global_id}",
                (machine, kind, local_id): f"{kind} {local_id}",
            }
            for key, name in names.items():
                if places.setdefault(key, device.place) != device.place:
                    raise device.fault(f"{name} is already listed as {places[key]}")
            for figure in _DEVICE_FIGURES:
                device.field(figure, 0).amount()
            topology.bandwidths[global_id] = {}
            if kind == "GPU":
                topology.gpus[Slot(machine, local_id)] = global_id
    # Last, since a link may lead to a later machine.
    for entry in entries.values():
        _add_links(entry.field("links", []).items(), topology.bandwidths)
    return topology


def _add_links(links: Iterable[Value], bandwidths: dict[int, dict[int, float]]) -> None:
    def device(end: Value) -> int:
        if (global_id := end.whole()) not in bandwidths:
            raise end.fault(f"unknown device: none has the global_id {global_id}")
        return global_id

    for link in links:
        source = device(link.field("source_global_id"))
        target = device(link.field("target_global_id"))
        link.field("type", "UNKNOWN").choice(_LINK_TYPES)
        if (bandwidth := link.field("bandwidth", 0).amount()) > bandwidths[source].get(target, 0):
            bandwidths[source][target] = bandwidth

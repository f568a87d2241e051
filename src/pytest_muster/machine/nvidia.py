"""NVIDIA GPUs, through NVML, which unlike CUDA leaves a process safe to fork."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil
import pynvml

from pytest_muster.machine.gpus import Gpu, GpuError

_UNAVAILABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


@dataclass
class _Card:
    """A physical GPU. `devices` maps each name that CUDA accepts for it to the UUIDs it means."""

    index: int
    uuid: str = ""
    devices: dict[str, list[str]] = field(default_factory=dict)
    error: GpuError | None = None


def open_nvidia(visible: str | None) -> "NvidiaDriver | None":
    """The driver, limited by a value of CUDA_VISIBLE_DEVICES; None if it is not loaded."""
    with _explained("start"):
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError_DriverNotLoaded:
            return None
    driver = NvidiaDriver()
    try:
        driver.gpus = _discover(visible)
    except GpuError:
        driver.close()
        raise
    return driver


class NvidiaDriver:
    """The `Driver` for NVIDIA. It owns this process's NVML session and device handles."""

    def __init__(self) -> None:
        self.gpus: list[Gpu] = []
        self._started_in: int | None = os.getpid()
        self._handles: dict[str, Any] = {}

    def free(self, gpu: Gpu) -> int:
        with _explained(f"read the memory of GPU {gpu.index}"):
            return (_memory(self._handle(gpu)) or _host_memory())[1]

    def usage(self, gpu: Gpu) -> dict[int, int | None] | None:
        with _explained(f"list the processes on GPU {gpu.index}"):
            try:
                rows = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handle(gpu))
            except pynvml.NVMLError_InsufficientSize:
                return None  # Many processes arrived between pynvml's counting and listing them.
        if rows is None:
            return None
        held: dict[int, int | None] = {}
        for row in rows:
            # A context always takes memory, so zero means that a container hides the figure.
            held[row.pid] = (held.get(row.pid) or 0) + (row.usedGpuMemory or 0) or None
        return held

    def visibility(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}

    def close(self) -> None:
        if self._started_in == os.getpid():
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
        self._started_in = None

    def _handle(self, gpu: Gpu) -> Any:
        if self._started_in != os.getpid():  # Neither NVML's state nor its handles survive a fork.
            pynvml.nvmlInit()
            self._started_in, self._handles = os.getpid(), {}
        if gpu.uuid not in self._handles:
            self._handles[gpu.uuid] = _find(gpu.index, gpu.uuid)
        return self._handles[gpu.uuid]


def _discover(visible: str | None) -> list[Gpu]:
    with _explained("count the GPUs"):
        count = pynvml.nvmlDeviceGetCount()
    cards = [card for index in range(count) if (card := _read_card(index))]
    gpus = (_describe(card, uuid) for card, uuid in _allowed(cards, visible))
    return [gpu for gpu in gpus if gpu]


def _read_card(index: int) -> _Card | None:
    """Return None for a card that a device cgroup denies, which CUDA does not number either."""
    try:
        with _explained(f"read GPU {index}"):
            handle = _optional(pynvml.nvmlDeviceGetHandleByIndex, index)
            if handle is None:
                return None
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            partitions = _partitions(handle)
            devices = {uuid: [uuid] if partitions is None else list(partitions)}
            for name, partition in (partitions or {}).items():
                outer = pynvml.nvmlDeviceGetGpuInstanceId(partition)
                inner = pynvml.nvmlDeviceGetComputeInstanceId(partition)
                devices[name] = devices[f"MIG-{uuid}/{outer}/{inner}"] = [name]
            return _Card(index, uuid, devices)
    except GpuError as error:
        # The error is raised only if the card is wanted, because people mask a dead GPU.
        return _Card(index, error=error)


def _partitions(card: Any) -> dict[str, Any] | None:
    """Handles of a card's MIG instances by UUID, or None if MIG is off."""
    mode = _optional(pynvml.nvmlDeviceGetMigMode, card)
    if mode is None or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    found = {}
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with contextlib.suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)
            found[pynvml.nvmlDeviceGetUUID(handle)] = handle
    return found


def _allowed(cards: list[_Card], visible: str | None) -> list[tuple[_Card, str]]:
    """Apply CUDA_VISIBLE_DEVICES, which NVML ignores.

    As in CUDA, an invalid entry ends the list and a repeated device empties it. Indices count
    in bus order, which is CUDA's too unless the cards differ and CUDA_DEVICE_ORDER is unset.
    """
    entries = map(str, range(len(cards))) if visible is None else visible.split(",")
    allowed: dict[str, _Card] = {}
    for entry in entries:
        named = _named(cards, entry.strip())
        if named is None:
            break
        card, uuids = named
        if not allowed.keys().isdisjoint(uuids):
            return []
        allowed |= dict.fromkeys(uuids, card)
    return [(card, uuid) for uuid, card in allowed.items()]


def _named(cards: list[_Card], entry: str) -> tuple[_Card, list[str]] | None:
    if number := re.match(r"\+?([0-9]{1,9})", entry):  # CUDA ignores what follows the digits.
        if int(number[1]) >= len(cards):
            return None
        card = cards[int(number[1])]
        if card.error:
            raise card.error
        return card, card.devices[card.uuid]
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    matches = {
        tuple(uuids): card
        for card in cards
        for name, uuids in card.devices.items()
        if name.lower().startswith(entry.lower())
    }
    if len(matches) == 1:
        uuids, card = matches.popitem()
        return card, list(uuids)
    for card in cards:
        if card.error:  # The entry may well name the card whose UUID cannot be read.
            raise card.error
    return None


def _describe(card: _Card, uuid: str) -> Gpu | None:
    with _explained(f"read GPU {card.index}"):
        parent = pynvml.nvmlDeviceGetHandleByIndex(card.index)
        mode = _optional(pynvml.nvmlDeviceGetComputeMode, parent)
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            return None
        handle = _find(card.index, uuid)
        own_memory = _memory(handle)
        total, free = own_memory or _host_memory()
        return Gpu(
            uuid=uuid,
            index=card.index,
            model=pynvml.nvmlDeviceGetName(handle),
            total=total,
            free=free,
            capability=_optional(pynvml.nvmlDeviceGetCudaComputeCapability, parent),
            exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
            shares_host_memory=own_memory is None,
            partition=uuid != card.uuid,
        )


def _find(index: int, uuid: str) -> Any:
    # Looking up by UUID would make NVML wake every card, dead and forbidden ones included.
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    if pynvml.nvmlDeviceGetUUID(card) == uuid:
        return card
    partitions = _partitions(card) or {}
    if uuid not in partitions:
        raise GpuError(f"{uuid} is no longer on GPU {index}")
    return partitions[uuid]


def _memory(handle: Any) -> tuple[int, int] | None:
    """Total and free bytes, or None for a GPU without memory of its own, such as GB10."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:
        return None
    return memory.total, memory.free


def _host_memory() -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.total, memory.available


def _optional(query: Callable[[Any], Any], argument: Any) -> Any:
    """The answer, or None where this device, driver or user cannot have one."""
    try:
        return query(argument)
    except pynvml.NVMLError as error:
        if error.value in _UNAVAILABLE:
            return None
        raise


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise GpuError(
            f"the NVIDIA driver could not {action}: {error} (NVML error {error.value})"
        ) from error

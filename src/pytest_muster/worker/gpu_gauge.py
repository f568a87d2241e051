"""Reads, from inside a process, the GPU memory that it and its descendants hold."""

from __future__ import annotations

import os
from typing import NamedTuple

from pytest_muster.frameworks import torch_cuda
from pytest_muster.machine import cuda
from pytest_muster.machine.gpus import Driver, GpuError, open_driver
from pytest_muster.machine.usage import gpu_share
from pytest_muster.processes import tree

_TYPICAL_CONTEXT = 850 << 20  # assumed where the driver does not say what a process holds


class GpuReading(NamedTuple):
    """By GPU. Devices on which nothing is held are left out."""

    now: dict[str, int]
    peak: dict[str, int]  # since the allocator's peak was last reset, where there is an allocator


class GpuGauge:
    def __init__(self, root: int) -> None:
        """`root` is the process whose descendants count."""
        self._root = root
        self._environment = dict(os.environ)  # as it was before any test
        self._driver: Driver | None = None

    def open(self) -> Driver | None:
        self._driver = self._driver or open_driver(self._environment)
        return self._driver

    def read(self) -> GpuReading | None:
        """None if the figures are unknown."""
        pids = {os.getpid(), *tree.descendants(self._root)}
        if len(pids) == 1 and not cuda.driver_started():
            return GpuReading({}, {})
        try:
            return self._read(pids)
        except GpuError:
            return None

    def _read(self, pids: set[int]) -> GpuReading | None:
        if not (driver := self.open()):
            return None
        reading = GpuReading({}, {})
        active, allocators = cuda.active_devices(), torch_cuda.allocators()
        for ordinal, gpu in enumerate(driver.gpus):
            if gpu.uuid not in active and len(pids) == 1:
                continue
            held, allocator = gpu_share(driver.usage(gpu), pids), allocators.get(ordinal)
            if not held and allocator:
                held = allocator.reserved + _TYPICAL_CONTEXT
            if held:
                reading.now[gpu.uuid] = held
                released = allocator.peak - allocator.reserved if allocator else 0
                reading.peak[gpu.uuid] = held + released
            elif gpu.uuid in active:  # a context is never free, so the driver is not telling
                return None
        return reading

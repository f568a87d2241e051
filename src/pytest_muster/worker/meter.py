"""Measures each test from inside its process, and what the process keeps afterwards."""

from __future__ import annotations

import contextlib
import ctypes
import resource
from collections.abc import Generator
from typing import Any

import pytest

from pytest_muster.compat.pytest_internals import collect_garbage
from pytest_muster.frameworks import torch_cuda
from pytest_muster.machine import usage
from pytest_muster.protocol.messages import Usage
from pytest_muster.scheduling.model import Retained
from pytest_muster.worker.gpu_gauge import GpuGauge

_NOTABLE = 8 << 20  # a change in what is held that the controller should hear of
_CONTEXT_ALLOWANCE = 1 << 30  # on a GPU: any process needs it, so it is part of each test's size
_FEW_PAGE_FAULTS = 16


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _exceeds(one: Retained, other: Retained) -> bool:
    return one != other and any(
        size - limit > max(_NOTABLE, limit // 16) for size, limit in zip(one, other, strict=True)
    )


class Meter:
    """A plugin, because what a wide fixture holds belongs to the size of each test that has it."""

    def __init__(self, gauge: GpuGauge | None) -> None:
        self._gauge = gauge
        self._baseline = usage.ram() if usage.reset_ram_peak() else None
        self._faults = _page_faults()
        self._fixtures: dict[object, tuple[int, int]] = {}  # RAM and GPU bytes of each
        self._held = self._reported = Retained()
        self._gpu_peaks: dict[str, int] | None = {}
        self._gpu_now = 0

    def sample_gpus(self) -> None:
        if self._gauge is None:
            return
        reading = self._gauge.read()
        if reading is None:
            self._gpu_peaks = None
            return
        self._gpu_now = max(reading.now.values(), default=0)
        if self._gpu_peaks is not None:
            for gpu, peak in reading.peak.items():
                self._gpu_peaks[gpu] = max(peak, self._gpu_peaks.get(gpu, 0))

    def end_test(self) -> tuple[Usage, Retained | None]:
        """What the test took, and what is held now if that has changed notably."""
        before, peak = self._held, self._held.memory
        self.sample_gpus()
        gpu_peaks = self._gpu_peaks
        # Memory cannot grow without page faults, and asking for those is far cheaper than /proc.
        if self._gpu_now or before.gpu_memory or _page_faults() - self._faults > _FEW_PAGE_FAULTS:
            peak = self._ram().peak
            self._held = self._snapshot()
            if _exceeds(self._held, self._reported):
                self.free_memory()
                self._held = self._snapshot()
            usage.reset_ram_peak()
            torch_cuda.allocators(reset_peaks=True)
            self._faults = _page_faults()
        self._gpu_peaks = {}
        measured = Usage(
            peak - before.surplus_memory if self._baseline else None, gpu_peaks, before
        )
        if not (_exceeds(self._held, self._reported) or _exceeds(self._reported, self._held)):
            return measured, None
        self._reported = self._held
        # The next test may well keep as much again.
        growth = max(0, self._held.surplus_memory - before.surplus_memory)
        return measured, self._held._replace(surplus_memory=self._held.surplus_memory + growth)

    def free_memory(self) -> None:
        """Free what nothing refers to. Garbage goes first, as it keeps cached blocks in use."""
        collect_garbage()
        torch_cuda.empty_cache()
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        self.sample_gpus()

    def _ram(self) -> usage.Ram:
        ram = self._baseline and usage.ram()
        if not (ram and self._baseline):
            return usage.Ram(0, 0)
        return usage.Ram(*(max(0, size - self._baseline.now) for size in ram))

    def _snapshot(self) -> Retained:
        ram, gpu = self._ram().now, self._gpu_now
        ram_in_fixtures = sum(size for size, _ in self._fixtures.values())
        gpu_in_fixtures = sum(size for _, size in self._fixtures.values())
        surplus = max(0, ram - ram_in_fixtures), max(0, gpu - gpu_in_fixtures - _CONTEXT_ALLOWANCE)
        return Retained(ram, gpu, *surplus)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            return (yield)
        self.sample_gpus()
        ram, gpu = self._ram().now, self._gpu_now
        value = yield
        self.sample_gpus()
        if self._gpu_now > gpu:
            torch_cuda.empty_cache()
            self.sample_gpus()
        self._fixtures[fixturedef] = max(0, self._ram().now - ram), max(0, self._gpu_now - gpu)
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if any(self._fixtures.pop(fixturedef, ())):
            self._faults = -_FEW_PAGE_FAULTS  # take stock again

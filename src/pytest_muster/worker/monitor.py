"""Watches, from inside a worker, what each test does to the process's memory and GPU context."""

from __future__ import annotations

import contextlib
import ctypes
import resource
import sys
from collections.abc import Generator
from typing import Any

import pytest

from pytest_muster.compat.pytest_internals import came_from_a_fixture, collect_garbage
from pytest_muster.frameworks import failures, torch_cuda
from pytest_muster.machine import gpus, room, usage
from pytest_muster.protocol.messages import Done, Usage
from pytest_muster.scheduling.model import Retained
from pytest_muster.worker.gpu_memory import GpuGauge

_NOTABLE = Retained(*[8 << 20] * 4)  # The controller hears of changes of this size.
# A collection takes tenths of a second in a JAX suite, whose caches grow with every test. Less
# garbage than this counts as held, so the scheduler leaves room for it.
_WORTH_COLLECTING = _NOTABLE._replace(memory=256 << 20, surplus_memory=256 << 20)
_CONTEXT_ALLOWANCE = 1 << 30  # Any process needs this on a GPU, so it is no surplus.
_FEW_PAGE_FAULTS = 16
_SEEN = "_muster_memory"  # an attribute of an error that a fixture has raised


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _exceeds(one: Retained, other: Retained, by: Retained = _NOTABLE) -> bool:
    return one != other and any(
        size - limit > max(margin, limit // 16)
        for size, limit, margin in zip(one, other, by, strict=True)
    )


class Meter:
    """Measures tests. It is a plugin, as a wide fixture's memory counts for each of its tests."""

    def __init__(self, gauge: GpuGauge | None, *, is_rank: bool = False) -> None:
        self._gauge = gauge
        self._is_rank = is_rank
        self._has_peaks = usage.reset_ram_peak()
        self._baseline = usage.ram()
        self._has_failed = False
        self._faults = _page_faults()
        self._fixtures: dict[object, tuple[int, int]] = {}  # RAM and GPU bytes of each
        self._held = self._reported = Retained()
        self._least = Retained()  # since the last collection
        self._gpu_peaks: dict[str, int] | None = {}
        self._gpu_now = 0

    def sample_gpus(self, *, in_haste: bool = True) -> None:
        if self._gauge is None:
            return
        # A rank that has failed may have left work on the device that never ends.
        may_allocate = not (self._is_rank and self._has_failed)
        reading = self._gauge.read(in_haste=in_haste, may_allocate=may_allocate)
        if reading is None:
            self._gpu_peaks = None
            return
        self._gpu_now = max(reading.now.values(), default=0)
        if self._gpu_peaks is not None:
            for gpu, peak in reading.peak.items():
                self._gpu_peaks[gpu] = max(peak, self._gpu_peaks.get(gpu, 0))

    def end_test(self) -> tuple[Usage, Retained | None]:
        """Returns what the test took, and what is held now if that has changed notably."""
        before, peak = self._held, self._held.memory
        self.sample_gpus()
        gpu_peaks = self._gpu_peaks
        # Memory cannot grow without page faults, and asking for those is far cheaper than /proc.
        faults = _page_faults()  # gVisor counts none.
        has_grown = not faults or faults - self._faults > _FEW_PAGE_FAULTS
        if self._gpu_now or before.gpu_memory or has_grown:
            peak = self._ram().peak
            self._held = self._snapshot()
            if _exceeds(self._held, self._least, _WORTH_COLLECTING):
                self.free_memory()
                self._held = self._least = self._snapshot()
            self._least = Retained(*map(min, self._least, self._held))
            usage.reset_ram_peak()
            torch_cuda.allocators(reset_peaks=True)
            self._faults = _page_faults()
        self._gpu_peaks, self._has_failed = {}, False
        measured = self._usage(peak, gpu_peaks, before)
        if not (_exceeds(self._held, self._reported) or _exceeds(self._reported, self._held)):
            # The node's agent may know what this process holds on a GPU, and then fills that in.
            return measured, self._reported if gpu_peaks is None else None
        self._reported = self._held
        # The next test may well keep as much again.
        growth = max(0, self._held.surplus_memory - before.surplus_memory)
        return measured, self._held._replace(surplus_memory=self._held.surplus_memory + growth)

    def _usage(self, peak: int, gpu_peaks: dict[str, int] | None, before: Retained) -> Usage:
        gauge, baseline, earlier = self._gauge, self._baseline, before.surplus_memory
        return Usage(
            peak - earlier if baseline else None,
            gpu_peaks,
            before,
            gpu_contexts=gauge.contexts if gauge else (),
            driver_pid=gauge.driver_pid if gauge else 0,
            memory_floor=baseline.now + earlier if baseline and not self._has_peaks else 0,
        )

    def free_memory(self) -> None:
        """Free what nothing refers to. Garbage goes first, as it keeps cached blocks in use."""
        collect_garbage()
        torch_cuda.empty_cache()
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        self.sample_gpus(in_haste=False)

    def _ram(self) -> usage.Ram:
        ram = self._baseline and usage.ram()
        if not (ram and self._baseline):
            return usage.Ram(0, 0)
        sizes = ram.now, ram.peak if self._has_peaks else ram.now
        return usage.Ram(*(max(0, size - self._baseline.now) for size in sizes))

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
            self.sample_gpus(in_haste=False)
        self._fixtures[fixturedef] = max(0, self._ram().now - ram), max(0, self._gpu_now - gpu)
        return value

    def pytest_exception_interact(self) -> None:
        self._has_failed = True

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if any(self._fixtures.pop(fixturedef, ())):
            self._faults = -_FEW_PAGE_FAULTS  # This forces a new snapshot.


class Health:
    """Finds the test that broke its process's GPU context, and notes a failing test's memory."""

    def __init__(self, config: pytest.Config, gauge: GpuGauge | None) -> None:
        self.is_poisoned = self._started_gpu = False
        self._ran_out_of, self._requested = "", 0
        self._room: room.Room | None = None
        self._own_gpu_memory: dict[str, int] | None = None
        self._repeats_error = False
        self._gauge = gauge
        self._probe: object = None
        self._hook = config.hook.pytest_muster_device_fault
        # Looking for a driver that is absent searches the disk, and takes a sixth of a quick test.
        self._driver_fault = gpus.fault if gauge or gpus.has_device_files() else lambda: None

    def begin_test(self) -> None:
        self._ran_out_of, self._requested, self._room = "", 0, None
        self._own_gpu_memory, self._repeats_error = None, False
        self._probe = torch_cuda.probe() if "torch" in sys.modules else None

    def add_to(self, done: Done) -> None:
        done.fault = self.is_poisoned
        if self._room is not None:
            done.ran_out_of, done.requested = self._ran_out_of, self._requested
            done.started_gpu, done.room = self._started_gpu, self._room
            done.own_gpu_memory, done.repeats_error = self._own_gpu_memory, self._repeats_error

    def note_error(self, error: BaseException | None) -> None:
        """Read the memory that is free at once, since other tests may soon give theirs back."""
        self._started_gpu = self._gauge is not None and gpus.driver_started()
        if self._room is None:
            self._read_room(error)
        if error and not self._ran_out_of:
            self._ran_out_of = failures.shortage_of(error)
            self._requested = failures.bytes_requested(error) if self._ran_out_of else 0

    def _read_room(self, error: BaseException | None) -> None:
        """pytest raises a wide fixture's error again for each later test, whatever is free then."""
        if error is not None and _SEEN in vars(error):
            self._room, self._own_gpu_memory = vars(error)[_SEEN]
            self._repeats_error = True
            return
        is_skip, gauge = isinstance(error, _skips()), self._gauge
        if is_skip and not self._started_gpu:
            return
        self._room = ({} if is_skip else room.of_host()) | (gauge.room() if gauge else {})
        reading = gauge.read() if gauge else None
        self._own_gpu_memory = reading.now if reading else None
        if error is not None and came_from_a_fixture(error):
            vars(error)[_SEEN] = self._room, self._own_gpu_memory

    def examine(self, call: pytest.CallInfo[Any], *, may_wait: bool) -> None:
        """Look at a phase's result before it becomes a report, and fail it for a broken device.

        Asking the device waits for all that was queued on it, so that needs `may_wait`.
        """
        error = call.excinfo.value if call.excinfo else None
        failed = error is not None and not isinstance(error, pytest.skip.Exception)
        if error:
            self.note_error(error)
            self.is_poisoned |= failed and bool(failures.sticky_error(error))
        if self.is_poisoned or call.when == "setup" or not may_wait:
            return
        # What a test has put in torch's place may fail on purpose. It is gone after teardown.
        is_mocked = (
            call.when == "call" and self._probe is not None and self._probe != torch_cuda.probe()
        )
        fault = None if is_mocked or "torch" not in sys.modules else torch_cuda.fault()
        if fault := fault or self._driver_fault() or self._hook():
            self.is_poisoned = True
            if not failed:
                call.excinfo = pytest.CallInfo.from_call(lambda: _fail(fault), call.when).excinfo


def _skips() -> tuple[type[BaseException], ...]:
    unittest = sys.modules.get("unittest")
    return pytest.skip.Exception, getattr(unittest, "SkipTest", pytest.skip.Exception)


def _fail(fault: str) -> None:
    pytest.fail(f"the test left a sticky error on the GPU: {fault}", pytrace=False)

"""What a run may use of one machine."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_muster.config.settings import LEASED_GPUS, LEASED_MEMORY
from pytest_muster.machine import limits
from pytest_muster.machine.gpus import Driver, Gpu
from pytest_muster.machine.signs import sign_of_a_gpu
from pytest_muster.node.headroom import most_workers
from pytest_muster.scheduling.model import Capacity, GpuKind
from pytest_muster.util.sizes import format_size
from pytest_muster.util.text import counted

_LEAST_GPU_BUDGET = 1 << 20


def gpu_budget(free: int) -> int:
    """A full card keeps a sliver. Without one, a test there could have no lease and never start."""
    return max(free, _LEAST_GPU_BUDGET)


class Host(NamedTuple):
    capacity: Capacity
    cores: int
    memory: int  # the most that a test may declare
    gpus: tuple[Gpu, ...]
    name: str = ""  # Only a cluster's node has a name and an address.
    address: str = ""
    sign_of_a_gpu: str = ""  # on a machine where none can be used

    def with_gpu_memory(self, sizes: tuple[int, ...]) -> Host:
        """A GPU's `free` only grows, so that no test's lack of memory goes unnoticed."""
        pairs = zip(self.gpus, sizes, strict=True)
        gpus = tuple(replace(gpu, free=max(gpu.free, size)) for gpu, size in pairs)
        return self._replace(capacity=self.capacity._replace(gpus=sizes), gpus=gpus)


def detect_host(driver: Driver | None, cores: int, slots: int, budget: int | None) -> Host:
    gpus = list(driver.gpus) if driver else []
    if leased := os.environ.get(LEASED_GPUS):
        gpus = [gpu for gpu in gpus if gpu.uuid in leased.split(",")] or gpus
    total, available = limits.memory()
    if (leased := os.environ.get(LEASED_MEMORY, "")).isdigit():
        available = min(available, int(leased))  # A larger test runs alone, and is not skipped.
    capacity = Capacity(
        most_workers(slots),
        budget or available,
        tuple(gpu_budget(gpu.free) for gpu in gpus),
        frozenset(device for device, gpu in enumerate(gpus) if gpu.exclusive),
        tuple(GpuKind(gpu.architecture or gpu.model, gpu.total, gpu.partition) for gpu in gpus),
    )
    sign = "" if gpus else sign_of_a_gpu(os.environ)
    return Host(capacity, cores, budget or total, tuple(gpus), sign_of_a_gpu=sign)


def unusable_gpu(hosts: Iterable[Host]) -> str:
    """Explains why a test that lacks GPUs must not be skipped. It is empty if the test may be."""
    for host in hosts:
        if host.sign_of_a_gpu:
            machine = f"node {host.name}" if host.name else "this machine"
            return (
                f"{machine} seems to have a GPU that muster cannot use: {host.sign_of_a_gpu}\n"
                "hint: check the driver and the device list, or skip such tests with "
                "--muster-unmet=skip"
            )
    return ""


def gpu_model(hosts: Iterable[Host]) -> str:
    """Returns the commonest model, by which sizes are looked up."""
    return next(iter(gpu_sizes(hosts)), "")


def gpu_sizes(hosts: Iterable[Host]) -> dict[str, int]:
    """Returns each model's total memory, commonest first."""
    gpus = [gpu for host in hosts for gpu in host.gpus]
    totals = {gpu.model: gpu.total for gpu in gpus}
    return {model: totals[model] for model, _ in Counter(gpu.model for gpu in gpus).most_common()}


def describe(hosts: Sequence[Host]) -> str:
    slots = sum(host.capacity.slots for host in hosts)
    memory = format_size(sum(host.capacity.memory for host in hosts))
    text = f"{counted(slots, 'slot')}, {memory} of RAM"
    models = Counter(gpu.model for host in hosts for gpu in host.gpus)
    names = (f"{count} x {model}" if len(models) > 1 else model for model, count in models.items())
    return f"{text}, {counted(models.total(), 'GPU')} ({', '.join(names)})" if models else text

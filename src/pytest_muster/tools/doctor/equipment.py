"""The cores, RAM, GPUs and back ends that a run would have."""

from __future__ import annotations

import os
from collections.abc import Iterable

from pytest_muster.config.settings import Settings
from pytest_muster.frameworks.backends import BUILT_IN
from pytest_muster.machine import limits
from pytest_muster.machine.gpus import GpuError, open_driver
from pytest_muster.startup.rules import missing_framework
from pytest_muster.tools.doctor.findings import Machine


def survey(settings: Settings | None = None, added_backends: Iterable[str] = ()) -> Machine:
    gpus, gpu_error = [], None
    try:
        if driver := open_driver(os.environ):
            gpus = driver.gpus
            driver.close()
    except GpuError as error:
        gpu_error = str(error)
    total, available = limits.memory()
    return Machine(
        cores=settings.cores if settings else limits.cores(),
        slots=settings.slots if settings else None,
        memory_bytes=total,
        memory_budget_bytes=(settings and settings.memory) or available,
        gpus=gpus,
        gpu_error=gpu_error,
        backends={name: missing_framework(name) for name in (*BUILT_IN, *added_backends)},
    )

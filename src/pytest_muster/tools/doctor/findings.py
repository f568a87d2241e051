"""What the doctor finds out. The fields are the keys of its JSON."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_muster.config.settings import Settings
from pytest_muster.frameworks.backends import BUILT_IN
from pytest_muster.machine import limits
from pytest_muster.machine.gpus import Gpu, GpuError, open_driver
from pytest_muster.startup.rules import missing_framework


@dataclass
class Problem:
    """Something that would make a run fail."""

    message: str
    exit_code: int  # the exit code of such a run
    details: list[str] = field(default_factory=list)


@dataclass
class MachineSummary:
    cores: int
    slots: int | None  # None where the suite's options could not be read
    memory_bytes: int
    memory_budget_bytes: int
    gpus: list[Gpu]
    gpu_error: str | None
    backends: dict[str, str | None]  # for each name, what is missing to use it


@dataclass
class Obstacle:
    """What keeps a library from being preloaded, or makes a start mode unfit."""

    rules_out: str
    only_for_ranks: bool
    place: str
    deed: str
    fix: str


@dataclass
class StartSummary:
    asked: str
    workers: str | None  # None where tests run in the pytest process
    ranks: str | None  # None for a suite without any
    obstacles: list[Obstacle]
    on_cluster: bool = False
    libraries: list[str] = field(default_factory=list)  # the packages that are preloaded


@dataclass
class ChildSummary:
    """How the processes that tests start would start."""

    mode: str
    libraries: list[str] = field(default_factory=list)  # the packages that are imported ahead
    cold: list[str] = field(default_factory=list)  # what cannot be warm, and why
    cold_tests: list[str] = field(default_factory=list)


@dataclass
class TimedPart:
    name: str
    seconds: float


@dataclass
class SlowImport:
    chain: list[str]
    seconds: float


@dataclass
class Collection:
    tests: int
    seconds: float
    parts: list[TimedPart]  # slowest first; they add up to `seconds`
    imports: list[SlowImport]


@dataclass
class Findings:
    machine: MachineSummary
    start: StartSummary | None = None
    collection: Collection | None = None
    problems: list[Problem] = field(default_factory=list)
    children: ChildSummary | None = None  # None for a suite that seems to start none
    backends_used: list[str] = field(default_factory=list)  # by the suite's tests


def detect_machine(
    settings: Settings | None = None, added_backends: Iterable[str] = ()
) -> MachineSummary:
    """The cores, RAM, GPUs and back ends that a run would have."""
    gpus, gpu_error = [], None
    try:
        if driver := open_driver(os.environ):
            gpus = driver.gpus
            driver.close()
    except GpuError as error:
        gpu_error = str(error)
    total, available = limits.memory()
    return MachineSummary(
        cores=settings.cores if settings else limits.cores(),
        slots=settings.slots if settings else None,
        memory_bytes=total,
        memory_budget_bytes=(settings and settings.memory) or available,
        gpus=gpus,
        gpu_error=gpu_error,
        backends={name: missing_framework(name) for name in (*BUILT_IN, *added_backends)},
    )

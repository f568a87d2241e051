"""What the doctor finds out. The fields are the keys of its JSON."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_muster.machine.gpus import Gpu


@dataclass
class Problem:
    """Something that would make a run fail."""

    message: str
    exit_code: int  # that of such a run
    details: list[str] = field(default_factory=list)


@dataclass
class Machine:
    cores: int
    slots: int | None  # None where the suite's options could not be read
    memory_bytes: int
    memory_budget_bytes: int
    gpus: list[Gpu]
    gpu_error: str | None
    backends: dict[str, str | None]  # each with what it lacks


@dataclass
class Obstacle:
    """What keeps a library from being preloaded, or makes a start mode unfit."""

    rules_out: str
    only_for_ranks: bool
    place: str
    deed: str
    fix: str


@dataclass
class Start:
    asked: str
    workers: str | None  # None where tests run in the pytest process
    ranks: str | None  # None for a suite without any
    obstacles: list[Obstacle]
    on_cluster: bool = False
    libraries: list[str] = field(default_factory=list)  # the packages that are preloaded


@dataclass
class Part:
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
    parts: list[Part]  # slowest first; they add up to `seconds`
    imports: list[SlowImport]


@dataclass
class Findings:
    machine: Machine
    start: Start | None = None
    collection: Collection | None = None
    problems: list[Problem] = field(default_factory=list)

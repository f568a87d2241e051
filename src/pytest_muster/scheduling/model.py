"""What the scheduler is told about tests and the machine, and the events and commands it speaks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Capacity(NamedTuple):
    """Of one node. A local run has only one."""

    slots: int
    memory: int
    gpus: tuple[int, ...] = ()  # bytes that may be used on each
    single_process_gpus: frozenset[int] = frozenset()


class Shape(NamedTuple):
    """What is fixed once a process has started. Only tests of one shape can share processes."""

    ranks: int = 1
    backend: str = ""  # empty for an ordinary test
    cpus: int | None = None  # for each rank, where declared
    gpus: int = 0  # distinct devices leased
    sees_other_gpus: bool = False
    exclusive: bool = False
    retry: bool = False
    may_span: bool = False  # its ranks can be on several nodes


class Demand(NamedTuple):
    """What a test holds while it runs, for all its ranks together."""

    shape: Shape = Shape()
    memory: int = 0
    gpu_memory: int | None = 0  # on each device; None until its neighbours give a hint
    locks: frozenset[str] = frozenset()


@dataclass(slots=True)
class Task:
    test: int
    demand: Demand = field(default_factory=Demand)
    duration: float = 0.0  # expected; 0 if unknown
    setup_duration: float = 0.0
    file: str = ""  # its file
    shared_scopes: int = 0  # how many levels of fixture scope it shares with the task before it
    grouped: bool = False  # it must come straight after the task before it
    isolation: object = None  # tasks share a process only where this is equal
    continuation: list[Task] | None = None  # the rest of its group, which needs another process
    losses: int = 0  # nodes that died while they had it in hand


class Placement(NamedTuple):
    """The ranks of a gang that are on one node."""

    node: int = 0
    ranks: int = 1
    devices: tuple[int, ...] = ()


class Retained(NamedTuple):
    """Memory that a gang keeps between tests: in all, and beyond what its tests' sizes cover."""

    memory: int = 0
    gpu_memory: int = 0  # on its fullest device
    surplus_memory: int = 0
    surplus_gpu_memory: int = 0


class TasksQueued(NamedTuple):
    tasks: list[Task]
    at: float = 0.0


class NextWanted(NamedTuple):
    """A gang is about to tear `test` down, and has no further test in hand."""

    gang: int
    test: int
    at: float = 0.0


class TaskFinished(NamedTuple):
    """A gang has finished the oldest test that it was given."""

    gang: int
    duration: float = 0.0
    setup_duration: float = 0.0
    gpu_peak: int | None = None
    held: Retained | None = None  # None: as before
    retire: bool = False  # the gang starts no other test
    at: float = 0.0


class Recalled(NamedTuple):
    """The answer to `Recall`: so many of the tests last given had not been taken up."""

    gang: int
    returned: int
    at: float = 0.0


class GangEnded(NamedTuple):
    """A gang's processes are gone, and their memory is back."""

    gang: int
    at: float = 0.0


class NodeJoined(NamedTuple):
    capacity: Capacity
    at: float = 0.0


class NodeLost(NamedTuple):
    """Its gangs will finish no test. `GangEnded` follows for each of them."""

    node: int
    is_death: bool = True  # so a test may have caused it
    at: float = 0.0


class RunStopped(NamedTuple):
    at: float = 0.0


class TimePassed(NamedTuple):
    at: float


Event = (
    TasksQueued
    | NextWanted
    | TaskFinished
    | Recalled
    | GangEnded
    | NodeJoined
    | NodeLost
    | RunStopped
    | TimePassed
)


# Commands are dataclasses so that two of different kinds never compare equal.
@dataclass(frozen=True, slots=True)
class StartGang:
    gang: int
    worker_index: int  # unique among living gangs, and below the number of slots
    demand: Demand
    placements: tuple[Placement, ...] = (
        Placement(),
    )  # in the order of ranks; each node numbers its devices
    files: frozenset[str] | None = None  # It is given no test of any other file.


@dataclass(frozen=True, slots=True)
class Give:
    gang: int
    tests: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Park:
    """Tear down all but the session's fixtures, and wait."""

    gang: int


@dataclass(frozen=True, slots=True)
class Recall:
    gang: int


@dataclass(frozen=True, slots=True)
class Finish:
    """Start no other test: tear everything down and exit."""

    gang: int
    holds_too_much: bool = False


@dataclass(frozen=True, slots=True)
class Suspected:
    """This task may have killed its node. It is handed back, unfinished."""

    task: Task


@dataclass(frozen=True, slots=True)
class Unplaceable:
    """No node that is left can hold these tasks. They are handed back, unfinished."""

    tasks: list[Task]


Command = StartGang | Give | Park | Recall | Finish | Suspected | Unplaceable

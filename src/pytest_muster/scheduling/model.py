"""The scheduler's inputs and outputs: tests, machines, events and commands."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_muster.scheduling.claims import Want


class GpuKind(NamedTuple):
    architecture: object = None  # Code that runs on one GPU runs on all for which this is equal.
    total: int = 0
    is_partition: bool = False


class Capacity(NamedTuple):
    """What one node offers. A local run has one node."""

    slots: int
    memory: int
    gpus: tuple[int, ...] = ()  # bytes that may be used on each
    single_process_gpus: frozenset[int] = frozenset()
    gpu_kinds: tuple[GpuKind, ...] = ()  # empty if they are all alike


class Shape(NamedTuple):
    """What is fixed once a process has started. Only tests of one shape share a process."""

    ranks: int = 1
    backend: str = ""  # empty for an ordinary test
    cpus: int | None = None  # for each rank, where declared
    gpus: int = 0  # distinct devices leased
    sees_other_gpus: bool = False
    exclusive: bool = False
    retry: bool = False
    may_span: bool = False  # whether its ranks may be on several nodes


class Demand(NamedTuple):
    """What a test holds while it runs, for all its ranks together."""

    shape: Shape = Shape()
    memory: int = 0
    gpu_memory: int | None = 0  # on each device; None if the scheduler must estimate it
    locks: frozenset[str] = frozenset()
    is_urgent: bool = False  # It is a retry that goes ahead of all other tests, not after them.
    gpu_elsewhere: int | None = 0  # on each of its node's other GPUs; None if it must be estimated
    whole_gpus: bool = False  # It shares its devices with nobody, however large they are.
    any_kind_of_gpu: bool = False  # Its devices need not be like the node's first.
    has_collectives: bool = False  # Its devices wait for each other, as under NCCL.
    processes: int = 1  # Each rank takes a slot for each of these, and no more threads for it.
    cut_from: int = 0  # It asked for this much GPU memory, and gets all that is left instead.
    tolerates_other_runs: bool = False  # Though exclusive, it shares cores and RAM with them.


@dataclass(slots=True)
class Task:
    test: int
    demand: Demand = field(default_factory=Demand)
    duration: float = 0.0  # expected; 0 if unknown
    setup_duration: float = 0.0
    file: str = ""
    shared_scopes: int = 0  # levels of fixture scope that it shares with the task before it
    grouped: bool = False  # whether it must run straight after the task before it
    isolation: object = None  # Tasks share a process only if this is equal.
    continuation: list[Task] | None = None  # the rest of its group, which needs another process
    losses: int = 0  # nodes that died after it had been given to them
    tier: int = 0  # Lower tiers start first. The tasks of a group have the same.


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


class LockAdded(NamedTuple):
    """The tests of a file that no gang has been given yet need one more lock."""

    file: str
    lock: str
    at: float = 0.0


class NextWanted(NamedTuple):
    """A gang is about to tear `test` down, and has not been given another test."""

    gang: int
    test: int
    at: float = 0.0


class TaskFinished(NamedTuple):
    """A gang has finished the oldest test that it was given."""

    gang: int
    duration: float = 0.0
    setup_duration: float = 0.0
    gpu_peak: int | None = None
    held: Retained | None = None  # None if it has not changed
    retire: bool = False  # whether the gang will start no other test
    at: float = 0.0
    gpu_elsewhere: int = 0  # the highest peak on a GPU beyond those that it has leased


class Recalled(NamedTuple):
    """The answer to `Recall`: the gang had not claimed its last `returned` tests."""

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
    """A node's gangs will finish no more tests. `GangEnded` follows for each gang."""

    node: int
    is_death: bool = True  # whether the node died, which a test may have caused
    at: float = 0.0


class GpusResized(NamedTuple):
    """Programs other than muster now leave so much of a node's GPUs."""

    node: int
    gpus: tuple[int, ...]
    at: float = 0.0


class RunStopped(NamedTuple):
    at: float = 0.0


class TimePassed(NamedTuple):
    at: float


Event = (
    TasksQueued
    | LockAdded
    | NextWanted
    | TaskFinished
    | Recalled
    | GangEnded
    | NodeJoined
    | NodeLost
    | GpusResized
    | RunStopped
    | TimePassed
)


# Commands are dataclasses so that two of different kinds never compare equal.
@dataclass(frozen=True, slots=True)
class StartGang:
    gang: int
    worker_index: int  # unique among living gangs, and below the number of slots
    demand: Demand
    # These are in the order of ranks, and each node numbers its own devices.
    placements: tuple[Placement, ...] = (Placement(),)
    files: frozenset[str] | None = None  # the only files that it needs to collect; None for all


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
    """Take back the tests that a gang was given and has not yet claimed."""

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
    """These tasks were sized for other nodes than there are now. They are handed back."""

    tasks: list[Task]


@dataclass(frozen=True, slots=True)
class GaveUp:
    """A paused run has kept these tasks waiting for too long. They are handed back."""

    tasks: list[Task]
    want: Want


Command = StartGang | Give | Park | Recall | Finish | Suspected | Unplaceable | GaveUp

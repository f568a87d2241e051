"""Every message between the controller, a node and a worker.

Each direction is a closed union, and mypy checks that its receiver handles every member.
"""

from __future__ import annotations

import enum
import signal
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pytest_muster.children.records import ChildReport
from pytest_muster.frameworks.backends.base import SyncState
from pytest_muster.history.records import FixtureStep
from pytest_muster.machine.room import Room
from pytest_muster.protocol.spec import ForkFailure, StartRecipe, WorkerSpec
from pytest_muster.scheduling.model import Retained
from pytest_muster.startup.hidden import Stale
from pytest_muster.startup.imports import Import

if TYPE_CHECKING:
    from pytest_muster.affected.marks import Trace

# A ticket tells a worker what to do next. It is a test's number or one of these. A ticket below
# PARK parks the worker too, and keeps the fixtures of test number `PARK - 1 - ticket`.
FINISH = -1
PARK = -2
# Suites do not use this signal. It makes a worker write every thread's stack, and then read its
# messages, among which there may be an `Interrupt`.
SIGNAL = signal.SIGRTMIN + 6 if sys.platform == "linux" else signal.SIGXCPU

ReportData = dict[str, Any]  # a pytest report in its serialized form


# From a worker to the controller


class Loading(NamedTuple):
    """The worker exists, and begins to load the suite."""


class Loaded(NamedTuple):
    """An early worker has collected, and waits to hear whether it is wanted."""


class Ready(NamedTuple):
    unexpected_tests: list[str]


class OtherTests(NamedTuple):
    """The worker has collected other tests than the controller did. It runs none."""

    missing: list[str]
    unexpected: list[str]
    errors: str


class StaleModules(NamedTuple):
    """Modules that were imported ahead do not fit the suite as it loads here. It runs no test."""

    found: list[Stale]
    imports: list[Import]  # those that the suite made


class CannotJoin(NamedTuple):
    reason: str


class AllGather(NamedTuple):
    """The rank waits for a `Reply` that holds every rank's value."""

    value: object


class Phase(NamedTuple):
    """The setup, call or teardown of a test begins."""

    test: int
    when: str
    reports: list[ReportData]  # those made since the last message


class Raised(NamedTuple):
    """A rank has failed, and will not reach the collective that the others wait in."""

    at: float
    is_secondary: bool  # The error only says that another rank is gone.
    was_interrupted: bool


class InterruptAck(NamedTuple):
    """The exception for an `Interrupt` has been raised inside the test."""


class AtTeardown(NamedTuple):
    """The worker needs its next ticket before it can tear this test down."""

    test: int


class SharedTeardown(NamedTuple):
    """A fixture that earlier tests have used begins its teardown, or has ended it."""

    is_running: bool


class ToreDown(NamedTuple):
    """These slow teardowns have just ended, outside any test."""

    steps: tuple[FixtureStep, ...]


class WarmChildStarts(NamedTuple):
    """The controller must know this of a test whose worker never reports."""


class Blocked(NamedTuple):
    """A rank repeats this message while its main thread waits for other ranks."""

    place: str
    seconds: float
    is_idle: bool
    spins: bool


class Usage(NamedTuple):
    """What a test took beyond what earlier tests had left in its process. None is unknown."""

    memory: int | None = None
    gpu_memory: dict[str, int] | None = None  # by device
    earlier_surplus: Retained = Retained()
    # With these, the node's agent fills in what a worker in a container cannot measure.
    gpu_contexts: tuple[str, ...] = ()  # the devices on which the process has one
    driver_pid: int = 0  # the GPU driver's id for the process, once that is known
    memory_floor: int = 0  # what `memory` counts from, where the kernel keeps no peak


class Warned(NamedTuple):
    text: str
    category: tuple[str, str, str]  # module, name, and the name of the nearest built-in class
    filename: str
    line: int
    when: str
    nodeid: str


@dataclass(slots=True)
class Done:
    """A test has ended in this process. A rank then waits for a `Reply` with a `NextAction`."""

    reports: list[ReportData] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    held: Retained | None = None  # It is set only after a change, and a lone worker then waits too.
    retires: bool = False
    interrupted: bool = False
    fault: bool = False  # The test has broken the process's GPU context.
    # These six are set only for a test that has failed or skipped.
    ran_out_of: str = ""  # a kind of memory
    requested: int = 0  # the bytes of the allocation that failed, where the error gives them
    started_gpu: bool = False
    room: Room | None = None
    own_gpu_memory: dict[str, int] | None = None  # when `room` was read
    repeats_error: bool = False  # A wide fixture raised it earlier, and `room` is from then.
    shared_teardown_failed: bool = False
    sync_state: SyncState | None = None
    fixtures: tuple[FixtureStep, ...] = ()
    child_cpu: float = 0.0  # the seconds of the processes that ended in the test's call
    children: ChildReport | None = None
    imported: list[tuple[str, bool]] | None = None  # module, and whether it can be imported ahead
    stale: list[Stale] | None = None  # The test imported these, so its result is void.
    trace: Trace | None = None  # what it has depended on, under `--muster-affected`


class Recorded(NamedTuple):
    """A test has called `record_testsuite_property` or, with `nodeid`, `record_xml_attribute`."""

    nodeid: str | None
    name: str
    value: str


class WantsPrompt(NamedTuple):
    """A debugger waits for a `Reply`: a terminal's device, "" to ask for lines, or None for no."""

    is_post_mortem: bool


class WantsLine(NamedTuple):
    """The debugger waits for a `Reply` with a line of input, which is empty at the input's end."""


Departure = Literal["resumed", "stepping", "examined", "quit"]  # "examined" ends a post-mortem.


class LeftPrompt(NamedTuple):
    """This follows each `WantsPrompt`, even one that was refused."""

    how: Departure


class StopRun(NamedTuple):
    kind: Literal["exit", "interrupt", "fail"]
    reason: str
    exit_code: int | None = None
    in_test: bool = False  # The running test gets no verdict.


class Finished(NamedTuple):
    """The worker's session is over. Only its threads and exit handlers remain."""

    output: dict[str, Any]
    warnings: list[Warned]
    error: str | None
    threads: list[str]
    trace: Trace | None = None  # of what has happened since the last test


TestProgress = (
    Done | AtTeardown | Raised | InterruptAck | SharedTeardown | Blocked | WarmChildStarts
)
StartProgress = Loading | Loaded | Ready | OtherTests | StaleModules | CannotJoin
DebuggerMessage = WantsPrompt | WantsLine | LeftPrompt
WorkerMessage = (
    StartProgress | Phase | TestProgress | AllGather | Recorded | StopRun | Finished
    | ToreDown | DebuggerMessage
)  # fmt: skip


def pack(message: WorkerMessage) -> WorkerMessage | tuple[Any, ...]:
    """Turn the commonest messages into plain tuples, which take half the time to pickle."""
    if type(message) is Phase:
        return tuple(message)
    if type(message) is Done and message == Done(message.reports, usage=message.usage):
        usage = message.usage
        return message.reports, (*usage[:2], tuple(usage.earlier_surplus), *usage[3:])
    return message


def unpack(data: Any) -> WorkerMessage:
    if type(data) is not tuple:
        message: WorkerMessage = data
        return message
    if len(data) == len(Phase._fields):
        return Phase._make(data)
    reports, (memory, gpu_memory, surplus, *rest) = data
    return Done(reports, usage=Usage(memory, gpu_memory, Retained._make(surplus), *rest))


# From the controller to a worker


class Interrupt(NamedTuple):
    """The worker is to fail this test. A signal follows, which makes it read the message."""

    test: int
    reason: str


class NextAction(enum.Enum):
    GO_ON = enum.auto()
    RETIRE = enum.auto()
    ABANDON = enum.auto()  # Other ranks may be dead, so the worker must not wait for them.


class Reply(NamedTuple):
    value: Any


# From the controller to a node, about one gang. These are dataclasses so that two commands of
# different kinds never compare equal.


@dataclass(frozen=True)
class StartRanks:
    recipe: StartRecipe
    spec: WorkerSpec


@dataclass(frozen=True)
class GiveTickets:
    tickets: tuple[int, ...]


@dataclass(frozen=True)
class TakeBack:
    """The node removes the tickets that the worker has not taken, and answers `TakenBack`."""


@dataclass(frozen=True)
class Send:
    rank: int
    message: Interrupt | Reply


@dataclass(frozen=True)
class SendSignal:
    rank: int
    number: int


@dataclass(frozen=True)
class OpenTerminal:
    """The node answers a rank's `WantsPrompt` with a pseudo-terminal of this size."""

    rank: int
    columns: int
    rows: int


@dataclass(frozen=True)
class PressKeys:
    rank: int
    keys: bytes


@dataclass(frozen=True)
class Kill:
    pass


@dataclass(frozen=True)
class Abandon:
    """The node stops waiting for processes that will not die."""


@dataclass(frozen=True)
class AwaitGpuMemory:
    """The gang has exited. The node answers `GpuMemoryFreed` once the driver has its memory."""

    gpu_memory: int  # what the gang may have held on a GPU


RankCommand = Send | SendSignal | OpenTerminal | PressKeys
NodeCommand = StartRanks | GiveTickets | TakeBack | RankCommand | Kill | Abandon | AwaitGpuMemory


# From a node to the controller


class TakenBack(NamedTuple):
    tickets: int


class Output(NamedTuple):
    """A worker has written this past pytest's capture."""

    text: str


class Screen(NamedTuple):
    """A debugger has written this to its pseudo-terminal."""

    data: bytes


# "python" is a new interpreter that the test has started itself, and "indirect" any other.
ChildKind = Literal["warm", "fork", "multiprocessing", "python", "indirect", "program"]


class Sampled(NamedTuple):
    """A running test's processes on this node were seen to hold this much."""

    test: int
    descendant_memory: int  # for each rank
    gpu_memory: dict[str, int | None]  # by device; None is unknown
    processes: int = 1  # that each rank kept at work; it is known only as the test ends
    waited: float = 0.0  # for its own processes; this and their number are known only then too
    children: dict[ChildKind, int] | None = None


class ExitEvidence(NamedTuple):
    """This comes before a rank's exit, and before the end of a test in which it was signalled."""

    stacks: str = ""
    output: str = ""
    ran_out_of_memory: bool = False  # The kernel or the agent has killed it for that.
    killed_externally: bool = False
    room: Room | None = None


class RankExited(NamedTuple):
    code: int  # negative for a signal


class GangExited(NamedTuple):
    """No process of the gang is left on this node."""

    fork_failure: ForkFailure | None = None


class GpuMemoryFreed(NamedTuple):
    complaint: str = ""


GangExit = ExitEvidence | RankExited | GangExited | GpuMemoryFreed
GangMessage = WorkerMessage | TakenBack | Output | Screen | Sampled | GangExit
PromptMessage = WantsLine | LeftPrompt | Output | Screen


class GangEvent(NamedTuple):
    gang: int
    rank: int
    message: GangMessage
    node: int = 0  # A cluster's transport fills this in, as a node does not know its own number.


class NodeUsage(NamedTuple):
    memory: int  # taken since the run began
    gpu_memory: tuple[int, ...]  # in use on each device
    node: int = 0
    room: Room | None = None  # of RAM and shared memory
    is_short_of_ram: bool = False  # Running out there would end or stall the whole run.
    not_ours: tuple[tuple[int, int], ...] = ()  # the least and the most of each device's use


class NodeConnected(NamedTuple):
    node: int


class NodeDisconnected(NamedTuple):
    node: int


class NodeRefused(NamedTuple):
    """A machine cannot be a node of this run."""

    reason: str


class ClusterLost(NamedTuple):
    """No node will join any more."""

    reason: str


AgentEvent = GangEvent | NodeUsage
NodeEvent = AgentEvent | NodeConnected | NodeDisconnected | NodeRefused | ClusterLost

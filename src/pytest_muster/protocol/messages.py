"""What the controller and a worker tell each other."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_muster.frameworks.backends.base import SyncState
from pytest_muster.scheduling.model import Retained
from pytest_muster.startup.hidden import Stale
from pytest_muster.startup.imports import Import

# A ticket is a test's number or one of these. A ticket below PARK parks too, and keeps the
# fixtures of test number `PARK - 1 - ticket`.
FINISH = -1
PARK = -2


# From a worker


class Loading(NamedTuple):
    """The worker exists, and begins to load the suite."""


class Loaded(NamedTuple):
    """An early worker has collected, and waits to hear whether it is wanted."""


class Ready(NamedTuple):
    unexpected_tests: list[str]


class OtherTests(NamedTuple):
    """What a worker has collected differs from the controller's tests. It runs nothing."""

    missing: list[str]
    unexpected: list[str]
    errors: str


class StaleModules(NamedTuple):
    """Modules that were imported ahead do not fit the suite as it loads here. It runs nothing."""

    found: list[Stale]
    imports: list[Import]  # those that the suite made


class CannotJoin(NamedTuple):
    reason: str


class AllGather(NamedTuple):
    value: object


class Phase(NamedTuple):
    test: int
    when: str
    reports: list[dict[str, Any]]  # since the last message


class Raised(NamedTuple):
    """A rank has failed, and will not reach whatever the others wait in."""

    at: float
    is_secondary: bool  # of another rank's end
    was_interrupted: bool


class InterruptAck(NamedTuple):
    """An interruption has been raised inside the test."""


class AtTeardown(NamedTuple):
    """Teardown is next, and waits for a ticket."""

    test: int


class Blocked(NamedTuple):
    """Sent again and again while the main thread waits for other ranks."""

    place: str
    seconds: float
    is_idle: bool
    spins: bool


class Usage(NamedTuple):
    """What a test took beyond what earlier tests had left in its process. None is unknown."""

    memory: int | None = None
    gpu_memory: dict[str, int] | None = None  # by device
    earlier_surplus: Retained = Retained()


class Warned(NamedTuple):
    text: str
    category: tuple[str, str, str]  # module, name, and the name of the nearest built-in class
    filename: str
    line: int
    when: str
    nodeid: str


@dataclass(slots=True)
class Done:
    reports: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    held: Retained | None = None  # if it has changed; the worker then waits to hear how to go on
    retires: bool = False
    interrupted: bool = False
    fault: bool = False
    ran_out_of: str = ""  # "gpu" or "ram"
    sync_state: SyncState | None = None
    imported: list[tuple[str, bool]] | None = None  # module, and whether it can be imported ahead
    stale: list[Stale] | None = None  # The test imported these, so its result is void.


def pack(message: Phase | Done) -> object:
    """Most tests send only these. Plain tuples take half the time to pickle that classes do."""
    if isinstance(message, Phase):
        return tuple(message)
    if message == Done(message.reports, usage=message.usage):
        return message.reports, (*message.usage[:2], tuple(message.usage.earlier_surplus))
    return message


def unpack(data: Any) -> object:
    if type(data) is not tuple:
        return data
    if len(data) == len(Phase._fields):
        return Phase._make(data)
    reports, (memory, gpu_memory, surplus) = data
    return Done(reports, usage=Usage(memory, gpu_memory, Retained._make(surplus)))


class Recorded(NamedTuple):
    """A call of `record_testsuite_property`, or with `nodeid` of `record_xml_attribute`."""

    nodeid: str | None
    name: str
    value: str


class StopRun(NamedTuple):
    kind: str  # "exit", "interrupt" or "fail"
    reason: str
    exit_code: int | None = None
    in_test: bool = False  # the running test gets no verdict


class Finished(NamedTuple):
    """The session is over. Threads and exit handlers remain."""

    output: dict[str, Any]
    warnings: list[Warned]
    error: str | None
    threads: list[str]


# To a worker


class Interrupt(NamedTuple):
    """Comes with a signal."""

    test: int
    reason: str


class NextAction(enum.Enum):
    GO_ON = enum.auto()
    RETIRE = enum.auto()
    ABANDON = enum.auto()  # other ranks may be dead, so do not wait for them


class Reply(NamedTuple):
    value: Any

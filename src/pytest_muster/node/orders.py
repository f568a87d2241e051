"""What the controller tells a station about a gang, and what a station adds to its ranks' words."""

from __future__ import annotations

from typing import NamedTuple

from pytest_muster.protocol.spec import ForkFailure, StartRecipe, WorkerSpec


class StartRanks(NamedTuple):
    recipe: StartRecipe
    spec: WorkerSpec


class GiveTickets(NamedTuple):
    tickets: tuple[int, ...]


class TakeBack(NamedTuple):
    """Answered by `TakenBack`."""


class Send(NamedTuple):
    rank: int
    message: object


class SendSignal(NamedTuple):
    rank: int
    number: int


class Kill(NamedTuple):
    pass


class Abandon(NamedTuple):
    """Stop waiting for processes that will not die."""


class AwaitGpuMemory(NamedTuple):
    """For a gang that is gone. Answered by `GpuMemoryFreed`, once its GPU memory is back."""

    gpu_memory: int  # what it may have held on a GPU


NodeCommand = (
    StartRanks | GiveTickets | TakeBack | Send | SendSignal | Kill | Abandon | AwaitGpuMemory
)


class TakenBack(NamedTuple):
    tickets: int


class Output(NamedTuple):
    """Written past pytest's capture."""

    text: str


class Sampled(NamedTuple):
    """What a running test's processes on this machine were seen to hold."""

    test: int
    descendant_memory: int  # for each rank
    gpu_memory: dict[str, int | None]  # by device; None is unknown


class ExitEvidence(NamedTuple):
    """Comes before a rank's exit, and before the end of a test in which it was signalled."""

    stacks: str = ""
    output: str = ""
    ran_out_of_memory: bool = False  # the kernel has killed it for that
    killed_externally: bool = False  # something outside the run has told it to die


class GangExited(NamedTuple):
    """Nothing is left of a gang on this machine."""

    fault: ForkFailure | None = None  # why it was never forked


class GpuMemoryFreed(NamedTuple):
    complaint: str = ""


class NodeUsage(NamedTuple):
    """How full the machine is. Belongs to no gang."""

    memory: int  # taken since the run began
    gpu_memory: tuple[int, ...]  # in use on each device


NO_GANG = -1
News = tuple[int, int, object]  # gang, rank and message

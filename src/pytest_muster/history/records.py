"""What the history stores about tests and runs, and what it gives back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# `muster run --cases` gives a run these properties: its line of the file, and the job's id.
CASE, JOB = "muster.case", "muster.job"
# This property is a digest of the tests that waives, lists and opt-in markers skip or excuse.
EXCUSED = "muster.excused"
# On a cluster, this property of an attempt names the nodes that ran it.
NODE = "muster.node"
# Each leak is a property of its attempt, because every rank's properties reach JUnit.
LEAK = "muster_leak"
PYTESTS_OWN_TIME = 0.005  # for one test, at most; a quicker fixture is not recorded
USAGE_FLUSH_EVERY = 2.0  # Usage alone is not worth a write more often.
# These are the reasons for a child's cold start that an option removes.
WARMING_IS_OFF = "--muster-warm-children is off"
NO_LIBRARY = "no library was known that could be imported ahead"
IS_SUBPROCESS = "only the children of multiprocessing start warm by default"

Outcome = Literal["passed", "failed", "error", "skipped", "xfailed", "xpassed"]
FAILURES = ("failed", "error")
Cause = Literal[
    "", "crash", "timeout", "cuda-error", "out-of-memory", "contention", "unmet", "warm-children"
]
# The way in which muster ran the test has caused such a failure.
OUR_CAUSES = ("contention", "warm-children")
Shortage = Literal["", "slots", "memory", "gpu-memory", "lock", "other-runs"]
# This matches only pytest's and muster's titles, since tests print lines of dashes too.
_HEADING = re.compile(
    r"(?m)^-+ ((?:Captured|stacks|last output|failure of|Then|skipped subtests)\b.{0,200}?) -+$\n?"
)


class FixtureStep(NamedTuple):
    """One setup or teardown of a fixture."""

    name: str
    scope: str
    seconds: float
    is_teardown: bool = False
    in_setup: bool = False  # It fell in a test's setup, as a parametrized one's teardown can.


class Children(NamedTuple):
    """The processes that one attempt started. Brief ones may be missing from the counts."""

    seconds: float  # for which its call waited for them, whether they were starting or at work
    loading: float = 0.0  # the part of that in which their templates imported libraries
    warm: int = 0
    cold: tuple[tuple[str, int], ...] = ()  # by reason
    forks: int = 0
    programs: int = 0  # other than Python
    at_once: int = 1  # that each rank kept at work; later runs lease a slot for each


@dataclass(slots=True)
class Attempt:
    """One execution of one test. Sizes are bytes, and None means unknown."""

    test: str
    outcome: Outcome
    number: int = 1
    final: bool = True  # This is False when a retry is due.
    cause: Cause = ""
    started: float = 0.0  # seconds since the epoch
    duration: float = 0.0  # all phases
    setup_duration: float = 0.0
    worker: str = ""
    ranks: int = 1
    memory: int | None = None  # of the largest rank
    gpu_model: str = ""
    gpu_memory: tuple[int, ...] | None = None  # the peak on each GPU used; () for none used
    message: str = ""  # one line: the exception, or the reason for a skip
    details: str = ""
    output: str = ""
    properties: tuple[tuple[str, str], ...] = ()
    fixtures: tuple[FixtureStep, ...] = ()  # the slowest steps
    children: Children | None = None


class Teardown(NamedTuple):
    """A fixture's teardown outside any test, in a worker that had waited for more work."""

    started: float
    ranks: int
    step: FixtureStep


class Unfinished(NamedTuple):
    """An attempt that was running at the last flush, or that a signal to the run has stopped."""

    test: str
    started: float
    ranks: int = 1
    phase: str = ""
    stopped: float | None = None


@dataclass(frozen=True, slots=True)
class UsageSample:
    """How full one machine was at one moment of a run. Sizes are bytes."""

    at: float  # seconds since the epoch
    node: str  # empty outside a cluster
    slots: int
    busy_slots: int
    memory: tuple[int, int]  # taken since the run began, and the run's budget
    gpus: Mapping[str, tuple[int, int]]  # by a name such as "GPU 0": in use by anyone, and total
    short_of: Shortage  # what kept the first waiting test from starting; empty if none waited


@dataclass(frozen=True, slots=True)
class UsagePeriod:
    """The samples of one machine over a period, taken together."""

    node: str
    started: float
    ended: float
    busy: float  # slot-seconds, as is `idle`
    idle: Mapping[Shortage, float]  # by what the first waiting test lacked meanwhile
    memory: tuple[int, int]  # from the fullest sample, as is each GPU's pair
    gpus: Mapping[str, tuple[int, int]]


@dataclass(frozen=True, slots=True)
class RunNote:
    """What a run found out that belongs to no attempt."""

    # "aftermath" is a worker's error after a test, which a resumed run would not meet again.
    kind: Literal["error", "aftermath", "leak", "stale-waive", "passing-waive"]
    title: str
    details: str = ""


ERRORS = ("error", "aftermath")


@dataclass(frozen=True, slots=True)
class Segment:
    """One process's part of a run. A run has another for each time that it was resumed."""

    began: float  # before any conftest file was loaded
    collected: float
    slots: int


@dataclass(frozen=True, slots=True)
class Profile:
    """What recent attempts say that a test takes."""

    duration: float
    setup_duration: float
    memory: int | None
    gpu_memory: tuple[int, ...] | None  # largest first, on the GPU model asked about


@dataclass(frozen=True, slots=True)
class Process:
    """The process that records a run. Its start time tells it from a later one with its pid."""

    host: str
    pid: int
    started: float


@dataclass(frozen=True, slots=True)
class RunSettings:
    """How and where a run was started."""

    root: str
    directory: str  # what the arguments are relative to
    arguments: Sequence[str]
    prefix: str
    start_mode: str
    slots: int
    properties: Mapping[str, str]  # of the JUnit suite
    gpus: Mapping[str, int]  # each model's total memory
    evidence: Mapping[str, Any] = field(default_factory=dict)  # Older runs have none.


@dataclass(frozen=True, slots=True)
class Run:
    """One recorded run, with all that was stored about it."""

    id: int  # 0 if it is in no history
    uid: str  # Unlike the id, this is unique across databases.
    started: float
    ended: float | None  # None while it runs, and after it was killed
    heartbeat: float | None  # when it last wrote to a server; None in a file
    exit_code: int | None
    finished: bool
    commit: str | None
    labels: Mapping[str, str]
    process: Process
    settings: RunSettings
    tests: Sequence[str]
    running: Sequence[str]  # at the last flush
    attempts: Sequence[Attempt]  # in the order in which they ended
    usage: Sequence[UsagePeriod] = ()  # in the same order
    notes: Sequence[RunNote] = ()
    segments: Sequence[Segment] = ()  # Runs from older versions have none, nor the next two.
    teardowns: Sequence[Teardown] = ()
    unfinished: Sequence[Unfinished] = ()  # what more is known of `running`


def segments_of(run: Run) -> Sequence[Segment]:
    return run.segments or [Segment(run.started, run.started, run.settings.slots)]


@dataclass(frozen=True, slots=True)
class Metric:
    """A number that a test or a command recorded."""

    name: str
    value: float
    unit: str
    labels: Mapping[str, str | float | None]
    recorded: float  # seconds since the epoch
    host: str
    test: str = ""
    rank: int | None = None
    commit: str | None = None  # The history fills in this and `ci`.
    ci: Mapping[str, str] = field(default_factory=dict)


def join_sections(sections: Iterable[tuple[str, str]]) -> str:
    """An attempt's details and output are one text each, with a heading above each section."""
    return "\n".join(f"--- {title} ---\n{text}" if title else text for title, text in sections)


def split_sections(text: str) -> list[tuple[str, str]]:
    """Return each section's title and text. What comes before the first heading has no title."""
    pieces = ["", *_HEADING.split(text)]
    parts = zip(pieces[::2], pieces[1::2], strict=True)
    return [(title, body.rstrip("\n")) for title, body in parts if body.strip()]

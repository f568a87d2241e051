"""What runs on one host tell each other, and the arithmetic by which they all divide it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

ResourceKind = Literal["lock", "collectives", "gpu-memory", "memory", "slots", "host"]
# A waiting test reserves these in turn, and nothing beyond the first step that it cannot have yet.
# So no slot stands idle for a test that waits for a lock.
STEPS: tuple[tuple[ResourceKind, ...], ...] = (
    ("lock", "collectives"), ("gpu-memory", "memory"), ("slots", "host"),
)  # fmt: skip
WHOLE_HOST = 1 << 30


class Resource(NamedTuple):
    kind: ResourceKind
    name: str = ""  # of a lock, or a GPU's UUID


SLOTS, MEMORY = Resource("slots"), Resource("memory")
HOST = Resource("host")  # Each working gang takes one part of this, and an exclusive one all.
Amounts = Mapping[Resource, int]


class RunBudget(NamedTuple):
    """What a run would use if it were alone, and what confines it."""

    slots: int
    memory: int
    gpus: Mapping[str, int]  # what programs other than muster leave of each
    cores: frozenset[int]
    cpu_group: str = ""  # the cgroup or the Slurm step that limits its CPUs, if one does
    memory_group: str = ""
    physical_memory: int = 0

    def shares(self, other: RunBudget, kind: ResourceKind) -> bool:
        """Whether two runs draw on the same supply of this kind."""
        if kind in ("slots", "host") and self.cores.isdisjoint(other.cores):
            return False
        if kind == "slots":
            return not _differ(self.cpu_group, other.cpu_group)
        if kind == "memory" and _differ(self.memory_group, other.memory_group):
            return self.memory + other.memory > self.physical_memory
        return True


def _differ(group: str, other: str) -> bool:
    return bool(group and other) and group != other


class Want(NamedTuple):
    """A test that would start if no other run were there. Times are by the host's clock."""

    amounts: Amounts
    lacking: Resource
    since: float
    urgent_since: float | None = None  # Urgent wants are served in this order, before all others.
    is_stuck: bool = False  # It cannot start while other runs stay paused, so it reserves nothing.


class Claim(NamedTuple):
    """What one run holds and wants."""

    budget: RunBudget
    working: Amounts
    idle: Amounts  # held by processes that run no test, and given back on demand
    wants: Sequence[Want] = ()
    is_paused: bool = False
    is_new: bool = False  # It has started no test yet, and waits for no gang to finish its turn.

    def holding(self, resource: Resource, *, with_idle: bool = True) -> int:
        if self.is_paused and resource in (SLOTS, HOST):
            return 0
        idle = self.idle.get(resource, 0) if with_idle or self.is_paused else 0
        return self.working.get(resource, 0) + idle


class OtherRuns(NamedTuple):
    """The others' claims, which do not change until this run has published its own."""

    claims: Sequence[Claim]
    time: float  # by the host's clock


def limit(run: Claim, resource: Resource, runs: Sequence[Claim]) -> int:
    """How much there is of a resource, as one of `runs` sees it."""
    kind, budget = resource.kind, run.budget
    if kind in ("slots", "memory"):
        budgets = [budget, *(each.budget for each in runs if budget.shares(each.budget, kind))]
        return max(each.slots if kind == "slots" else each.memory for each in budgets)
    if kind == "gpu-memory":
        return budget.gpus.get(resource.name, 0)
    return WHOLE_HOST if kind == "host" else 1


def left(
    run: Claim, resource: Resource, runs: Sequence[Claim], *, with_idle: bool, taking: int = 0
) -> int:
    """What would be free after `run` has taken so much. It ends its own idle processes for that."""
    whole = limit(run, resource, runs)
    held = (
        each.holding(resource, with_idle=with_idle and each is not run)
        for each in runs
        if run.budget.shares(each.budget, resource.kind)
    )
    # Whoever takes a whole card claims its full size, since runs differ on how much is usable.
    return whole - sum(held) - min(taking, whole)


def dominant_share(run: Claim, runs: Sequence[Claim]) -> float:
    """The largest fraction that a run's tests hold of the slots, the RAM or all its GPU memory."""
    on_gpus = sum(size for resource, size in run.working.items() if resource.kind == "gpu-memory")
    shares = [run.working.get(each, 0) / (limit(run, each, runs) or 1) for each in (SLOTS, MEMORY)]
    return max(*shares, on_gpus / (sum(run.budget.gpus.values()) or 1))

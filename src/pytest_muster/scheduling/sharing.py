"""One run's side of a host that it shares: what it may take, and what it must give back.

A want is *urgent* if its run has no test at work, or if it has waited long. Urgent wants go first,
oldest first. Any other want goes ahead of the runs that hold a larger share than its own. A gang
takes all that it needs at once, and urgent wants have one order, so there is no deadlock.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from pytest_muster.scheduling.claims import (
    HOST,
    MEMORY,
    SLOTS,
    STEPS,
    WHOLE_HOST,
    Amounts,
    Claim,
    OtherRuns,
    Resource,
    RunBudget,
    Want,
    dominant_share,
    left,
)
from pytest_muster.scheduling.ledger import Lease
from pytest_muster.scheduling.model import Demand
from pytest_muster.scheduling.queues import Gang, Queue, Stage

URGENT_AFTER = 30.0
# A gang that gives way tears its fixtures down, so it first gets some use out of them.
SHORTEST_TURN, _LONGEST_TURN, _TURN_OVER_SETUP = 0.5, 60.0, 10
_STEP_OF = {kind: step for step, kinds in enumerate(STEPS) for kind in kinds}


class Sharing:
    """Owns this run's claim, and the last that it has seen of the others'. It has one node."""

    def __init__(
        self,
        budget: RunBudget,
        card_sizes: Sequence[int],
        patience: float,
        lock_key: Callable[[str], str] = str,
    ) -> None:
        """A test gives up once paused runs have kept it waiting for `patience` seconds."""
        self.budget = budget
        self.others: Sequence[Claim] = ()
        self.is_current = False  # Nothing may be taken on an older sight of the others.
        self.wants: dict[Queue, Want] = {}  # in the order of their priority
        self._card_sizes = card_sizes
        self._uuids = list(budget.gpus)
        self._patience = patience
        self._lock_key = lock_key
        self._is_new = True
        self._now = self._idle_since = -math.inf
        self._working: Counter[Resource] = Counter()
        self._idle: Counter[Resource] = Counter()
        self._leases: dict[Gang, Amounts] = {}
        self._idle_charges: dict[Gang, Amounts] = {}
        self._turn_began: dict[Gang, float] = {}
        self._waiting_since: dict[Queue, float] = {}
        self._stuck_since: dict[Queue, float] = {}  # by the run's clock, which pauses with it
        self._unreserved: dict[float | None, Amounts] = {}  # by urgency; any change empties it

    def see(self, others: OtherRuns | None) -> None:
        self.is_current = others is not None
        if others is not None:
            self.others, self._now = others
            self._unreserved.clear()
            if self._stuck_since and not any(run.is_paused for run in self.others):
                self._stuck_since.clear()  # A later pause gets the whole patience.

    def claim(self) -> Claim:
        wants = tuple(self.wants.values())
        return Claim(self.budget, +self._working, +self._idle, wants, is_new=self._is_new)

    def resize(self, gpus: Sequence[int]) -> None:
        self.budget = self.budget._replace(gpus=dict(zip(self._uuids, gpus, strict=True)))

    # What this run holds

    def gpu(self, device: int) -> Resource:
        return Resource("gpu-memory", self._uuids[device])

    def amounts(self, demand: Demand, lease: Lease) -> Amounts:
        shape, amounts = demand.shape, {MEMORY: lease.memory}
        for _, slots, ranks in lease.node_slots:
            if demand.tolerates_other_runs:
                slots = min(slots, ranks * max(shape.cpus or 1, demand.processes))
            is_alone = shape.exclusive and not demand.tolerates_other_runs
            amounts |= {SLOTS: slots, HOST: slots and (WHOLE_HOST if is_alone else 1)}
        for device, size in lease.gpus:
            is_whole = size and (shape.exclusive or size >= self.budget.gpus[self._uuids[device]])
            amounts[self.gpu(device)] = self._card_sizes[device] if is_whole else size
        for lock in lease.locks:
            if isinstance(lock, str):
                amounts[Resource("lock", self._lock_key(lock))] = 1
            else:
                amounts[Resource("collectives", self._uuids[lock])] = 1
        return {resource: amount for resource, amount in amounts.items() if amount}

    def note_lease(self, gang: Gang, lease: Lease | None) -> None:
        amounts = None if lease is None else self.amounts(gang.queue.demand, lease)
        if (amounts is None) == (gang in self._leases):  # A turn begins or ends.
            self._waiting_since.pop(gang.queue, None)
            self._stuck_since.pop(gang.queue, None)
            self._turn_began[gang] = self._idle_since = self._now
            self._is_new = False
        if amounts is None:
            self._turn_began.pop(gang, None)
        self._book(self._working, self._leases, gang, amounts)

    def note_idle_charge(self, gang: Gang, charge: Lease | None) -> None:
        amounts = None if charge is None else self.amounts(Demand(), charge)
        self._book(self._idle, self._idle_charges, gang, amounts)

    def _book(
        self,
        total: Counter[Resource],
        by_gang: dict[Gang, Amounts],
        gang: Gang,
        new: Amounts | None,
    ) -> None:
        total.subtract(by_gang.pop(gang, {}))
        if new is not None:
            by_gang[gang] = new
            total.update(new)
        self._unreserved.clear()

    def _runs(self, without: Iterable[Gang] = ()) -> list[Claim]:
        """This run comes first."""
        working = self._working
        for gang in without:
            working = working - Counter(self._leases[gang])
        return [Claim(self.budget, working, self._idle), *self.others]

    # What it may take

    def lacks(self, queue: Queue, lease: Lease) -> Resource | None:
        """The first thing that other runs hold or have reserved, and that this lease needs."""
        runs, urgent_since = self._runs(), self._urgent_since(queue)
        if urgent_since not in self._unreserved:
            own = self.wants.values()
            self._unreserved[urgent_since] = _outside_reservations(runs, own, urgent_since)
        amounts = self.amounts(queue.demand, lease)
        return _first_lacking(amounts, runs, self._unreserved[urgent_since], with_idle=True)

    def free_on(self, device: int) -> int:
        runs = self._runs()
        return left(runs[0], self.gpu(device), runs, with_idle=True)

    def beside_paused_runs(self, device: int) -> int:
        """The bytes on a device that no paused run holds."""
        held = sum(run.holding(self.gpu(device)) for run in self.others if run.is_paused)
        return self.budget.gpus[self._uuids[device]] - held

    def may_grow(self, gang: Gang, lease: Lease) -> bool:
        before, amounts = self._leases[gang], self.amounts(gang.queue.demand, lease)
        grown = {each: size for each, size in amounts.items() if size > before.get(each, 0)}
        if not (grown and self.is_current):
            return not grown
        return _first_lacking(grown, self._runs([gang]), {}, with_idle=True) is None

    def is_overdrawn_by_idle(self, resource: Resource) -> bool:
        """Whether this run's idle gangs hold some of what its leases are to have."""
        runs, idle = self._runs(), self._idle[resource]
        return 0 < idle > left(runs[0], resource, runs, with_idle=True)

    # What it must give back

    def must_give_way(self, gang: Gang) -> bool:
        """Whether a gang has had its turn, and holds what another run should have."""
        turn = min(_LONGEST_TURN, max(SHORTEST_TURN, _TURN_OVER_SETUP * gang.setup_cost))
        has_newcomer = any(run.is_new for run, _ in _live_wants(self.others))
        if self._now - self._turn_began[gang] < turn and not has_newcomer:
            return False
        leaving = (each for each in self._leases if each.stage in (Stage.PARKING, Stage.FINISHING))
        runs = self._runs({gang, *leaving})
        room = _outside_reservations(runs, (), None)
        return _first_lacking(self._leases[gang], runs, room, with_idle=False) is not None

    def idle_in_the_way(self, parked: Iterable[Gang]) -> list[Gang]:
        """Those that hold memory for which another run waits, now that no test has it."""
        runs, wanted = self._runs(), set()
        for run, want in _live_wants(self.others):
            needs = {r: n for r, n in want.amounts.items() if r not in (SLOTS, HOST)}
            if all(left(run, r, runs, with_idle=False, taking=n) >= 0 for r, n in needs.items()):
                wanted |= {
                    resource
                    for resource, amount in needs.items()
                    if left(run, resource, runs, with_idle=True, taking=amount) < 0
                    and self.budget.shares(run.budget, resource.kind)
                }
        return [gang for gang in parked if not wanted.isdisjoint(self._idle_charges[gang])]

    # What it waits for

    def forget_wants(self) -> None:
        self.wants = {}
        self._unreserved.clear()

    def want(self, queue: Queue, lease: Lease, at: float) -> Want | None:
        """Note that only other runs keep a queue from this lease, if they do."""
        if (lacking := self.lacks(queue, lease)) is None:
            return None
        amounts = self.amounts(queue.demand, lease)
        paused = [Claim(self.budget, {}, {}), *(run for run in self.others if run.is_paused)]
        if stuck_on := _first_lacking(amounts, paused, {}, with_idle=True):
            self._stuck_since.setdefault(queue, at)
        else:
            self._stuck_since.pop(queue, None)
        since = self._waiting_since.setdefault(queue, self._now)
        want = Want(amounts, stuck_on or lacking, since, self._urgent_since(queue), bool(stuck_on))
        # One want for each thing is enough to get it. More would only keep it from the others.
        if not any(each.lacking == want.lacking for each in self.wants.values()):
            self.wants[queue] = want
            self._unreserved.clear()
        return want

    def has_lost_patience(self, queue: Queue, at: float) -> bool:
        return at - self._stuck_since.get(queue, math.inf) >= self._patience

    def give_up(self, queue: Queue) -> None:
        for each in self.wants, self._waiting_since, self._stuck_since:
            each.pop(queue, None)

    def _urgent_since(self, queue: Queue) -> float | None:
        since = self._waiting_since.get(queue, self._now)
        if self._is_new:  # This head start is limited, so a stream of new runs starves nobody.
            return since - URGENT_AFTER
        moments = [] if self._leases else [max(since, self._idle_since)]
        if not queue.gangs and self._now >= since + URGENT_AFTER:
            moments.append(since + URGENT_AFTER)
        return min(moments, default=None)


def _live_wants(runs: Iterable[Claim]) -> list[tuple[Claim, Want]]:
    awake = (run for run in runs if not run.is_paused)
    return [(run, want) for run in awake for want in run.wants if not want.is_stuck]


def _wants_ahead(
    runs: Sequence[Claim], own: Iterable[Want], urgent_since: float | None
) -> list[tuple[Claim, Want]]:
    """Those that go before a test of the first run, in order. `own` have a higher priority."""
    this = runs[0]

    def rank(run: Claim, since: float | None) -> tuple[int, float]:
        return (1, dominant_share(run, runs)) if since is None else (0, since)

    ours = rank(this, urgent_since)
    ranked = [(rank(run, want.urgent_since), run, want) for run, want in _live_wants(runs[1:])]
    ranked = [each for each in ranked if each[0] < ours]
    for want in own:
        if not want.is_stuck and (place := rank(this, want.urgent_since)) <= ours:
            ranked.append((place, this, want))
    return [(run, want) for _, run, want in sorted(ranked, key=lambda each: each[0])]


def _outside_reservations(
    runs: Sequence[Claim], own: Iterable[Want], urgent_since: float | None
) -> Amounts:
    """The most that the first run may take of each resource that is reserved."""
    room: dict[Resource, int] = {}
    reserved: list[tuple[Claim, Resource, int]] = []
    for run, want in _wants_ahead(runs, own, urgent_since):
        for kinds in STEPS:
            is_short = False
            for resource, amount in want.amounts.items():
                if resource.kind not in kinds:
                    continue
                rest = left(run, resource, runs, with_idle=False, taking=amount) - sum(
                    size
                    for earlier, each, size in reserved
                    if each == resource and run.budget.shares(earlier.budget, each.kind)
                )
                reserved.append((run, resource, amount))
                is_short |= rest < 0
                if run.budget.shares(runs[0].budget, resource.kind):
                    room[resource] = min(rest, room.get(resource, rest))
            if is_short:
                break
    return room


def _first_lacking(
    amounts: Amounts, runs: Sequence[Claim], room: Mapping[Resource, int], *, with_idle: bool
) -> Resource | None:
    lacking = (
        resource
        for resource, amount in amounts.items()
        if amount > room.get(resource, amount)
        or left(runs[0], resource, runs, with_idle=with_idle, taking=amount) < 0
    )
    return min(lacking, key=lambda each: (_STEP_OF[each.kind], each), default=None)

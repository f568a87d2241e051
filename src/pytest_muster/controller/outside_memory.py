"""Follows the GPU memory that programs other than muster hold."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping

from pytest_muster.controller.plan import Plan
from pytest_muster.node.host import Host, gpu_budget
from pytest_muster.protocol.messages import NodeUsage
from pytest_muster.scheduling.claims import Resource
from pytest_muster.scheduling.model import Task
from pytest_muster.sharing.entries import RunEntry
from pytest_muster.util.sizes import format_size

_NOISE = 64 << 20
_AGE_OF_A_READING = 0.5  # A lease that has ended may still show in the figures for so long.
_TO_COME_BACK = 60.0
_WORTH_SAYING = 1.0

Bounds = tuple[int, int]


class OutsideMemory:
    """Owns the estimates for one node.

    No driver says whether another run has filled its lease, and some do not say whose memory is
    whose. So there is only a least and a most, and an estimate moves only as far as those force it.
    """

    def __init__(self) -> None:
        self.bounds: dict[str, Bounds] = {}  # by this run's own figures
        self._claims: defaultdict[tuple[str, str], deque[tuple[float, int]]] = defaultdict(deque)

    def usable(
        self,
        host: Host,
        usage: NodeUsage,
        leased: list[int],
        others: Mapping[str, RunEntry],
        now: float,
    ) -> tuple[int, ...]:
        """Returns what is left of each GPU. This run has `leased` so much of each."""
        sizes, bounds = list(host.capacity.gpus), {}
        for device, (least, most) in enumerate(usage.not_ours):
            gpu = host.gpus[device]
            if gpu.shares_host_memory:  # The RAM budget covers it.
                continue
            resource = Resource("gpu-memory", gpu.uuid)
            ours = self._lately("", gpu.uuid, leased[device], now)
            theirs = sum(
                self._lately(name, gpu.uuid, entry.claim.holding(resource), now)
                for name, entry in others.items()
            )
            least = max(least, min(most, usage.gpu_memory[device] - ours))
            bounds[gpu.uuid] = own = max(0, least - theirs), most
            least, most = _narrowest(own, gpu.uuid, others.values())
            before = gpu.total - sizes[device]
            outside = min(gpu.total, max(least, min(before, most)))
            if abs(outside - before) > _NOISE:
                sizes[device] = gpu_budget(gpu.total - outside)
        self.bounds = bounds
        for key in [key for key in self._claims if key[0] and key[0] not in others]:
            del self._claims[key]
        return tuple(sizes)

    def _lately(self, run: str, gpu: str, size: int, now: float) -> int:
        """Returns the most that a run has claimed since the figures may have been read."""
        claims = self._claims[run, gpu]
        while claims and claims[0][0] < now - _AGE_OF_A_READING:
            claims.popleft()
        claims.append((now, size))
        return max(size for _, size in claims)


def _narrowest(own: Bounds, gpu: str, others: Collection[RunEntry]) -> Bounds:
    """Every run bounds the same amount, and one that has the card to itself knows it best."""
    awake = (entry for entry in others if not entry.claim.is_paused)
    known = [own, *(entry.outside[gpu] for entry in awake if gpu in entry.outside)]
    return min(own[1], max(least for least, _ in known)), min(most for _, most in known)


class CrowdedOut:
    """Owns the tasks that fitted a GPU until another program took some of it.

    That program may soon end. If it does not, they get all that is left, as under plain pytest.
    """

    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self.tasks: list[Task] = []
        self._plan = plan
        self._say = say
        self._is_resized = self._has_said = False
        self._since = math.inf

    def hold_back(self, tasks: list[Task], now: float) -> list[Task]:
        """Returns the tasks that need not wait. A group waits as a whole."""
        if not self._is_resized or now >= self._since + _TO_COME_BACK:
            return tasks
        if not any(map(self._would_be_cut, tasks)):
            return tasks
        self.tasks += tasks
        self._since = min(self._since, now)
        return []

    def _would_be_cut(self, task: Task) -> bool:
        takes_what_there_is = task.demand.whole_gpus or task.demand.cut_from
        fitted = self._plan.refit(task)
        return bool(fitted and fitted.demand.cut_from and not takes_what_there_is)

    def after_resize(self, *, has_grown: bool) -> list[Task]:
        """Returns the tasks to be queued again. Those that still do not fit will come back."""
        self._is_resized = True
        if has_grown and not any(map(self._would_be_cut, self.tasks)):
            self._since = math.inf
        return self._release() if has_grown else []

    def due(self, now: float) -> list[Task]:
        if self.tasks and not self._has_said and now > self._since + _WORTH_SAYING:
            self._has_said = True
            too_large = [*filter(self._would_be_cut, self.tasks)] or self.tasks
            size = format_size(min(task.demand.gpu_memory or 0 for task in too_large))
            self._say(
                f"waiting up to {_TO_COME_BACK:g} s for {size} on a GPU, of which a program "
                "other than muster has taken too much"
            )
        return self._release() if now >= self._since + _TO_COME_BACK else []

    def _release(self) -> list[Task]:
        tasks, self.tasks = self.tasks, []
        return tasks

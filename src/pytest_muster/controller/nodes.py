"""Which nodes a run has, and the tasks that wait because a node was lost."""

from __future__ import annotations

import math
import time
from collections import defaultdict

from pytest_muster.controller.plan import Plan
from pytest_muster.history.records import UsageSample
from pytest_muster.node.host import Host
from pytest_muster.protocol.messages import NodeUsage
from pytest_muster.scheduling.model import Task
from pytest_muster.scheduling.pool import Pool

# Nodes often die together, and are missed one by one. A suspect that was sent to the next of them
# would be blamed for it. So suspects wait until each node has outlived the last loss by this long.
_TO_SEE_WHO_ELSE_DIED = 3.0
_MOST_DEATHS = 3


class NodeTracker:
    """Owns the living nodes, and the tasks that are held back or fit none of them."""

    def __init__(self, hosts: list[Host], plan: Plan, wait: float) -> None:
        """Unplaceable tasks are given up after `wait` seconds in which no node has joined."""
        self.living: dict[int, Host] = dict(enumerate(hosts))
        self.unplaceable: list[Task] = []
        self.wait = wait
        self.last_lost = ""
        self._hosts = hosts
        self._plan = plan
        self._unplaceable_since = self._last_loss = math.inf
        self._held_back: list[Task] = []
        self._in_doubt: set[int] = set()
        self._deaths: defaultdict[int, list[str]] = defaultdict(list)  # the nodes, by test

    def awaits_a_node(self, now: float) -> bool:
        return bool(self.unplaceable) and now < self._unplaceable_since + self.wait

    def is_waiting(self, now: float) -> bool:
        return bool(self._held_back) or self.awaits_a_node(now)

    def add(self, node: int, now: float) -> list[Task]:
        """Returns the unplaceable tasks that can now run."""
        self.living[node] = self._hosts[node]
        self._plan.use_hosts(list(self.living.values()))
        waiting, self.unplaceable = self.unplaceable, []
        return self.refit(waiting, now)

    def remove(self, node: int, now: float) -> None:
        self.last_lost = self.living.pop(node).name
        self._plan.use_hosts(list(self.living.values()))
        self._in_doubt, self._last_loss = set(self.living), now

    def resize(self, node: int, gpus: tuple[int, ...]) -> None:
        self.living[node] = self._hosts[node] = self._hosts[node].with_gpu_memory(gpus)
        self._plan.use_hosts(list(self.living.values()))

    def suspect(self, task: Task) -> str | None:
        """The last node died under this task. Hold its repeat back, or return why it fails."""
        deaths = self._deaths[task.test]
        deaths.append(self.last_lost)
        # Chance can kill two nodes under a test. It gets a third if another would remain.
        was_alone = task.demand.shape.retry and task.demand.shape.exclusive
        most = _MOST_DEATHS if len(self.living) > 1 else _MOST_DEATHS - 1
        if was_alone and len(deaths) >= most:
            return (
                f"{len(deaths)} nodes died while they ran this test, "
                f"the last with no other test on it: {', '.join(deaths)}"
            )
        self._held_back.append(again := self._plan.again(task.test, alone=True))
        again.losses = task.losses
        return None

    def release_held_back(self) -> list[Task]:
        if self._in_doubt:
            return []
        tasks, self._held_back = self._held_back, []
        return tasks

    def refit(self, tasks: list[Task], now: float) -> list[Task]:
        """Returns the tasks that the living nodes can hold, sized anew, and keeps the others."""
        fitted = []
        for task in tasks:
            if refitted := self._plan.refit(task):
                fitted.append(refitted)
            else:
                self.unplaceable.append(task)
                self._unplaceable_since = now
        return fitted

    def heard_from(self, usage: NodeUsage, pool: Pool, now: float) -> UsageSample:
        """Take the message as a sign of life, and return it in the history's form."""
        if now > self._last_loss + _TO_SEE_WHO_ELSE_DIED:
            self._in_doubt.discard(usage.node)
        host = self._hosts[usage.node]
        slots, memory = host.capacity[:2]
        gpus = {
            f"GPU {device}": (used, gpu.total)
            for device, (used, gpu) in enumerate(zip(usage.gpu_memory, host.gpus, strict=False))
        }
        busy = slots - pool.free.slots[usage.node]
        return UsageSample(
            time.time(), host.name, slots, busy, (usage.memory, memory), gpus, pool.scarcest()
        )

"""Which nodes a run has, and the tasks that wait for the right one."""

from __future__ import annotations

import math
import time

from pytest_muster.controller.plan import Plan
from pytest_muster.history.records import UsageSample
from pytest_muster.node.host import Host
from pytest_muster.node.orders import NodeUsage
from pytest_muster.node.transport import Transport
from pytest_muster.scheduling.model import Task
from pytest_muster.scheduling.pool import Pool
from pytest_muster.util.clock import monotonic

# Nodes often die together, and are missed one by one. A suspect that was sent to the next of them
# would be blamed for it. So suspects wait until each node has outlived the last loss by this long.
_TO_SEE_WHO_ELSE_DIED = 3.0


class Roster:
    def __init__(self, fleet: Transport, plan: Plan, wait: float) -> None:
        """Stranded tasks are given up after `wait` seconds in which no node has joined."""
        self.living: dict[int, Host] = dict(enumerate(fleet.hosts))
        self.stranded: list[Task] = []
        self.wait = wait
        self._fleet = fleet
        self._plan = plan
        self._stranded_since = self._last_loss = math.inf
        self._suspects: list[Task] = []
        self._in_doubt: set[int] = set()
        self._is_stopped = False

    @property
    def awaits_a_node(self) -> bool:
        return bool(self.stranded) and monotonic() < self._stranded_since + self.wait

    @property
    def is_waiting(self) -> bool:
        return not self._is_stopped and (bool(self._suspects) or self.awaits_a_node)

    def stop(self) -> None:
        self.wait, self._is_stopped = 0, True

    def add(self, node: int) -> list[Task]:
        """Returns the stranded tasks that can now run."""
        self.living[node] = self._fleet.hosts[node]
        self._plan.use_hosts(list(self.living.values()))
        waiting, self.stranded = self.stranded, []
        return self.refit(waiting)

    def remove(self, node: int) -> None:
        del self.living[node]
        self._plan.use_hosts(list(self.living.values()))
        self._in_doubt, self._last_loss = set(self.living), monotonic()

    def heard_from(self, node: int) -> None:
        if monotonic() > self._last_loss + _TO_SEE_WHO_ELSE_DIED:
            self._in_doubt.discard(node)

    def detain(self, suspect: Task) -> None:
        self._suspects.append(suspect)

    def release_suspects(self) -> list[Task]:
        if self._in_doubt:
            return []
        suspects, self._suspects = self._suspects, []
        return suspects

    def refit(self, tasks: list[Task]) -> list[Task]:
        """Those of the tasks that the living nodes can hold, sized anew. Others are stranded."""
        fitted = []
        for task in tasks:
            if refitted := self._plan.refit(task):
                fitted.append(refitted)
            else:
                self.stranded.append(task)
                self._stranded_since = monotonic()
        return fitted

    def reading(self, node: int, level: NodeUsage, pool: Pool) -> UsageSample:
        host = self._fleet.hosts[node]
        slots, memory = host.capacity[:2]
        gpus = {
            f"GPU {device}": (used, gpu.total)
            for device, (used, gpu) in enumerate(zip(level.gpu_memory, host.gpus, strict=False))
        }
        busy = slots - pool.free.slots[node]
        return UsageSample(
            time.time(), host.name, slots, busy, (level.memory, memory), gpus, pool.scarcest()
        )

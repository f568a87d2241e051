"""Turns what a test asks for, and what it took before, into a demand that the machines can meet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_muster.config.settings import Settings
from pytest_muster.frameworks import backends
from pytest_muster.markers.requests import Request
from pytest_muster.node.host import Host
from pytest_muster.scheduling.cards import ABOUT_AS_LARGE
from pytest_muster.scheduling.model import Demand, Shape
from pytest_muster.scheduling.nodes import Nodes
from pytest_muster.util.sizes import format_size
from pytest_muster.util.text import counted

_MARGIN = 1.03  # A learned size varies a little from run to run.
_GPU_SIZE_STEPS = 128


class Learned(NamedTuple):
    """A test's sizes are rounded up, so that similar tests share a queue. None is unknown."""

    memory: int = 0
    gpu_peaks: tuple[int, ...] | None = None  # on each GPU that it used, largest first
    processes: int = 1  # that it keeps at work, for each rank
    own_ranks: int = 1  # that its class is known to start, on the first GPUs that it sees
    locks: frozenset[str] = frozenset()  # for its ports
    has_collided: bool = False  # on a port, with a test that is not known


class Sizer:
    def __init__(self, hosts: Sequence[Host], settings: Settings) -> None:
        self._settings = settings
        self._is_cluster = settings.cluster is not None
        self._budgets = Nodes(host.capacity for host in hosts)
        # Other programs may hold part of a machine. A test that would fit gets all that is left.
        self._limits = Nodes(
            host.capacity._replace(memory=host.memory, gpus=tuple(gpu.total for gpu in host.gpus))
            for host in hosts
        )
        self._gpus = [gpu for host in hosts for gpu in host.gpus]
        self._most_slots = max((host.capacity.slots for host in hosts), default=1)
        self.most_gpus = max((len(host.gpus) for host in hosts), default=0)
        self.largest_card = max(self._budgets.gpus, default=0)
        self._first_card = min((host.gpus[0].total for host in hosts if host.gpus), default=0)
        # This is one slot's RAM on the node that has least for each.
        self.slot_share = min((h.capacity.memory / h.capacity.slots for h in hosts), default=0.0)

    def unmet(self, request: Request) -> str | None:
        """Returns what a test needs that the machines do not have, however idle they are."""
        needs, may_span = request.needs, self._may_span(request)
        wanted = (needs.gpus or bool(needs.gpu_memory)) * request.ranks
        memory = (needs.memory or 0) * request.ranks
        shape = Shape(request.ranks, gpus=wanted, may_span=may_span)
        gpu_memory = 0 if needs.gpu_memory == "all" else needs.gpu_memory or 0
        on_gpus = Demand(shape, 0, gpu_memory, any_kind_of_gpu=True)
        nodes = [self._limits.total()] if may_span else self._limits.capacities
        where = "" if may_span or not self._is_cluster else " on one node"
        if not self._limits.layout(Demand(shape)):
            most = max((len(node.gpus) for node in nodes), default=0)
            has_partitions = most >= wanted and any(gpu.partition for gpu in self._gpus)
            why = ", but MIG instances cannot work together" if has_partitions else ""
            return f"needs {counted(wanted, 'GPU')}{where}; {most} visible{why}"
        if gpu_memory and not self._limits.layout(on_gpus):
            sizes = ", ".join(format_size(size) for size in self._limits.gpus[:16])
            size = format_size(gpu_memory)
            return f"needs {counted(wanted, 'GPU')} of {size}{where}; found {sizes}"
        if not self._limits.layout(on_gpus._replace(memory=memory)):
            limit = max(node.memory for node in nodes)
            if memory > limit:
                return (
                    f"needs {format_size(memory)} of RAM{where}; the limit is {format_size(limit)}"
                )
            size = format_size(needs.memory or 0)
            return f"needs {size} of RAM for each rank; too few nodes that suit it have that"
        return None

    def _may_span(self, request: Request) -> bool:
        cluster = self._settings.cluster
        if not cluster or request.ranks == 1 or backends.entry(request.backend).uses_mpiexec:
            return False
        return cluster.is_shared or not request.shares_files

    def round_memory(self, size: int) -> int:
        """Round up coarsely below one slot's share of the budget, and finely above it."""
        share = self.slot_share
        if size <= share / 16:
            return 0
        steps_per_doubling = 1 if size <= share else 8
        steps = math.ceil(math.log2(size / share) * steps_per_doubling)
        return int(share * 2 ** (steps / steps_per_doubling))

    def round_gpu_memory(self, size: int) -> int:
        step = self.largest_card // _GPU_SIZE_STEPS or 1
        return math.ceil(size * _MARGIN / step) * step

    def demand(self, request: Request, learned: Learned) -> Demand:
        needs, gpus, may_span = request.needs, self._gpus, self._may_span(request)
        # A process sees only one MIG instance, whatever it is shown.
        shared_view = self._settings.sees_all_gpus and not any(gpu.partition for gpu in gpus)
        sees_others = needs.gpus is None and shared_view and self.most_gpus > 1
        peaks, own_ranks = learned.gpu_peaks, min(learned.own_ranks, self.most_gpus)
        elsewhere = None if sees_others and peaks is None else 0
        if needs.gpus is not None:
            count = needs.gpus * request.ranks
        elif sees_others and peaks:
            count, elsewhere = _divide(peaks, self.most_gpus, min(own_ranks, len(peaks)))
            may_span &= len(peaks) < 2  # The test has chosen among one machine's GPUs for itself.
        else:
            count = own_ranks if sees_others and peaks is None else min(self.most_gpus, 1)
        size = None if peaks is None else max(peaks, default=0)
        if needs.gpu_memory == "all":  # This passes over cards that are small or partly taken.
            size = max(size or 0, int(self._first_card * ABOUT_AS_LARGE))
        elif needs.gpu_memory is not None:
            size = needs.gpu_memory
        memory = learned.memory if needs.memory is None else needs.memory * request.ranks
        if any(gpu.shares_host_memory for gpu in gpus):
            memory += min(size or 0, self.largest_card) * count
        shape = Shape(
            request.ranks, request.backend, needs.cpus, count, sees_others, needs.exclusive,
            may_span=may_span,
        )  # fmt: skip
        processes = 1 if needs.cpus else max(learned.processes, learned.own_ranks)
        # A test that declares several GPUs, or has ranks on them, may well start NCCL for itself.
        may_start_nccl = bool(needs.gpus) or own_ranks > 1
        demand = Demand(
            shape,
            memory,
            size if count else 0,
            needs.locks | learned.locks,
            gpu_elsewhere=elsewhere,
            whole_gpus=needs.gpu_memory == "all",
            has_collectives=may_start_nccl and count > 1 and request.backend != "gloo",
            # With every slot it runs alone, and still in a worker that other tests can use.
            processes=self._most_slots
            if learned.has_collided
            else min(processes, self._most_slots),
        )
        if isinstance(needs.gpu_memory, int) and not self._limits.layout(demand._replace(memory=0)):
            demand = demand._replace(any_kind_of_gpu=True)  # Only another kind is large enough.
        return self.fit(demand) or demand

    def fit(self, demand: Demand) -> Demand | None:
        """Cut sizes down to the most that there is. Returns None if there are too few GPUs."""
        budgets, ranks = self._budgets, demand.shape.ranks if demand.shape.may_span else 1
        if demand.cut_from:
            demand = demand._replace(gpu_memory=demand.cut_from, cut_from=0)
        if budgets.layout(demand):
            return demand
        sizes: list[int | None] = [demand.gpu_memory]
        sizes += sorted({size for size in budgets.gpus if size < (sizes[0] or 0)}, reverse=True)
        amounts = {node.memory * count for node in budgets.capacities for count in range(ranks + 1)}
        less = sorted((amount for amount in amounts if amount < demand.memory), reverse=True)
        options = (
            demand._replace(gpu_memory=size, memory=memory)
            for size in sizes
            if budgets.layout(demand._replace(gpu_memory=size, memory=0))
            for memory in (demand.memory, *less)
        )
        fitted = next(filter(budgets.layout, options), None)
        if fitted and fitted.gpu_memory != demand.gpu_memory:  # Some of its cards may be larger.
            return fitted._replace(cut_from=demand.gpu_memory or 0)
        return fitted


def _divide(peaks: tuple[int, ...], gpus: int, least: int) -> tuple[int, int]:
    """Returns how many GPUs to lease at the highest peak, and what to charge on each other one.

    JAX, for one, opens a context on every GPU and computes on the first. Any division covers the
    peaks, so this is the one that sets the least memory aside.
    """
    padded = [*peaks, *[0] * gpus]
    count = min(range(least, gpus + 1), key=lambda n: n * peaks[0] + (gpus - n) * padded[n])
    return count, padded[count]

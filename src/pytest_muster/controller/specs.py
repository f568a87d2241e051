"""Turns a lease into what its processes are told: identity, threads and devices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pytest_muster.compat import xdist
from pytest_muster.config.settings import LEASED_GPUS, LEASED_MEMORY
from pytest_muster.controller.identities import Identities
from pytest_muster.controller.plan import Plan
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.frameworks.backends.base import NodeRanks
from pytest_muster.frameworks.threads import LEASED_CPUS
from pytest_muster.node.host import Host
from pytest_muster.node.transport import Transport
from pytest_muster.protocol.spec import StartRecipe, WorkerSpec
from pytest_muster.scheduling.ledger import slots_for
from pytest_muster.scheduling.model import Demand, Shape, StartGang
from pytest_muster.scheduling.nodes import portion
from pytest_muster.startup.last_start import EarlyWorker


def early_spec(worker: EarlyWorker, identities: Identities, slots: int) -> WorkerSpec:
    identity = identities.for_early_worker(worker.worker_index, slots)
    return WorkerSpec(
        mode="preload", worker_index=worker.worker_index, ranks=1, site=NodeRanks(range(1)),
        backend="", run_id=identities.run_id, environment=worker.variables | identity.variables,
        resized_threads=worker.resized_threads, workerinputs=[identity.xdist_nodes[0].workerinput],
        base_temp=identity.base_temp, shared_temp=None, gpus_per_rank=0, visible_gpus=(),
        learns=False, is_early=True,
    )  # fmt: skip


class LoadedSuite(NamedTuple):
    """What loading the suite in the controller has shown."""

    thread_variables: list[str]  # muster has set these, and so may change them.
    libraries_came_first: bool = False  # They were imported before those variables were set.
    random_state: object = None  # of the `random` module, if the suite has seeded it
    inert_files: Sequence[str] = ()


class SpecBuilder:
    def __init__(
        self,
        transport: Transport,
        plan: Plan,
        policy: StartPolicy,
        identities: Identities,
        suite: LoadedSuite,
    ) -> None:
        self._settings = plan.settings
        self._hosts = transport.hosts
        self._shared_temp = transport.shared_temp
        self._plan = plan
        self._policy = policy
        self._identities = identities
        self._suite = suite

    def build(
        self, start: StartGang, recipe: StartRecipe
    ) -> tuple[list[WorkerSpec], list[xdist.NodeStub]]:
        """Returns a spec for each of a gang's nodes, and an xdist stub for each rank."""
        shape, policy = start.demand.shape, self._policy
        slots = sum(host.capacity.slots for host in self._hosts)
        variables, xdist_nodes, base_temp = self._identities.next(
            start.worker_index, slots, shape.ranks
        )
        suite = policy.suite_environment
        common = {key: value for key, value in suite.items() if key.startswith("MUSTER_")}
        files = None if recipe.mode == "fork" else self._plan.files_to_collect(start)

        specs = []
        for placement, site in zip(start.placements, self._sites(start), strict=True):
            host, demand = self._hosts[placement.node], portion(start.demand, placement.ranks)
            cpus = self._cpus(demand.shape, host)
            budget, resized = self._threads(cpus)
            leased = [host.gpus[device].uuid for device in placement.devices]
            others = [gpu.uuid for gpu in host.gpus if gpu.uuid not in leased]
            environment = common | variables | budget | {LEASED_CPUS: str(cpus)}
            environment[LEASED_MEMORY] = str(_memory(demand, host))
            if host.gpus:
                environment[LEASED_GPUS] = ",".join(leased)
            spec = WorkerSpec(
                mode=recipe.mode,
                worker_index=start.worker_index,
                ranks=shape.ranks,
                site=site,
                backend=shape.backend,
                run_id=self._identities.run_id,
                environment=environment,
                resized_threads=resized,
                workerinputs=[stub.workerinput for stub in xdist_nodes],
                base_temp=base_temp,
                shared_temp=self._shared_temp and self._shared_temp / str(start.gang),
                gpus_per_rank=shape.gpus // shape.ranks,
                visible_gpus=(*leased, *(others if shape.sees_other_gpus else ())),
                learns=policy.learned_imports is not None,
                excluded_modules=policy.libraries.excluded(for_ranks=bool(shape.backend)),
                files=files,
                inert_files=self._suite.inert_files if files else (),
                earlier_results=dict(self._plan.results_depended_on),
                random_state=self._suite.random_state,
            )
            specs.append(spec)
        return specs, xdist_nodes

    def _sites(self, start: StartGang) -> list[NodeRanks]:
        ends = list(itertools.accumulate((each.ranks for each in start.placements), initial=0))
        if len(start.placements) == 1:
            return [NodeRanks(range(ends[1]))]
        addresses = [self._hosts[placement.node].address for placement in start.placements]
        return [
            NodeRanks(range(*ranks), index, len(addresses), addresses[index], addresses[0])
            for index, ranks in enumerate(itertools.pairwise(ends))
        ]

    def _cpus(self, shape: Shape, host: Host) -> int:
        if shape.cpus:
            return shape.cpus
        if shape.exclusive and not shape.retry:
            return max(1, host.cores // shape.ranks)
        return self._settings.threads

    def _threads(self, cpus: int) -> tuple[dict[str, str], list[str]]:
        """Returns the thread variables, and those that libraries have read with another value."""
        suite, usual = self._policy.suite_environment, str(self._settings.threads)
        # A conftest file's own value wins, like the user's.
        ours = [name for name in self._suite.thread_variables if suite.get(name, usual) == usual]
        count = str(cpus)
        chosen = suite.get("OMP_NUM_THREADS", "")
        if (
            "OMP_NUM_THREADS" in self._suite.thread_variables
            and chosen.isdigit()
            and chosen != usual
        ):
            count, ours = chosen, [*ours, "OMP_NUM_THREADS"]
        is_stale = count != usual or self._suite.libraries_came_first
        return dict.fromkeys(ours, count), ours if is_stale else []


def _memory(demand: Demand, host: Host) -> int:
    capacity = host.capacity
    return demand.memory or capacity.memory * slots_for(demand, capacity) // capacity.slots

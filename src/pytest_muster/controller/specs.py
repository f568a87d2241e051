"""Turns a lease into what its workers are told: the command, their names, threads and devices."""

from __future__ import annotations

import itertools
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_muster.children.records import ChildSettings
from pytest_muster.compat import coverage, cpython, pytest_internals, xdist
from pytest_muster.compat.plugin_objects import PluginObjects
from pytest_muster.config.ids import bare_id
from pytest_muster.config.settings import LEASED_GPUS, LEASED_MEMORY
from pytest_muster.controller.plan import Plan
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.frameworks.backends.base import NodeRanks
from pytest_muster.frameworks.threads import LEASED_CPUS
from pytest_muster.node.host import Host
from pytest_muster.node.transport import Transport
from pytest_muster.protocol.spec import Invocation, StartRecipe, WorkerSpec
from pytest_muster.scheduling.ledger import slots_for
from pytest_muster.scheduling.model import Demand, Shape, StartGang
from pytest_muster.scheduling.nodes import portion
from pytest_muster.startup.last_start import EarlyWorker
from pytest_muster.worker import matching

HINT_FOR_OBJECTS = "pass the name of a module to pytest.main, or move the plugin to a conftest file"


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
        children: Callable[[], ChildSettings] = ChildSettings,
    ) -> None:
        self._children = children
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
                expected_imports=_expected_imports(policy, recipe),
                excluded_modules=policy.libraries.excluded(for_ranks=bool(shape.backend)),
                files=files,
                inert_files=self._suite.inert_files if files else (),
                earlier_results=dict(self._plan.results_depended_on),
                children=self._children(),
                project=frozenset(policy.libraries.project),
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


def _expected_imports(policy: StartPolicy, recipe: StartRecipe) -> dict[int, list[str]]:
    ahead = {each.module for each in recipe.learned.imports} if recipe.learned else set()
    expected = (policy.learned_imports and policy.learned_imports.expected) or {}
    return {test: [name for name in names if name in ahead] for test, names in expected.items()}


def _memory(demand: Demand, host: Host) -> int:
    capacity = host.capacity
    return demand.memory or capacity.memory * slots_for(demand, capacity) // capacity.slots


class Identity(NamedTuple):
    variables: dict[str, str]
    xdist_nodes: list[xdist.NodeStub]  # one for each rank
    base_temp: Path | None


class Identities:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._outer = getattr(config, "workerinput", None)  # of the xdist worker that we are in
        self.run_id = self._outer["testrunuid"] if self._outer else uuid.uuid4().hex
        self._generations: Counter[str] = Counter()
        self._early: dict[int, xdist.NodeStub] = {}

    def for_early_worker(self, worker_index: int, slots: int) -> Identity:
        identity = self.next(worker_index, slots, 1)
        self._early[worker_index] = identity.xdist_nodes[0]
        return identity

    def next(self, worker_index: int, slots: int, ranks: int) -> Identity:
        # Plugins hear of an early worker once, and it keeps what they have sent it.
        xdist_nodes = [self._early.pop(worker_index)] if worker_index in self._early else []
        if self._outer:  # These are numbers that no xdist worker has.
            outer = self._outer["workercount"]
            worker_index, slots = (
                int(self._outer["workerid"][2:]) + outer * (worker_index + 1),
                outer * (slots + 1),
            )
        name = f"gw{worker_index}"
        xdist_nodes += [
            xdist.NodeStub(self._config, name, slots, self.run_id)
            for _ in range(len(xdist_nodes), ranks)
        ]
        variables = dict(zip(xdist.IDENTITY, (name, str(slots), self.run_id), strict=True))
        return Identity(variables, xdist_nodes, self._new_base_temp(name))

    def _new_base_temp(self, name: str) -> Path | None:
        # The folder is new each time, as a fixture may make a name there that must not exist yet.
        self._generations[name] += 1
        generation = f"-{self._generations[name]}" if self._generations[name] > 1 else ""
        base = pytest_internals.base_temp(self._config)
        return base and base / f"popen-{name}{generation}"


def invocation_before_collection(config: pytest.Config, objects: PluginObjects) -> Invocation:
    plugins = [f"-p{name}" for name in objects.names]
    main = cpython.namespace(sys.modules["__main__"])
    file, name = main.get("__file__"), getattr(main.get("__spec__"), "name", None)
    return Invocation(
        arguments=[*plugins, *map(str, config.invocation_params.args)],
        argv=sys.argv,
        main=(file, name) if file else (pytest.__file__, "pytest.__main__"),
        coverage=coverage.settings_of_coverage_run(config),
        tests=[],
        deselected=[],
        parameters=[],
        environment={},
        is_partial=bool(objects.stay_here),  # One of them may have dropped tests without a word.
    )


def invocation_after_collection(
    session: pytest.Session,
    objects: PluginObjects,
    deselected: Sequence[pytest.Item],
    environment: dict[str, str],
) -> Invocation:
    return invocation_before_collection(session.config, objects)._replace(
        tests=list(map(bare_id, session.items)),
        deselected=list(map(bare_id, deselected)),
        parameters=matching.describe([*session.items, *deselected]),
        environment=environment,
    )

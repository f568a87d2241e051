"""Starts a template and a worker as a run would, and ends the worker once it has collected."""

from __future__ import annotations

import os

import pytest

from pytest_muster.compat.plugin_objects import PluginObjects
from pytest_muster.controller import specs
from pytest_muster.controller.loading import SuiteLoad
from pytest_muster.controller.specs import Identities, early_spec
from pytest_muster.frameworks.backends.base import variables
from pytest_muster.processes.supervisor import Gone
from pytest_muster.protocol.messages import Loaded, Loading, Reply, StaleModules
from pytest_muster.protocol.spec import WorkerSpec
from pytest_muster.scheduling.model import Shape
from pytest_muster.startup.last_start import EarlyWorker
from pytest_muster.util.clock import monotonic


class WorkerCheck:
    """Owns the workers that show whether a second process can load the suite."""

    def __init__(self, config: pytest.Config, load: SuiteLoad) -> None:
        self._config = config
        self._load = load
        self._identities = Identities(config)
        self._count = 0

    def can_load(self, ranks: int) -> bool:
        """Leave out libraries until a worker, or one of so many ranks, can load the suite."""
        while (outcome := self._attempt(ranks)) is None:
            pass
        return outcome

    def _attempt(self, ranks: int) -> bool | None:
        """None if the attempt must be repeated with other libraries preloaded."""
        policy, shape = self._load.policy, Shape(backend="env" if ranks else "")
        recipe, supervisor = policy.recipe_for(shape), policy.templates.supervisor
        self._count += 1
        folder = supervisor.new_folder(str(self._count))
        spec = self._prepare(ranks, recipe.mode)
        template = policy.templates.get(recipe)
        gang = supervisor.start_workers(template, folder, 1, spec)
        has_loaded, stale, is_gone = False, None, False
        deadline = monotonic() + self._load.seconds_to_start()
        while not is_gone and monotonic() < deadline:
            for _, _, message in supervisor.poll(0.1):
                if isinstance(message, Loading | Loaded):
                    deadline = monotonic() + self._load.seconds_to_load()
                if isinstance(message, Loaded):
                    has_loaded = True
                    gang.channels[0].try_send(Reply(None))
                stale = message if isinstance(message, StaleModules) else stale
                is_gone |= isinstance(message, Gone)
        supervisor.forget(gang)
        if stale:
            policy.avoid_stale(recipe, shape, *stale)
            return None
        if not gang.pids and policy.recover(recipe, policy.templates.fault(template)):
            return None
        return has_loaded

    def _prepare(self, ranks: int, mode: str) -> WorkerSpec:
        config, slots = self._config, self._load.settings.slots
        worker_index = min(1, slots - 1)  # A suite may treat the first worker differently.
        # Without a port, nothing waits for the other ranks.
        of_rank = variables(ranks - 1, ranks, "doctor") | {"MASTER_PORT": ""} if ranks else {}
        spec = early_spec(EarlyWorker(worker_index, of_rank, []), self._identities, slots)
        spec.mode = mode
        early = specs.invocation_before_collection(config, PluginObjects(config))
        no_coverage = ["--no-cov"] if hasattr(config.option, "no_cov") else []
        options = {"log_file": os.devnull, "allure_report_dir": None, "update_snapshots": False}
        early = early._replace(
            arguments=[*no_coverage, *early.arguments], options=tuple(options.items())
        )
        self._load.policy.templates.supervisor.tell_workers(early)
        return spec

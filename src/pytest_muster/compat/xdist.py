"""The traces of pytest-xdist that other plugins and suites look for, with or without it."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_muster.compat import coverage, snapshots

IDENTITY = ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID")


def distribution(config: pytest.Config) -> tuple[int | str | None, str]:
    """Returns the values of `-n` and `--dist`."""
    given = config.known_args_namespace
    count = getattr(given, "numprocesses", None)
    if isinstance(count, int) and getattr(given, "maxprocesses", None):
        count = min(count, given.maxprocesses)
    return count, getattr(given, "dist", "no")


def stand_down(config: pytest.Config) -> None:
    """Keep xdist from starting workers."""
    if hasattr(config.option, "numprocesses"):
        vars(config.option).update(numprocesses=None, dist="no", distload=False, tx=[])


def pose_as_controller(config: pytest.Config) -> None:
    if hasattr(config.option, "dist"):
        config.option.dist = "load"  # With no `--tx`, xdist itself stays idle.


def stop_posing(config: pytest.Config) -> None:
    if hasattr(config.option, "dist"):
        config.option.dist = "no"


def pose_as_worker(config: Any, workerinput: dict[str, Any]) -> None:
    config.workerinput = workerinput
    config.workeroutput = {}
    stand_down(config)


def detach_report_writers(config: pytest.Config) -> None:
    """Unregister what a plugin would not have registered, had it known that this is a worker."""
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__module__.startswith("pytest_html."):
            config.pluginmanager.unregister(plugin)


class NodeStub:
    """Stands in for xdist's view of one worker process, in hooks and on reports."""

    _workerinfocache = ""  # Without it, pytest heads each failure with the platform.

    def __init__(self, config: pytest.Config, name: str, count: int, run_id: str) -> None:
        self.config = config
        host = SimpleNamespace(
            platform=sys.platform, version_info=sys.version_info, executable=sys.executable,
            cwd=str(config.invocation_params.dir), pid=os.getpid(),
        )  # fmt: skip
        spec = SimpleNamespace(id=name, popen=True, chdir=None)
        self.gateway = SimpleNamespace(id=name, spec=spec, _rinfo=lambda: host)
        self.nodemanager = SimpleNamespace(roots=[], testrunuid=run_id)
        self.workerinfo = {
            "id": name, "spec": spec, "version": sys.version, "version_info": sys.version_info,
            "sysplatform": sys.platform, "platform": platform.system(),
            "executable": sys.executable, "cwd": host.cwd,
        }  # fmt: skip
        self.workerinput: dict[str, Any] = {
            "workerid": name, "workercount": count, "testrunuid": run_id, "mainargv": sys.argv,
        }  # fmt: skip
        # These plugins pass their seed on only if xdist is loaded, yet any worker looks for it.
        for seed in vars(config.option).keys() & {"randomly_seed", "random_order_seed"}:
            self.workerinput[seed] = getattr(config.option, seed)
        self.workerinput |= coverage.worker_input(config)
        self.call("pytest_configure_node")

    def announce(self, items: Sequence[pytest.Item]) -> None:
        self.call("pytest_testnodeready")
        if is_implemented(self.config, hook := "pytest_xdist_node_collection_finished"):
            self.call(hook, ids=[item.nodeid for item in items])

    def name_machine(self, name: str) -> None:
        if name:
            self._workerinfocache = f"[{self.gateway.id}] on {name}"

    def ended(self, output: dict[str, Any] | None, error: str | None) -> None:
        if output is not None:
            self.workeroutput = output
        snapshots.worker_ended(self.config, output)
        self.call("pytest_testnodedown", error=error)

    def call(self, hook: str, **arguments: object) -> None:
        call_hook(self.config, hook, node=self, **arguments)


def is_implemented(config: pytest.Config, hook: str) -> bool:
    return hasattr(config.hook, hook) and bool(getattr(config.hook, hook).get_hookimpls())


def suite_configures_nodes(config: pytest.Config) -> bool:
    """Such a hook may send workers what only collection finds out."""
    names = "pytest_configure_node", "pytest_xdist_setupnodes"
    hooks = [getattr(config.hook, name) for name in names if hasattr(config.hook, name)]
    functions = (each.function for hook in hooks for each in hook.get_hookimpls())
    return any("-packages" not in each.__code__.co_filename for each in functions)


def call_hook(config: pytest.Config, name: str, /, **arguments: object) -> None:
    # Without xdist the hook has no specification, but optional implementations can be called.
    if is_implemented(config, name):
        # pytest-cov is looked after in `coverage`. pytest-metadata expects output that only a
        # newly configured worker has, and that on one host equals the controller's.
        apart = [config.pluginmanager.get_plugin(plugin) for plugin in ("_cov", "metadata")]
        apart += [sys.modules.get("pytest_metadata.plugin")]
        hook = config.pluginmanager.subset_hook_caller(name, [each for each in apart if each])
        hook(**arguments)

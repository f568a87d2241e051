"""`ray_cluster`: starts a cluster in processes of its own, and connects this one to it."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import pytest

from pytest_muster.frameworks import ray_head, threads
from pytest_muster.markers import pools
from pytest_muster.markers.requests import Requests
from pytest_muster.processes import python
from pytest_muster.processes.service import Service, ServiceError
from pytest_muster.tools.orchestration.plugin import suite_modules

# Ray reads two of the switches as it is imported, which the suite has often done already.
_CONSTANTS = ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")


@dataclass(frozen=True)
class RayCluster:
    address: str
    port: int


@contextlib.contextmanager
def cluster_for(request: pytest.FixtureRequest) -> Iterator[RayCluster]:
    try:
        import ray
    except ImportError as error:
        _fail(f"ray_cluster needs Ray ({error}); run: pip install 'pytest-muster[ray]'")
    if ray.is_initialized():
        _fail(
            "ray_cluster needs a process that is not connected to Ray, and this one is; "
            "call ray.shutdown() where ray.init() was called, or use ray_cluster there too"
        )
    with contextlib.ExitStack() as stack:
        patch = _apply_switches(stack)
        cpus = _cpus(request)
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = os.environ | threads.shares(os.environ, cpus) | {"PYTHONPATH": path}
        head = Service(
            "Ray", python.command("pytest_muster.frameworks.ray_head", "main"), environment
        )
        try:
            address = head.handshake(cpus)
        except ServiceError as error:
            _fail(str(error))
        stack.callback(head.stop)
        patch.setenv("RAY_ADDRESS", address)  # The test's `ray.init()` and subprocesses read it.
        if request.config.getoption("importmode") == "importlib":
            for module in suite_modules(request.session):
                ray.cloudpickle.register_pickle_by_value(module)
                stack.callback(ray.cloudpickle.unregister_pickle_by_value, module)
        stack.callback(ray.shutdown)
        _connect(ray, address)
        yield RayCluster(address, int(address.rpartition(":")[2]))


def _fail(text: str) -> NoReturn:
    raise pytest.fail.Exception(text, pytrace=False) from None


def _apply_switches(stack: contextlib.ExitStack) -> pytest.MonkeyPatch:
    from ray._private import ray_constants
    from ray._private.authentication_test_utils import reset_auth_token_state

    stack.callback(reset_auth_token_state)
    patch = stack.enter_context(pytest.MonkeyPatch.context())
    for name in ray_head.OF_OTHER_CLUSTERS:
        patch.delenv(name, raising=False)
    for name, value in ray_head.switches().items():
        patch.setenv(name, value)
    for name in _CONSTANTS:
        patch.setattr(ray_constants, name, False)
    reset_auth_token_state()
    return patch


def _cpus(request: pytest.FixtureRequest) -> int:
    """The count is the same without `--muster`, because a test may need several actors at once."""
    if isinstance(test := request.node, pytest.Item):
        declared = Requests(request.config).of(test, list(test.iter_markers())).needs.cpus
        return declared or pools.ray_cpus(request.config)
    return pools.ray_cpus(request.config)


def _connect(ray: Any, address: str) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address)
    finally:
        # With Ray's handler, SIGTERM would only fail the current test, and the run would go on.
        signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)

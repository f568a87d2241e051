"""The process that starts a private Ray cluster, and keeps it until its owner hangs up."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from pytest_muster.processes.service import call_owner

_OBJECT_STORE_BYTES = 512 * 2**20  # Ray would take 30% of RAM; what does not fit goes to disk.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0/",  # Nothing can listen on port 0.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Despite its name, this is what keeps Ray on loopback on Linux.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
OF_OTHER_CLUSTERS = (
    "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_AUTH_TOKEN_PATH", "RAY_OVERRIDE_RESOURCES",
)  # fmt: skip


def switches() -> dict[str, str]:
    """The variables of a private cluster. Its token keeps others out, and us out of theirs."""
    return QUIET | ON_LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def main(folder: str) -> None:
    owner = call_owner(folder)
    owner.send(start(folder, owner.recv()))
    with contextlib.suppress(EOFError):
        owner.recv()


def start(folder: str, cpus: int, **options: object) -> str:
    """Make this process the driver of a new cluster, and return the cluster's address."""
    home = os.path.expanduser("~")
    # Ray asks the clouds' metadata servers where it runs, unless this file is in the home folder.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = folder

    import ray
    from ray._private import services

    # The raylet starts tasks and actors, which need the caches in the real home folder.
    services.start_raylet = _with_home(home, services.start_raylet)
    context = ray.init(
        address="local", num_cpus=cpus, object_store_memory=_OBJECT_STORE_BYTES,
        resources={"TPU": 0},  # Detecting TPUs would ask a metadata server too.
        include_dashboard=False, log_to_driver=False, _temp_dir=folder, **options,
    )  # fmt: skip
    return str(context.address_info["gcs_address"])


def _with_home(home: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> Any:
        with mock.patch.dict(os.environ, HOME=home):
            return function(*args, **kwargs)

    return call

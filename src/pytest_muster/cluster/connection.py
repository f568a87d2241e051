"""Connects the relay to a running Ray cluster, or starts one."""

from __future__ import annotations

import logging
import os
import socket
from pathlib import Path
from typing import Any

from pytest_muster.cluster.ray_protocol import NodeRequest
from pytest_muster.frameworks import ray_head

_TO_ANSWER = 5.0


class UnreachableError(Exception):
    pass


def connect(request: NodeRequest, folder: str) -> None:
    options: dict[str, Any] = {
        "runtime_env": _runtime_env(request, folder),
        "logging_level": logging.ERROR,
    }
    if request.address == "local":
        ray_head.start(folder, request.local_slots, **options)
        return
    address = _running_cluster() if request.address == "auto" else request.address
    host, _, port = address.rpartition(":")
    try:  # Ray would go on trying for minutes.
        socket.create_connection((host.strip("[]"), int(port)), _TO_ANSWER).close()
    except OSError as error:
        raise UnreachableError(f"no Ray cluster answers at {address}: {error}") from None
    import ray

    ray.init(address=address, log_to_driver=False, **options)


def _running_cluster() -> str:
    from ray._private import services

    try:
        return str(services.get_ray_address_from_environment("auto", None))
    except ConnectionError:
        raise UnreachableError(
            "no Ray cluster is running on this machine, and RAY_ADDRESS names none"
        ) from None


def _runtime_env(request: NodeRequest, folder: str) -> dict[str, object]:
    if request.shipped is None:
        return {}
    os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"  # `ray job submit` has a working_dir too.
    tree, own = Path(request.shipped).resolve(), Path(folder).resolve()
    excludes = [".muster", *(f"/{path.parent.name}" for path in tree.glob("*/pyvenv.cfg"))]
    if own.is_relative_to(tree):  # TMPDIR is in the tree, and Ray would pack its own files.
        excludes.append(f"{own.name}/")
    return {"working_dir": request.shipped, "excludes": excludes}

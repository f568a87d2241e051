"""Runtimes that a forked child cannot use once its parent has started them."""

from __future__ import annotations

import sys
from typing import Any

from pytest_muster.machine import cuda

_RUNTIMES = (
    ("CUDA", "torch.cuda", "is_initialized"),
    ("MPI", "mpi4py.MPI", "Is_initialized"),
    ("a JAX backend", "jax._src.xla_bridge", "backends_are_initialized"),
    ("a process group", "torch.distributed", "is_initialized"),
    ("Ray", "ray", "is_initialized"),
)


def started() -> str | None:
    if cuda.driver_started():
        return "CUDA"
    for name, module, function in _RUNTIMES:
        is_started: Any = getattr(sys.modules.get(module), function, None)
        if is_started and is_started() is True:
            return name
    return None

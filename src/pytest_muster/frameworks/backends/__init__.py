"""Back ends: how the ranks of a gang find each other."""

from __future__ import annotations

import importlib
from typing import NamedTuple

from pytest_muster.frameworks.backends.base import Backend, RankContext


class Known(NamedTuple):
    adapter: str  # module and class, in this package
    needs: str | None = None  # the module that must be installed
    install: str = ""


BUILT_IN = {
    "gloo": Known("torch_group.Gloo", "torch", "torch"),
    "nccl": Known("torch_group.Nccl", "torch", "torch"),
    "mpi": Known("mpi.Mpi", "mpi4py", "mpi4py mpich"),
    "jax": Known("jax_cluster.Jax", "jax", "jax"),
    "env": Known("torch_group.Variables"),
}


def create(name: str, place: RankContext) -> Backend:
    if name not in BUILT_IN:
        return Backend(place)
    module, adapter = BUILT_IN[name].adapter.split(".")
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), adapter)(place)
    return backend

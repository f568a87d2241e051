"""Back ends: how the ranks of a gang find each other."""

from __future__ import annotations

import importlib
from typing import NamedTuple

from pytest_muster.frameworks.backends.base import Backend, RankContext


class BackendEntry(NamedTuple):
    adapter: str  # "module.Class", in this package
    needs: str | None = None  # the module that must be installed
    install: str = ""  # what follows `pip install` in the hint


BUILT_IN = {
    "gloo": BackendEntry("torch_group.Gloo", "torch", "torch"),
    "nccl": BackendEntry("torch_group.Nccl", "torch", "torch"),
    "mpi": BackendEntry("mpi.Mpi", "mpi4py", "mpi4py mpich"),
    "jax": BackendEntry("jax_cluster.Jax", "jax", "jax"),
    "env": BackendEntry("torch_group.EnvOnly"),
}


def create(name: str, place: RankContext) -> Backend:
    if name not in BUILT_IN:
        return Backend(place)
    module, adapter = BUILT_IN[name].adapter.split(".")
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), adapter)(place)
    return backend

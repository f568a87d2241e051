"""Back ends: how the ranks of a gang find each other."""

from __future__ import annotations

import importlib
from typing import NamedTuple

from pytest_muster.frameworks.backends.base import Backend, RankContext


class BackendEntry(NamedTuple):
    adapter: str  # "module.Class", in this package
    needs: str | None = None  # the module that must be installed
    install: str = ""  # what follows `pip install` in the hint
    preloads: tuple[str, ...] = ()  # Joining imports these modules, and a template can.
    early_variables: tuple[str, ...] = ()  # prefixes of those that it reads before conftest files
    needs_gpu: bool = False
    uses_mpiexec: bool = False  # Its ranks then stay on one node.


_TORCH = ("torch", "torch.distributed")
BUILT_IN = {
    "gloo": BackendEntry("torch_group.Gloo", "torch", "torch", _TORCH),
    "nccl": BackendEntry("torch_group.Nccl", "torch", "torch", _TORCH, needs_gpu=True),
    "mpi": BackendEntry("mpi.Mpi", "mpi4py", "mpi4py mpich", uses_mpiexec=True),
    "jax": BackendEntry("jax_cluster.Jax", "jax", "jax", early_variables=("JAX_", "XLA_")),
    "env": BackendEntry("torch_group.EnvOnly"),
}


def entry(name: str) -> BackendEntry:
    """A back end that the suite has added gets the defaults."""
    return BUILT_IN.get(name, BackendEntry("base.Backend"))


def create(name: str, place: RankContext) -> Backend:
    module, adapter = entry(name).adapter.split(".")
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), adapter)(place)
    return backend

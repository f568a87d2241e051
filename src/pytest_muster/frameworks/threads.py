"""Thread budgets for OpenMP, BLAS, torch and inductor."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

# The libraries behind these variables all fall back on OMP_NUM_THREADS.
_COMPUTE = (
    "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)  # fmt: skip
_COMPILE = "TORCHINDUCTOR_COMPILE_THREADS"
VARIABLES = (*_COMPUTE, _COMPILE)
LEASED_CPUS = "MUSTER_CPUS"
_OMP_PAUSE_SOFT = 1


def unclaimed(environ: Mapping[str, str]) -> list[str]:
    """The variables that muster may set without overriding the user's choice."""
    names = (_COMPILE,) if "OMP_NUM_THREADS" in environ else VARIABLES
    return [name for name in names if name not in environ]


def shares(environ: Mapping[str, str], processes: int) -> dict[str, str]:
    """The variables that divide a lease's threads among processes. Empty without a lease."""
    lease = environ.get(LEASED_CPUS, "")
    ours = [name for name in VARIABLES if lease.isdecimal() and environ.get(name) == lease]
    return {name: str(max(1, int(lease) // processes)) for name in ours}


def resize_pools(names: list[str]) -> None:
    """Apply these variables to libraries that are loaded already, and have read them."""
    if _COMPILE in names and (inductor := sys.modules.get("torch._inductor.config")):
        setattr(inductor, "compile_threads", _count(_COMPILE))  # noqa: B010
    if "OMP_NUM_THREADS" not in names:
        return
    was_set = "KMP_DUPLICATE_LIB_OK" in os.environ
    import threadpoolctl

    if not was_set:  # threadpoolctl sets this variable as it loads.
        os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
    count = _count("OMP_NUM_THREADS")
    blas_is_ours = {"MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"} <= set(names)
    threadpoolctl.threadpool_limits(count, None if blas_is_ours else "openmp")
    if resize := getattr(sys.modules.get("torch"), "set_num_threads", None):
        resize(count)


def _count(name: str) -> int:
    return int(os.environ[name].split(",")[0])


def pause_openmp() -> None:
    """End OpenMP's idle threads. A forked child would wait for them for ever."""
    import threadpoolctl

    for library in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        if pause := getattr(library.dynlib, "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)

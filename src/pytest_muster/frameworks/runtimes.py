"""Runtimes that a forked child cannot use once its parent has started them."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import weakref
from collections.abc import Callable
from time import sleep
from typing import Any

from pytest_muster.machine import gpus
from pytest_muster.processes import tree
from pytest_muster.util.clock import monotonic

_GPU_RUNTIMES = (
    ("CUDA", "torch.cuda", "is_initialized"),
    ("XPU", "torch.xpu", "is_initialized"),
)
_OTHER_RUNTIMES = (
    ("MPI", "mpi4py.MPI", "Is_initialized"),
    ("a JAX backend", "jax._src.xla_bridge", "backends_are_initialized"),
    ("a process group", "torch.distributed", "is_initialized"),
    ("Ray", "ray", "is_initialized"),
)
_GROUP_THREADS = ("pt_gloo", "pt_nccl")
_TO_ANSWER = 60  # seconds
_TO_SETTLE, _BETWEEN_LOOKS = 2.0, 0.001


def started() -> str | None:
    return _started_gpu() or _first_started(_OTHER_RUNTIMES)


def lost_to_forks() -> str | None:
    """The GPU runtime that a fork of this process could not use. Finding out may take a fork.

    torch refuses a device in forks after calls that leave no other trace, such as counting
    devices on ROCm or XPU. Only a fork can tell.
    """
    if name := _started_gpu():
        return name
    for name, module in torch_devices().items():
        if ask_a_fork(lambda: int(_is_refused(module))):  # noqa: B023
            return name.upper()
    return None


def torch_devices() -> dict[str, Any]:
    """The modules of the devices that the loaded torch was built for, such as `torch.cuda`."""
    if "torch" not in sys.modules:
        return {}
    names = [name for name in list(sys.modules) if name.rpartition(".")[0] == "torch"]
    return {name[6:]: sys.modules[name] for name in names if _is_built_device(name)}


def ask_a_fork(question: Callable[[], int]) -> int | None:
    """Run a function in a silent child. Returns its exit code, or None if there was no child."""

    def answer() -> int:
        for descriptor in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TO_ANSWER)
        return question()

    with contextlib.suppress(OSError):
        return os.waitstatus_to_exitcode(os.waitpid(tree.fork(answer), 0)[1])
    return None


def _started_gpu() -> str | None:
    return "CUDA" if gpus.driver_started() else _first_started(_GPU_RUNTIMES)


def _first_started(runtimes: tuple[tuple[str, str, str], ...]) -> str | None:
    for name, module, function in runtimes:
        is_started: Any = getattr(sys.modules.get(module), function, None)
        if is_started and is_started() is True:
            return name
    return None


def _is_built_device(name: str) -> bool:
    # Only the module's own variables are read, since some of torch's make up any attribute.
    variables = getattr(sys.modules[name], "__dict__", {})
    if "_is_in_bad_fork" not in variables and name != "torch.cuda":
        return False
    backend = sys.modules.get(name.replace(".", ".backends."))
    is_built = variables.get("_is_compiled") or getattr(backend, "is_built", None)
    return is_built is None or is_built() is True


def _is_refused(device: Any) -> bool:
    """On a machine without such a device, a fork loses nothing."""
    is_in_bad_fork = getattr(device, "_is_in_bad_fork", bool)
    return is_in_bad_fork() is True and bool(device.is_available())


def keep_operators_at_exit() -> None:
    """torch takes 30 ms to unregister those it has so far, for the sake of its own destructors."""
    unregister = getattr(sys.modules.get("torch.library"), "_del_library", None)
    for finalizer in list(vars(weakref.finalize)["_registry"].values()):
        finalizer.atexit &= finalizer.func is not unregister


def let_process_groups_settle() -> None:
    """Wait for torch's threads to drop the tensors of the last collective, before Python ends.

    They need the GIL for that, and abort the process if it is too late to have it. In a new
    interpreter, slow exit handlers that a fork skips usually give them the time.
    """
    deadline, quiet_looks = monotonic() + _TO_SETTLE, 0
    # A look lets go of the GIL, so a thread that waits for it does not pass for idle. A second
    # look finds the thread that was next in line.
    while quiet_looks < 2 and monotonic() < deadline:
        if all(state == "S" for name, state in tree.threads() if name.startswith(_GROUP_THREADS)):
            quiet_looks += 1
        else:
            quiet_looks = 0
            sleep(_BETWEEN_LOOKS)

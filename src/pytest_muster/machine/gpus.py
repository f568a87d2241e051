"""GPUs as the rest of the package sees them, whoever makes them.

To add a vendor:

1. Implement `Driver` in a new module of this package, as `nvidia.py` does.
2. Return it from `open_driver`, and import the module only once its library is found.
3. Search the package for CUDA_VISIBLE_DEVICES, and treat the vendor's variable in the same way.

That is enough to lease GPUs and measure their memory. The checks for a started or broken device
inside a worker are separate: see `cuda.py`, and `torch_cuda.py` and `failures.py` in `frameworks`.
"""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Gpu:
    """One device that can be leased. Sizes are in bytes."""

    uuid: str
    index: int  # The card's number in the vendor's tools. Partitions share it, so key on `uuid`.
    model: str
    total: int
    free: int  # what other programs had left free at discovery
    capability: tuple[int, int] | None = None
    exclusive: bool = False  # Only one process at a time can have a context on it.
    shares_host_memory: bool = False  # `total` and `free` are then the host's RAM.
    partition: bool = False  # a slice of a card, such as a MIG instance


class GpuError(Exception):
    """A driver is installed but does not work."""


class Driver(Protocol):
    """A view of the GPUs that never starts one, so that the process stays safe to fork.

    It keeps working in a forked child. Queries raise `GpuError` when the driver fails.
    """

    gpus: list[Gpu]  # the GPUs that the caller's environment allows, in the caller's order

    def free(self, gpu: Gpu) -> int:
        """Bytes that nobody holds now."""

    def usage(self, gpu: Gpu) -> dict[int, int | None] | None:
        """Bytes held by each process id. None, for one process or for all, means unknown.

        In a container the ids may be the host's, so an absent process may still hold memory.
        """

    def visibility(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """Environment variables that show a process exactly these GPUs, in this order."""

    def close(self) -> None:
        """Let go of the driver. It is harmless to do so twice."""


def open_driver(environ: Mapping[str, str]) -> Driver | None:
    """The machine's GPU driver, or None when there is none or the caller has hidden every GPU."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return None
    try:
        # The library is tried first, because importing pynvml would slow every CPU-only run.
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    from pytest_muster.machine.nvidia import open_nvidia

    return open_nvidia(visible)

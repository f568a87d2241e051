"""What an exception says about the process that raised it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

# After these errors, only a new process can use the GPU.
_STICKY = re.compile(
    "an illegal memory access was encountered|the launch timed out and was terminated"
    "|device-side assert triggered|hardware stack error|an illegal instruction was encountered"
    "|misaligned address|operation not supported on global/shared address space"
    "|invalid program counter|unspecified launch failure|uncorrectable (ECC|NVLink) error"
    "|CUDA_ERROR_(ILLEGAL_|LAUNCH_FAILED|LAUNCH_TIMEOUT|ASSERT|MISALIGNED|HARDWARE_STACK|INVALID_PC"
    "|INVALID_ADDRESS_SPACE|ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE|CONTAINED|EXTERNAL_DEVICE)"
)
_OUT_OF_GPU_MEMORY = re.compile(
    r"(CUDA|HIP)( error:|\]:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    "|Out of memory allocating|RESOURCE_EXHAUSTED: .*(Out of memory|allocat)|OOM when allocating"
    "|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|Cuda failure.*out of memory"
    r"|device\(s\) is/are busy or unavailable"
)
_OUT_OF_RAM = re.compile("DefaultCPUAllocator: (can't allocate|not enough)|Cannot allocate memory")
_BYTES_REQUESTED = re.compile(r"(?<=tried to allocate )\d+(?= bytes)")
# A rank gets these errors when another has died or left.
_SECONDARY = re.compile(
    "Connection (reset|closed) by peer|Broken pipe|remote process exited|[Ss]ocket closed"
    "|Failed to recv, got 0 bytes|Connection was likely closed"
)


def chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], {id(error)}
    for each in pending:
        yield each
        members = getattr(each, "exceptions", ()) if "Group" in type(each).__name__ else ()
        for linked in each.__cause__, each.__context__, *members:
            if isinstance(linked, BaseException) and id(linked) not in seen:
                seen.add(id(linked))
                pending.append(linked)


def _find(pattern: re.Pattern[str], error: BaseException) -> str | None:
    for each in chain(error):
        # The arguments are searched, because str() would run the suite's code.
        for text in each.args:
            if isinstance(text, str) and (match := pattern.search(text)):
                return match.group()
    return None


def sticky_error(error: BaseException) -> str | None:
    return _find(_STICKY, error)


def is_out_of_gpu_memory(error: BaseException) -> bool:
    return bool(_find(_OUT_OF_GPU_MEMORY, error))


def is_out_of_ram(error: BaseException) -> bool:
    return any(isinstance(each, MemoryError) for each in chain(error)) or bool(
        _find(_OUT_OF_RAM, error)
    )


def bytes_requested(error: BaseException) -> int:
    """Returns the size of the allocation that failed, where torch or NumPy gives it, or else 0."""
    for each in chain(error):
        if type(each).__name__ in ("_ArrayMemoryError", "MemoryError") and hasattr(each, "dtype"):
            array: Any = each
            return int(array.dtype.itemsize * math.prod(array.shape))
    return int(_find(_BYTES_REQUESTED, error) or 0)


def is_secondary(error: BaseException) -> bool:
    return bool(_find(_SECONDARY, error))


def looks_secondary(text: str) -> bool:
    return bool(_SECONDARY.search(text))

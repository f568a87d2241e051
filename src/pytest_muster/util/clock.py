"""The clock for time limits. A suite's tests cannot freeze it, and it stands still under Ctrl-Z."""

import functools
import mmap
import struct
import time

_SECONDS = struct.Struct("d")
# All processes on a host read the same time from this one.
host_monotonic = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
_paused = memoryview(bytearray(_SECONDS.size)).cast("d")  # the length of all pauses so far


def monotonic() -> float:
    while True:
        paused, now = _paused[0], host_monotonic()
        if paused == _paused[0]:  # Otherwise a pause fell between the two readings.
            return now - paused


def set_back_to(moment: float) -> None:
    """Leave out the time that has passed since then."""
    _paused[0] = host_monotonic() - moment


def record_of_pauses() -> bytes:
    return _paused.tobytes()


def share_pauses(descriptor: int) -> None:
    """Keep the same time as all that map this file, which holds a `record_of_pauses`."""
    global _paused
    _paused = memoryview(mmap.mmap(descriptor, _SECONDS.size)).cast("d")

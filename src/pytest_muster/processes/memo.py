"""Hands values to other processes without putting them in a folder, since they may hold secrets."""

from __future__ import annotations

import os
import pickle
import struct
import tempfile
from typing import Any

_LENGTH = struct.Struct("!Q")


def nameless_file() -> int:
    """Returns the descriptor of a file that is gone with its last holder, and on Linux in RAM."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("muster")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def write(descriptor: int, value: object) -> None:
    """Replace the value. It is appended, because a reader may be busy with the one before."""
    data = pickle.dumps(value)
    rest = memoryview(_LENGTH.pack(len(data)) + data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def read(descriptor: int) -> Any:
    """Returns the last value that has been written in full."""
    size, end, last = os.fstat(descriptor).st_size, 0, (0, 0)
    while (start := end + _LENGTH.size) <= size:
        (length,) = _LENGTH.unpack(os.pread(descriptor, _LENGTH.size, end))
        if (end := start + length) <= size:
            last = length, start
    return pickle.loads(os.pread(descriptor, *last))

"""Counts how often the project's files are opened by anything at all, with Linux's inotify.

A file that was opened more often than the tests' Python code accounts for has another reader.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from collections import Counter
from collections.abc import Iterable

# Closes are asked for only because the kernel merges equal events that follow each other.
_OPEN, _CLOSE, _OVERFLOW = 0x20, 0x18, 0x4000
_HEADER = struct.Struct("iIII")


class OpenCounter:
    """Owns the watches, and the counts so far."""

    def __init__(self, folders: Iterable[str]) -> None:
        self._libc = libc = ctypes.CDLL(None)
        self._counts: Counter[tuple[int, bytes]] = Counter()
        self._folders: dict[int, str] = {}
        self._descriptor = -1
        with contextlib.suppress(AttributeError):
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            for folder in folders:
                watch = libc.inotify_add_watch(
                    self._descriptor, os.fsencode(folder), _OPEN | _CLOSE
                )
                self._folders[watch] = folder
        self._is_whole = self._descriptor >= 0 and -1 not in self._folders

    def read(self, *, counts: bool = True) -> None:
        """Call this often, as the kernel keeps only so many events."""
        with contextlib.suppress(OSError):
            while events := os.read(self._descriptor, 1 << 16):
                start = 0
                while start < len(events):
                    watch, mask, _, size = _HEADER.unpack_from(events, start)
                    start += _HEADER.size + size
                    self._is_whole &= not mask & _OVERFLOW
                    if mask & _OPEN and counts:
                        self._counts[watch, events[start - size : start]] += 1

    def stop(self) -> dict[str, int] | None:
        """Returns the counts, or None if some are missing."""
        self.read()
        for watch in self._folders:
            self._libc.inotify_rm_watch(self._descriptor, watch)
        if not self._is_whole:
            return None
        return {
            os.path.join(self._folders[watch], os.fsdecode(name.rstrip(b"\0"))): count
            for (watch, name), count in self._counts.items()
        }

    def close(self) -> None:
        """This waits for the kernel to free the watches, unless `stop` was called a while ago."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

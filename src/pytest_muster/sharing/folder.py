"""The folder in which runs meet. The kernel unlocks an entry once its run's processes are gone.

The lock on the folder itself lets one run at a time read the entries, decide, and write its own.
Functions are imported by name, since tests that run in this process may keep mocks in their place.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from fcntl import flock
from os import close, fchmod, fstat, geteuid, listdir, pwrite, read, unlink, urandom
from os import open as open_descriptor
from pathlib import Path
from time import sleep

import psutil

from pytest_muster.sharing import entries
from pytest_muster.sharing.entries import RunEntry
from pytest_muster.sharing.place import Place
from pytest_muster.util.clock import host_monotonic

_FORMAT = 1
_LARGEST_ENTRY = 1 << 20
_RETRY_AFTER = 0.0005
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def _this_boot() -> str:
    """Containers on one host have the same boot id. Hosts that mount one folder do not."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


class SharedFolder:
    """Owns this run's entry. Every method may raise OSError if the folder is unusable."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.own: int | None = None  # The entry lives for as long as any copy of this is open.
        self._prefix = f"muster{_FORMAT}-{_this_boot()}-"
        self._own_name = ""
        self._own_size = 0
        self._folder: int | None = None  # while it is open
        self._decoded: dict[str, tuple[bytes, RunEntry | None]] = {}
        os.register_at_fork(after_in_child=self._close_descriptors)

    @contextlib.contextmanager
    def locked(self, patience: float) -> Iterator[bool]:
        """Open the folder, and yield whether its lock was had within so many seconds."""
        self._folder = folder = self._open()
        try:
            yield _lock(folder, patience)
        finally:
            self._folder = None
            close(folder)

    def _open(self) -> int:
        """It is opened for each use, since a test or a cleaner of /tmp may have removed it."""
        path, is_private = self.place
        flags = os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW if is_private else 0)
        try:
            folder = open_descriptor(path, flags)
        except FileNotFoundError:
            os.makedirs(path, 0o700 if is_private else 0o777, exist_ok=True)
            folder = open_descriptor(path, flags)
        status = fstat(folder)
        if is_private and (status.st_uid != geteuid() or status.st_mode & 0o022):
            close(folder)
            raise PermissionError(errno.EPERM, "another user owns it, or may write to it")
        return folder

    def read(self) -> dict[str, RunEntry]:
        """Returns the living entries of other runs, by name."""
        names = [name for name in listdir(self._folder) if name.startswith(self._prefix)]
        if self.own is not None and self._own_name not in names:
            close(self.own)
            self.own = None
        found, known, self._decoded = {}, self._decoded, {}
        for name in sorted(names):
            if name != self._own_name and (file := self._read_if_alive(name)):
                is_known = name in known and known[name][0] == file[0]
                entry = known[name][1] if is_known else entries.decode(*file)
                self._decoded[name] = file[0], entry
                if entry:
                    found[name] = entry.as_of(host_monotonic())
        return found

    def _read_if_alive(self, name: str) -> tuple[bytes, int] | None:
        try:
            file = open_descriptor(name, _READING, dir_fd=self._folder)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise  # To overlook a run would be to take what it holds.
            return None
        try:
            status = fstat(file)
            if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_ENTRY:
                return None
            if not _try_lock(file, fcntl.LOCK_SH):
                return read(file, status.st_size), status.st_uid
            if status.st_uid == geteuid():
                with contextlib.suppress(OSError):
                    unlink(name, dir_fd=self._folder)
            return None
        finally:
            close(file)

    def write(self, entry: RunEntry) -> None:
        """Call this only with the folder's lock, so that nobody reads half of it."""
        if self.own is None:
            self._own_name, self._own_size = self._prefix + urandom(8).hex(), 0
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            self.own = open_descriptor(self._own_name, flags, 0o600, dir_fd=self._folder)
            flock(self.own, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not self.place.is_private:
                fchmod(self.own, 0o644)
        data = entries.encode(entry).ljust(self._own_size)
        self._own_size = len(data)
        if pwrite(self.own, data, 0) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def leave(self) -> None:
        if self.own is not None:
            with contextlib.suppress(OSError):
                unlink(self.place.path / self._own_name)
            close(self.own)
            self.own = None

    def _close_descriptors(self) -> None:
        """A fork that outlived the run would keep its locks."""
        for descriptor in self.own, self._folder:
            if descriptor is not None:
                close(descriptor)
        self.own = self._folder = None


def is_inside_one_of(names: set[str]) -> bool:
    """Whether one of these runs is in this process or above it, whatever the variables say."""
    for ancestor in [psutil.Process(), *psutil.Process().parents()] if names else ():
        with contextlib.suppress(psutil.Error, OSError):
            if any(os.path.basename(file.path) in names for file in ancestor.open_files()):
                return True
    return False


def _lock(folder: int, patience: float) -> bool:
    deadline = host_monotonic() + patience
    while not _try_lock(folder, fcntl.LOCK_EX):
        if host_monotonic() >= deadline:
            return False
        sleep(_RETRY_AFTER)
    return True


def _try_lock(file: int, kind: int) -> bool:
    try:
        flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

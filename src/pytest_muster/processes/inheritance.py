"""What a process hands down to those that it starts, apart from variables and descriptors.

The client of `muster test` imports this, so it imports nothing that Python does not start with.
"""

import os

_FIELDS = (
    b"Umask", b"Uid", b"Gid", b"Groups", b"SigBlk", b"SigIgn", b"Cap", b"NoNewPrivs", b"Seccomp",
    b"Cpus_allowed", b"Mems_allowed",
)  # fmt: skip


def inheritance() -> list[object]:
    """Returns the user, limits, signals, cores, cgroup and namespaces of the calling thread."""
    ours = "/proc/thread-self"
    status = [line for line in _read(f"{ours}/status").splitlines() if line.startswith(_FIELDS)]
    namespaces = sorted(os.readlink(f"{ours}/ns/{name}") for name in os.listdir(f"{ours}/ns"))
    limits, cgroup = _read("/proc/self/limits"), _read("/proc/self/cgroup")
    return [status, namespaces, limits, cgroup, os.nice(0), os.stat("/").st_ino]


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()

"""Lists what a process holds: threads, child processes, descriptors and process groups."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Container
from os import fstat, getpid, listdir, readlink  # A test may patch `os`.
from threading import enumerate as live_threads
from typing import Any, NamedTuple

from pytest_muster.hygiene.observers import loaded
from pytest_muster.processes import tree

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
# These pools and helpers start at their first use, and last as long as the process.
_LASTING = {
    "thread": r"muster-|pytest_timeout |InductorSubproc|subproc_worker_timer|pydevd\.",
    "process": r".*(torch[./]_inductor[./]compile_worker|torch_shm_manager"
    r"|multiprocessing\.(resource_tracker|forkserver))",
    "descriptor": r"/dev/shm/pym-",  # the heap of multiprocessing's shared values
}
_LASTING_THREADS = ("TMonitor", "_DummyThread")  # tqdm's monitor, and any native thread
_LASTING_TARGETS = ("torch._inductor.", "pytest_muster.")

# A resource is a kind and an identity. Plain tuples are quicker to make than named ones.
Resource = tuple[str, Any]


class Description(NamedTuple):
    name: str  # what patterns are matched against
    text: str
    is_lasting: bool = False
    is_connection: bool = False


def held() -> set[Resource]:
    found: set[Resource] = {("thread", thread) for thread in live_threads()}
    with contextlib.suppress(OSError):
        for descriptor in map(int, listdir(_DESCRIPTORS)):
            try:
                status = fstat(descriptor)
            except OSError:  # This descriptor listed the folder, and is closed by now.
                continue
            if descriptor > 2:  # Numbers are reused, so the file is part of the identity.
                found.add(("descriptor", (descriptor, status.st_ino, status.st_mode >> 12)))
    if _may_have_children():
        found.update(("process", pid) for pid in tree.children(getpid()))
    if c10d := loaded("torch.distributed.distributed_c10d", having="_world"):
        # Only the id is kept, as a reference would keep a destroyed group's connections open.
        groups = c10d._world.pg_names.items()
        found.update(("process group", (name, id(group))) for group, name in groups)
    return found


def thread_pools_in(value: object) -> list[Container[Any]]:
    """Returns the live set of threads of each executor that `value` is, or has as an attribute."""
    module = loaded("concurrent.futures.thread", having="ThreadPoolExecutor")
    if not module:
        return []
    # Neither `isinstance` nor `vars` will do, since a proxy answers them with the user's code.
    try:
        attributes = list(object.__getattribute__(value, "__dict__").values())
    except (AttributeError, TypeError):
        attributes = []
    pools = (x for x in (value, *attributes) if module.ThreadPoolExecutor in type(x).__mro__)
    return [getattr(pool, "_threads", ()) for pool in pools]


def _may_have_children() -> bool:
    """This is far quicker than listing the children, and it reaps none."""
    try:
        if hasattr(os, "waitid"):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def describe(resource: Resource) -> Description | None:
    """Returns None for a resource that has ended, or that can only belong to a driver."""
    kind, identity = resource
    found = _DESCRIBERS[kind](identity)
    if found and kind in _LASTING and re.match(_LASTING[kind], found.name, re.DOTALL):
        return found._replace(is_lasting=True)
    return found


def _thread(thread: threading.Thread) -> Description:
    module = str(getattr(getattr(thread, "_target", None), "__module__", ""))
    is_lasting = type(thread).__name__ in _LASTING_THREADS or module.startswith(_LASTING_TARGETS)
    return Description(thread.name, f"thread {thread.name!r}", is_lasting)


def _process(pid: int) -> Description | None:
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE or tree.is_template(pid):
            return None
        command = " ".join(process.cmdline()) or process.name()
    except psutil.Error:
        return None
    # The arguments are not shown, because they may hold a password.
    program = os.path.basename(command.split(" ", 1)[0])
    return Description(command, f"process {pid} ({program})")


def _descriptor(identity: tuple[int, int, int]) -> Description | None:
    descriptor, _, file_type = identity
    kind = _FILE_TYPES.get(file_type << 12)
    if kind is None:
        return None
    name = kind
    with contextlib.suppress(OSError):
        name = readlink(f"{_DESCRIPTORS}/{descriptor}")
    if name.startswith("anon_inode:"):
        return None
    text = f"descriptor {descriptor} ({name})"
    return Description(name, text, is_connection=kind in ("socket", "pipe"))


_FILE_TYPES = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFSOCK: "socket",
    stat.S_IFIFO: "pipe",
}
_DESCRIBERS: dict[str, Callable[[Any], Description | None]] = {
    "thread": _thread,
    "process": _process,
    "descriptor": _descriptor,
    "process group": lambda group: Description(group[0], f"process group {group[0]!r}"),
}

"""Templates must be a worker's children, but a test that looks for leftovers must not see them."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import sys
from posix import wait, waitpid

from pytest_muster.processes import tree


def conceal_templates() -> None:
    real_os = vars(sys.modules["os"])
    for name, real, ours in ("waitpid", waitpid, _waitpid), ("wait", wait, _wait):
        if real_os[name] is real:  # The running test may have put a mock there.
            real_os[name] = ours
    with contextlib.suppress(Exception):  # Its mocks may break this import, until they are gone.
        _conceal_from_psutil()


def _waitpid(pid: int, options: int, /) -> tuple[int, int]:
    __tracebackhide__ = True
    if pid in (-1, 0) and all(map(tree.is_template, tree.children(os.getpid()))):
        raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))
    return waitpid(pid, options)


def _wait() -> tuple[int, int]:
    return _waitpid(-1, 0)


@functools.cache
def _conceal_from_psutil() -> None:
    import psutil

    parents = vars(psutil)["_ppid_map"]

    def our_parents() -> dict[int, int]:
        found: dict[int, int] = parents()
        return {pid: parent for pid, parent in found.items() if not tree.is_template(pid)}

    vars(psutil)["_ppid_map"] = our_parents

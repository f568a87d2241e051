"""The parent of a service. Once its owner hangs up or dies, nothing of the service is left."""

from __future__ import annotations

import functools
import os
import shutil
from pathlib import Path

from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel, adopt
from pytest_muster.processes.watcher import ChildWatcher


def main(descriptor: str, *command: str) -> None:
    owner = Channel(adopt(int(descriptor)))
    watcher = ChildWatcher(owner)
    litter: list[str] = []
    try:
        program = tree.fork(functools.partial(_become, command, os.getpid()))
        while not owner.ended:
            watcher.wait()
            litter += owner.drain()
            if (code := dict(tree.reap()).get(program)) is not None:
                tree.kill_descendants()
                owner.try_send(code)
    finally:
        tree.kill_descendants()
        shutil.rmtree(command[-1], ignore_errors=True)
        for path in litter:
            Path(path).unlink(missing_ok=True)


def _become(command: tuple[str, ...], guard: int) -> None:
    tree.die_with(guard)
    os.setsid()  # Ray kills its whole process group
    os.execv(command[0], command)

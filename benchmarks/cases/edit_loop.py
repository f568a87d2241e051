"""From saving a file to one test's verdict."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import commands
from benchmarks.cases.ranks import SPAWNED, TRAIN
from benchmarks.harness import Bench, Contender, Figure, ratio

_ONE_PROCESS = """
import torch
import edited

def test_it():
    edited.check()
    assert torch.nn.Linear(8, 4)(torch.ones(8)).shape == (4,)
"""
_MARKED = f"""{TRAIN}
import edited

@pytest.mark.ranks(2)
def test_it():
    edited.check()
    train(1)
"""
_SPAWNING = f"""{TRAIN}{SPAWNED}
import edited

def test_it(tmp_path):
    edited.check()
    torch.multiprocessing.spawn(join_and_train, (tmp_path / "store", 1), nprocs=2)
"""
_EDITED = "def check():\n    assert open('version').read() == '{}'\n"
_MUSTER, _PYTEST = (str(Path(sys.executable).with_name(name)) for name in ("muster", "pytest"))


def rerun(bench: Bench) -> Iterator[Figure]:
    """Each run follows an edit, and fails unless it sees that edit."""
    folder, versions = bench.folder, itertools.count(1)
    variables = {"XDG_RUNTIME_DIR": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
    files = {"test_one.py": _ONE_PROCESS, "test_ddp.py": _MARKED, "test_spawn.py": _SPAWNING}
    for name, text in {"pytest.ini": "[pytest]\n", **files}.items():
        (folder / name).write_text(text, encoding="utf-8")

    def after_an_edit(*command: str) -> float:
        version = "v" * next(versions)  # Plain pytest needs a new length in order to see it.
        (folder / "version").write_text(version)
        (folder / "edited.py").write_text(_EDITED.format(version))
        finished = commands.run([*command, "-q"], folder, variables, may_leave_a_server=True)
        if finished.exit_code or "1 passed" not in finished.output:
            raise finished.failure("the test should pass")
        return finished.seconds

    def race(title: str, served: str, plain: str, at_most: float) -> Iterator[Figure]:
        for _ in range(2):  # These start the server, and let it finish its imports.
            after_an_edit(_MUSTER, "test", served)
        ours, theirs = figures = bench.race(
            Contender(f"{title}: muster test", lambda: after_an_edit(_MUSTER, "test", served)),
            Contender(f"{title}: pytest", lambda: after_an_edit(_PYTEST, plain)),
        )
        yield from figures
        yield ratio(ours, theirs, at_most=at_most)

    try:
        yield from race("one test", "test_one.py", "test_one.py", 0.2)
        yield from race("two ranks", "test_ddp.py", "test_spawn.py", 0.1)
    finally:
        commands.run([_MUSTER, "server", "stop"], folder, variables)

"""`muster launch`: how soon it starts, how soon it stops, and how long it takes to place ranks."""

from __future__ import annotations

import itertools
import json
import random
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import commands
from benchmarks.harness import Bench, CaseFailed, Contender, Figure, ratio

_LAUNCH = (str(Path(sys.executable).with_name("muster")), "launch")
_TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1")
_TRIVIAL = "import os; open('ran' + os.environ['RANK'], 'w').close()"
# Rank 0 ignores the polite request, so this is the slowest stop.
_FAILING = """
import os, pathlib, signal, time
if os.environ["RANK"] == "0":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pathlib.Path("ran0").touch()
    time.sleep(600)
while not os.path.exists("ran0"):
    time.sleep(0.01)
pathlib.Path("ran1").write_text(str(time.time()))
raise ValueError
"""
_GPUS = 8  # on each machine
_FAST, _SLOW = 50, 2


def _run(command: Sequence[str], folder: Path, expected_code: int = 0) -> float:
    finished = commands.run(commands.with_loopback_only(command), folder, limit=60)
    if finished.exit_code != expected_code:
        raise finished.failure(f"exit code {finished.exit_code}")
    return finished.seconds


def start_and_stop(bench: Bench) -> Iterator[Figure]:
    """A trivial script on two ranks, and the time from one rank's failure to the launch's end."""
    (bench.folder / "trivial.py").write_text(_TRIVIAL)
    (bench.folder / "failing.py").write_text(_FAILING)
    marks = [bench.folder / f"ran{rank}" for rank in (0, 1)]

    def on_both_ranks(*command: str, expected_code: int = 0) -> float:
        for mark in marks:
            mark.unlink(missing_ok=True)
        seconds = _run(command, bench.folder, expected_code)
        if not all(map(Path.exists, marks)):
            raise CaseFailed("a rank did not run")
        return seconds

    def stop(*command: str) -> float:
        on_both_ranks(*command, "failing.py", expected_code=1)
        return time.time() - float(marks[1].read_text())

    ours, theirs = (*_LAUNCH, "--ranks=2"), (*_TORCHRUN, "--nproc-per-node=2")
    figures = bench.race(
        Contender("muster launch", lambda: on_both_ranks(*ours, "trivial.py")),
        Contender("torchrun", lambda: on_both_ranks(*theirs, "trivial.py")),
        Contender("muster launch, after a failure", lambda: stop(*ours)),
        Contender("torchrun, after a failure", lambda: stop(*theirs), most_rounds=1),
    )
    yield from (*figures, ratio(*figures[:2], at_most=0.5), ratio(*figures[2:], at_most=0.033))


def _machine(number: int, count: int) -> dict[str, object]:
    """Its GPUs reach other machines through its network card."""
    cards = range(count * _GPUS, count * (_GPUS + 1))
    gpus, card = range(number * _GPUS, (number + 1) * _GPUS), cards[number]
    links = [(a, b, _FAST) for a, b in itertools.permutations([*gpus, card], 2)]
    links += [(card, other, _SLOW) for other in cards if other != card]
    devices = [{"global_id": gpu, "local_id": gpu % _GPUS, "type": "GPU"} for gpu in gpus]
    keys = "source_global_id", "target_global_id", "bandwidth"
    return {
        "addr": f"127.0.0.{number + 1}",
        "devices": [*devices, {"global_id": card, "local_id": 0, "type": "NIC"}],
        "links": [dict(zip(keys, link, strict=True)) for link in links],
    }


def auto_map(bench: Bench) -> Iterator[Figure]:
    """512 ranks that all talk to each other, and most within scattered groups of eight."""
    count = max(2, bench.scaled(64))
    ranks, chance = range(count * _GPUS), random.Random(0)
    group = [place // _GPUS for place in chance.sample(ranks, len(ranks))]
    matrix = [[chance.randint(1, 9) + 500 * (group[a] == group[b]) for b in ranks] for a in ranks]
    cluster = {"machines": [_machine(number, count) for number in range(count)]}
    (bench.folder / "cluster.json").write_text(json.dumps(cluster))
    (bench.folder / "traffic.json").write_text(json.dumps(matrix))

    def between_machines(machine_of: Sequence[int]) -> int:
        return sum(matrix[a][b] for a in ranks for b in ranks if machine_of[a] != machine_of[b])

    def measure() -> float:
        options = "--topology=cluster.json", "--auto-map", "--traffic=traffic.json"
        seconds = _run([*_LAUNCH, *options], bench.folder)
        written = json.loads((bench.folder / "log/rank_mapping.json").read_text())
        found = {int(rank): at for at, machine in enumerate(written) for rank in machine["ranks"]}
        if between_machines([found[rank] for rank in ranks]) > between_machines(group):
            raise CaseFailed("more traffic crosses machines than with each group on one")
        return seconds

    def score_once() -> float:
        began = time.perf_counter()
        between_machines(group)
        return time.perf_counter() - began

    mapping, scoring = bench.race(
        Contender(f"mapping {len(ranks)} ranks", measure),
        Contender("scoring one mapping", score_once),
    )
    yield from (mapping, scoring, ratio(mapping, scoring, at_most=300))

"""Packing tests onto GPUs. All cases are simulations: no GPU takes part."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.cases.overhead import trivial_suite
from benchmarks.harness import Bench, CaseFailed, Contender, Figure, ratio
from benchmarks.suites import Runner, Suite, all_pass, muster, support, xdist
from pytest_muster.scheduling.model import Capacity, Demand, Shape, Task

GIB = 1 << 30
_CARDS = (16 * GIB,) * 2
_CONTEXT = 300 << 20

_CONFTEST = """
import os

# What suites do under xdist: one worker for each GPU.
if os.getenv("ONE_WORKER_PER_GPU") and (worker := os.getenv("PYTEST_XDIST_WORKER")):
    os.environ["CUDA_VISIBLE_DEVICES"] = worker[2:]
"""
_TEST = """
def test_{number}():
    with simcuda.allocate("{size}GiB"):
        time.sleep({seconds})
"""
_LIKE_JAX = """
def test_{number}():
    for device in range(simcuda.device_count()):
        simcuda.mem_get_info(device)  # This opens a context.
    with simcuda.allocate("6GiB"), open("used", "a") as used:
        print(simcuda.visible_uuids()[0], file=used)
        time.sleep(0.5)
"""
# GiB, and how many tests in twenty have that size. As in real suites, most are small.
_MOSTLY_SMALL = {1: 7, 2: 5, 3: 3, 4: 2, 6: 1, 9: 1, 13: 1}
_EVEN = dict.fromkeys(range(1, 14), 1)


class _Simulated:
    """A suite on a simulated machine, and the ways to run it."""

    def __init__(self, bench: Bench, name: str, tests: list[str], **hardware: Any) -> None:
        root = bench.folder / name.replace(" ", "-")
        self.machine = machine = support("simulated_gpu").Machine(root, **hardware)
        every = ",".join(map(str, range(len(machine.uuids))))
        variables = {"CUDA_VISIBLE_DEVICES": every, **machine.environ(os.environ)}
        variables = {key: value for key, value in variables.items() if os.getenv(key) != value}
        self.suite = Suite(root, all_pass("test_gpu", len(tests)))
        header = f"import sys, time\nsys.path.append({machine.python_path!r})\nimport simcuda\n"
        self.suite.write({"conftest.py": _CONFTEST, "test_gpu.py": header + "".join(tests)})

        self._history = bench.folder / f"{root.name}.sqlite3"
        first = Runner(f"{name}: first run", muster(16).options, variables)
        self._with_history = first.adding(f"--muster-history={self._history}")
        peer = xdist(len(machine.uuids))
        peer = Runner(f"{name}: {peer.name}", peer.options, variables | {"ONE_WORKER_PER_GPU": "1"})
        self.first, self.peer = self.suite.timed(first), self.suite.timed(peer)
        self.second = Contender(f"{name}: second run", self._run_twice)

    def _run_twice(self) -> float:
        self._history.unlink(missing_ok=True)
        self.suite.checked_run(self._with_history)
        (self.suite.root / "used").unlink(missing_ok=True)
        before = self.machine.out_of_memory_count
        seconds = self.suite.checked_run(self._with_history)
        if self.machine.out_of_memory_count > before:
            raise CaseFailed("a test ran out of memory although its size was known")
        return seconds


def _of_sizes(
    bench: Bench, name: str, counts: dict[int, int], figures: str = "real"
) -> tuple[_Simulated, Figure]:
    """Also returns how long the tests would take if every byte were in use all the time."""
    sizes = [size for size, count in counts.items() for _ in range(count)] * bench.scaled(4)
    randomness = random.Random(0)
    randomness.shuffle(sizes)
    tests, work = [], 0.0
    for number, size in enumerate(sizes):
        seconds = round(randomness.uniform(0.3, 0.7), 2)
        tests.append(_TEST.format(number=number, size=size, seconds=seconds))
        work += (size * GIB + _CONTEXT) * seconds
    runs = _Simulated(bench, name, tests, gpus=_CARDS, context=_CONTEXT, process_figures=figures)
    return runs, Figure(f"{name}: lower bound", work / sum(_CARDS), "s")


def packing(bench: Bench) -> Iterator[Figure]:
    """Undeclared tests of 1 to 13 GiB, on two 16 GiB GPUs and 16 slots."""
    # Evenly spread sizes fill 44% of a card on average, so no packing could reach 0.4.
    for name, counts, of_peer, of_bound in (
        ("mostly small", _MOSTLY_SMALL, 0.4, 1.15),
        ("evenly spread", _EVEN, None, None),
    ):
        runs, bound = _of_sizes(bench, name, counts)
        cold, warm, theirs = bench.race(runs.first, runs.second, runs.peer)
        yield from (cold, warm, theirs, bound)
        yield from (ratio(cold, theirs, at_most=1.0), ratio(warm, theirs, at_most=of_peer))
        yield ratio(warm, bound, at_most=of_bound)


def host_pids(bench: Bench) -> Iterator[Figure]:
    """The mostly small suite in a container whose driver names processes as the host does."""
    runs, _ = _of_sizes(bench, "host PIDs", _MOSTLY_SMALL, figures="foreign")
    warm, theirs = bench.race(runs.second, runs.peer)
    yield from (warm, theirs, ratio(warm, theirs, at_most=0.5))


def contexts(bench: Bench) -> Iterator[Figure]:
    """Tests that open a context on each of four 10 GiB GPUs, and take 6 GiB of the first."""
    tests = [_LIKE_JAX.format(number=number) for number in range(bench.scaled(24))]
    runs = _Simulated(bench, "contexts", tests, gpus=["10GiB"] * 4, context="400MiB")
    counts = []

    def second_run() -> float:
        seconds = runs.second.measure()
        counts.append(len(set((runs.suite.root / "used").read_text(encoding="utf-8").split())))
        return seconds

    warm, theirs = bench.race(Contender(runs.second.name, second_run), runs.peer)
    yield from (warm, theirs, ratio(warm, theirs))
    yield Figure("contexts: GPUs that the second run used", min(counts), at_least=4)


def scheduler(bench: Bench) -> Iterator[Figure]:
    """100,000 tests of known size and duration on 64 GPUs of 80 GiB, with 16 slots for each."""
    randomness = random.Random(0)
    spreads: dict[str, Callable[[], float]] = {
        "mostly small": lambda: min(70, max(1, randomness.lognormvariate(1.8, 1))),
        "evenly spread": lambda: randomness.uniform(1, 65),
    }
    suite, count = trivial_suite(bench)
    seconds = suite.passing_run(Runner("pytest"), count)
    yield (empty_test := Figure("an empty test under plain pytest", seconds / count * 1e6, "us"))
    card = 80 * GIB
    step = card // 128
    for name, draw_size in spreads.items():
        tasks = []
        for test in range(bench.scaled(100_000)):
            (gpus,) = randomness.choices([1, 2, 4, 8], [95, 3, 1.5, 0.5])
            shape = Shape(ranks=gpus, backend="nccl" if gpus > 1 else "", gpus=gpus)
            size = math.ceil(draw_size() * GIB / step) * step
            demand = Demand(shape, gpu_memory=size, has_collectives=gpus > 1)
            seconds = min(600, randomness.lognormvariate(1, 1.3))
            tasks.append(Task(test, demand, seconds, file=str(test // 50)))
        durations = [task.duration for task in tasks]
        simulation = support("simulation").Simulation(
            Capacity(1024, 1, (card,) * 64), tasks, durations, context=step, checks=False
        )
        if simulation.run().runs != dict.fromkeys(range(len(tasks)), 1):
            raise CaseFailed("not every test ran once")
        makespan = simulation.now / simulation.lower_bound()
        yield Figure(f"{name}: makespan / lower bound", makespan, "x", at_most=1.15)
        each = simulation.thinking / simulation.decisions * 1e6
        decision = Figure(f"{name}: one decision", each, "us")
        yield from (decision, ratio(decision, empty_test, at_most=0.2))

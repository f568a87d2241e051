"""Packing tests onto GPUs. Both cases are simulations: no GPU takes part."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from benchmarks.harness import Bench, CaseFailed, Contender, Figure, ratio
from benchmarks.suites import Runner, Suite, all_pass, muster, support, xdist
from pytest_muster.scheduling.model import Capacity, Demand, Shape, Task

GIB = 1 << 30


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
# GiB, and how many tests in twenty have that size. As in real suites, most are small.
_MOSTLY_SMALL = {1: 7, 2: 5, 3: 3, 4: 2, 6: 1, 9: 1, 13: 1}
_EVEN = dict.fromkeys(range(1, 14), 1)


def packing(bench: Bench) -> Iterator[Figure]:
    """Undeclared tests of 1 to 13 GiB, on two 16 GiB GPUs and 16 slots."""
    small = [size for size, count in _MOSTLY_SMALL.items() for _ in range(count)]
    yield from _race(bench, "mostly small", small * bench.scaled(4), second_at_most=0.4)
    # These fill 44% of a card on average, so no packing could reach 0.4.
    yield from _race(bench, "evenly spread", list(_EVEN) * bench.scaled(4), second_at_most=None)


def _race(
    bench: Bench, name: str, sizes: list[int], second_at_most: float | None
) -> Iterator[Figure]:
    randomness = random.Random(0)
    randomness.shuffle(sizes)
    tests = "".join(
        _TEST.format(number=number, size=size, seconds=round(randomness.uniform(0.3, 0.7), 2))
        for number, size in enumerate(sizes)
    )
    root = bench.folder / name.replace(" ", "-")
    machine = support("simulated_gpu").Machine(root, ["16GiB"] * 2, context="300MiB")
    variables = {"CUDA_VISIBLE_DEVICES": "0,1", **machine.environ(os.environ)}
    variables = {key: value for key, value in variables.items() if os.getenv(key) != value}
    suite = Suite(root, all_pass("test_gpu", len(sizes)))
    header = f"import sys, time\nsys.path.append({machine.python_path!r})\nimport simcuda\n"
    suite.write({"conftest.py": _CONFTEST, "test_gpu.py": header + tests})

    history = bench.folder / f"{root.name}.sqlite3"
    first = Runner(f"{name}: first run", muster(16).options, variables)
    second = replace(first.adding(f"--muster-history={history}"), name=f"{name}: second run")
    peer = Runner(f"{name}: -n 2", xdist().options, variables | {"ONE_WORKER_PER_GPU": "1"})

    def second_run() -> float:
        history.unlink(missing_ok=True)
        suite.checked_run(second)
        before = machine.out_of_memory_count
        seconds = suite.checked_run(second)
        if machine.out_of_memory_count > before:
            raise CaseFailed("a test ran out of memory although its size was known")
        return seconds

    cold, warm, theirs = bench.race(
        suite.timed(first), Contender(second.name, second_run), suite.timed(peer)
    )
    yield from (cold, warm, theirs)
    yield from (ratio(cold, theirs, at_most=1.0), ratio(warm, theirs, at_most=second_at_most))


def scheduler(bench: Bench) -> Iterator[Figure]:
    """100,000 tests of known size and duration on 64 GPUs of 80 GiB, with 16 slots for each."""
    randomness = random.Random(0)
    spreads: dict[str, Callable[[], float]] = {
        "mostly small": lambda: min(70, max(1, randomness.lognormvariate(1.8, 1))),
        "evenly spread": lambda: randomness.uniform(1, 65),
    }
    card = 80 * GIB
    step = card // 128
    for name, draw_size in spreads.items():
        tasks = []
        for test in range(bench.scaled(100_000)):
            (gpus,) = randomness.choices([1, 2, 4, 8], [95, 3, 1.5, 0.5])
            shape = Shape(ranks=gpus, backend="nccl" if gpus > 1 else "", gpus=gpus)
            demand = Demand(shape, gpu_memory=math.ceil(draw_size() * GIB / step) * step)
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
        yield Figure(f"{name}: one decision", each, "us", at_most=100)

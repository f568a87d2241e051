"""Tests that run on two ranks: their speed, and a long run full of faults."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness import Bench, Figure, ratio
from benchmarks.suites import ONE_THREAD, Runner, Suite, all_pass, both_runs, muster, numbered_tests
from benchmarks.verdicts import FAILED, PASSED, PASSED_OR_FAILED

TRAIN = """
import pytest
import torch
import torch.distributed as dist

def train(seed):
    torch.manual_seed(2 * seed + dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    before = model.module.weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(16, 8)).square().mean().backward()
    optimizer.step()
    weights = [torch.empty_like(before) for _ in range(2)]
    dist.all_gather(weights, model.module.weight.detach())
    assert torch.equal(*weights)
    assert not torch.equal(weights[0], before)
"""
_MARKED = """
pytestmark = pytest.mark.ranks(2)
"""
_LAUNCHED = """
@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()
"""
_TRAINING_TEST = """
def test_{number}():
    train({number})
"""
SPAWNED = """
import gc

def join_and_train(rank, store, seed):
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    train(seed)
    gc.collect()  # or the model keeps gloo's threads alive, and they abort the interpreter's exit
    dist.barrier()
    dist.destroy_process_group()
"""
_SPAWNING_TEST = """
def test_{number}(tmp_path):
    torch.multiprocessing.spawn(join_and_train, (tmp_path / "store", {number}), nprocs=2)
"""

# torchrun gives each rank one thread by itself.
_SPAWN = Runner("spawn in each test", variables=ONE_THREAD)
_TORCHRUN = Runner(
    "torchrun",
    launcher=("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"),
    ranks=2,
)


def ddp(bench: Bench) -> Iterator[Figure]:
    """The same 40 DDP steps, with the ranks started in three ways."""
    count = bench.scaled(40)

    def suite(name: str, setup: str, test: str) -> Suite:
        expected = all_pass("test_ddp", count)
        made = Suite(bench.folder / name, expected, loopback_only=True, keep_parameters=False)
        made.write({"test_ddp.py": TRAIN + setup + numbered_tests(test, count)})
        return made

    marked = suite("marked", _MARKED, _TRAINING_TEST)
    first, reused, isolated, torchrun, spawn = figures = bench.race(
        *map(marked.timed, both_runs()),
        marked.timed(muster().adding("--muster-isolate=test")),
        suite("launched", _LAUNCHED, _TRAINING_TEST).timed(_TORCHRUN),
        # It takes minutes, and one run already averages 40 starts.
        replace(suite("spawned", SPAWNED, _SPAWNING_TEST).timed(_SPAWN), most_rounds=1),
    )
    yield from figures
    yield ratio(spawn, first)
    yield ratio(spawn, reused, at_least=25)
    yield ratio(spawn, isolated, at_least=14)
    yield ratio(reused, torchrun, at_most=1.0)


_SOAK = """
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)

@pytest.fixture
def broken(rank):
    assert rank == 0
"""
# The sum differs from test to test, so a collective left by another test cannot give it.
_HEALTHY = """
def test_{number}(rank):
    total = torch.tensor([{number} + rank])
    dist.all_reduce(total)
    assert total.item() == 2 * {number} + 1
"""


def _test(on_rank_1: str, then: str = "dist.barrier()") -> str:
    return f"\ndef test_{{number}}(rank):\n    if rank == 1:\n        {on_rank_1}\n    {then}\n"


_FAULTS = (
    _test("raise ValueError"),
    _test("raise ValueError", then="raise ValueError"),
    _test("signal.raise_signal(signal.SIGSEGV)"),
    _test("os._exit(0)", then="assert rank == 0"),
    _test("signal.raise_signal(signal.SIGKILL)"),
    _test("pytest.skip('on one rank only')", then="assert rank == 0"),
    _test("return", then="dist.all_reduce(torch.ones(1))"),
    "\ndef test_{number}(broken):\n    dist.barrier()\n",
    "\n@pytest.mark.timeout(1)" + _test("time.sleep(3600)"),
)
_STRAYS = (
    _test("dist.all_reduce(torch.tensor([-1]), async_op=True)", then="pass"),
    _test("pass", then="dist.destroy_process_group()"),
)


def soak(bench: Bench) -> Iterator[Figure]:
    """1,000 tests in a row. One in 10 fails, and one in 50 spoils the group for the next."""
    faults, strays = itertools.cycle(_FAULTS), itertools.cycle(_STRAYS)
    text, expected = _SOAK, {}
    for number in range(10 * bench.scaled(100)):
        if number % 10 == 7:
            template, verdict = next(faults), FAILED
        elif number % 50 == 2:
            template, verdict = next(strays), PASSED_OR_FAILED
        else:
            template, verdict = _HEALTHY, PASSED
        text += template.format(number=number)
        expected[f"test_soak::test_{number}"] = verdict
    suite = Suite(bench.folder, expected, loopback_only=True, keep_parameters=False)
    suite.write({"test_soak.py": text})
    yield from bench.race(replace(suite.timed(muster()), most_rounds=1))

"""Programs other than muster take and free memory on a simulated GPU while tests run."""

import subprocess
import sys

import pytest

from pytest_muster.controller.outside_memory import OutsideMemory
from pytest_muster.machine.gpus import Gpu
from pytest_muster.node.host import Host
from pytest_muster.protocol.messages import NodeUsage
from pytest_muster.scheduling.claims import Claim, Resource, RunBudget
from pytest_muster.scheduling.model import Capacity
from pytest_muster.sharing.entries import RunEntry
from support.suite import wait_until

pytestmark = pytest.mark.forked_runs

GIB = 1 << 30
OUTSIDER = (
    "import simcuda, sys; block = simcuda.allocate('{}GiB'); print(flush=True); sys.stdin.read()"
)
# The first test keeps the others waiting until the change has been made.
AFTER_A_CHANGE = """
        @pytest.mark.needs(gpu_memory="6GiB", exclusive=True)
        def test_first(): hold("first", gib=1, until="go"); time.sleep(0.4)
        @pytest.mark.needs(gpu_memory="6GiB")
        @pytest.mark.parametrize("number", range(4))
        def test_later(number): hold("later", 0.3, gib=6)
"""


def outsider(suite, gib):
    command = [sys.executable, "-c", OUTSIDER.format(gib)]
    process = subprocess.Popen(
        command, env=suite.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    process.stdout.readline()
    return process


@pytest.mark.parametrize("figures", ["real", "foreign"])
def test_memory_that_is_taken_is_not_leased(checkouts, figures):
    machine = checkouts.gpus("16GiB", process_figures=figures)
    suite = checkouts.new(AFTER_A_CHANGE)
    run = suite.start("--muster", "--muster-workers=4")
    suite.wait_for("first")
    with outsider(suite, 8):
        checkouts.signal("go")
        assert suite.finish(run).summary == "5 passed"
    assert (machine.out_of_memory_count, checkouts.most_at_once("later")) == (0, 1)


def test_memory_that_is_freed_is_used(checkouts):
    machine = checkouts.gpus("16GiB")
    machine.hold("13GiB")
    together = AFTER_A_CHANGE.replace('hold("later", 0.3, gib=6)', """
            touch(f"began{number}")
            hold("later", gib=6, until="began3" if number == 0 else f"began{number}")""")  # fmt: skip
    suite = checkouts.new(together)
    run = suite.start("--muster", "--muster-workers=4")
    suite.wait_for("first")
    machine.hold(0)
    checkouts.signal("go")
    assert suite.finish(run).summary == "5 passed"
    assert machine.out_of_memory_count == 0


def test_tests_that_no_longer_fit_wait_for_the_program_to_end(checkouts):
    machine = checkouts.gpus("16GiB")
    suite = checkouts.new(AFTER_A_CHANGE.replace("0.3", "0"))
    run = suite.start("--muster", "--muster-workers=4")
    suite.wait_for("first")
    with outsider(suite, 13):
        checkouts.signal("go")
        output = suite.root.parent / "output"
        assert wait_until(lambda: "waiting up to 60 s for 6 GiB on a GPU" in output.read_text())
    assert suite.finish(run).summary == "5 passed"
    assert machine.out_of_memory_count == 0


def test_a_card_that_is_filled_to_the_last_byte_holds_no_test_up(checkouts):
    machine = checkouts.gpus("16GiB")
    suite = checkouts.new("""
        @pytest.mark.needs(gpus=0, exclusive=True)
        def test_first(): hold("first", until="go"); time.sleep(0.6)
        def test_undeclared(): pass
    """)
    run = suite.start("--muster", "--muster-workers=2")
    suite.wait_for("first")
    machine.hold("16GiB")
    checkouts.signal("go")
    assert suite.finish(run, 30).summary == "2 passed"


def neighbour(leased, outside=None):
    budget = RunBudget(1, 1, {"a": 16 * GIB}, frozenset())
    claim = Claim(budget, {Resource("gpu-memory", "a"): leased * GIB}, {})
    return {"run": RunEntry(claim, 1, "", {}, {"a": [n * GIB for n in outside]} if outside else {})}


@pytest.mark.parametrize(
    ("before", "used", "not_ours", "leased", "others", "after"),
    [
        (16, 13, (6, 6), 7, {}, 10),
        (10, 7, (0, 0), 7, {}, 16),
        # The driver does not say whose memory is whose.
        (16, 7, (0, 7), 7, {}, 16),
        (16, 13, (0, 13), 7, {}, 10),
        (10, 7, (0, 7), 7, {}, 10),
        # Another run may or may not have filled its lease, unless its own figures tell.
        (16, 7, (7, 7), 0, neighbour(7), 16),
        (16, 13, (13, 13), 0, neighbour(7), 10),
        (16, 6, (6, 6), 0, neighbour(7, outside=(6, 6)), 10),
        (10, 7, (7, 7), 0, neighbour(7, outside=(0, 0)), 16),
    ],
)
def test_the_estimate_moves_only_as_far_as_it_must(before, used, not_ours, leased, others, after):
    host = Host(Capacity(1, 1, (before * GIB,)), 1, 1, (Gpu("a", 0, "", 16 * GIB, 16 * GIB),))
    usage = NodeUsage(0, (used * GIB,), not_ours=(tuple(size * GIB for size in not_ours),))
    assert OutsideMemory().usable(host, usage, [leased * GIB], others, 0) == (after * GIB,)

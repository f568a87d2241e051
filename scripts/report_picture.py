"""Remakes docs/report.png: PYTHONPATH=tests python scripts/report_picture.py [FILE.html]

The run is made up, since it needs GPUs. With a file's name, the page is kept there.
"""

import heapq
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from pytest_muster.history.records import LEAK, Attempt, Metric, RunNote, UsageSample
from pytest_muster.history.usage import UsageLog
from pytest_muster.reports.page.document import write_page
from support.browser import chromium
from support.recording import EPOCH, GIB, made_up_run

SLOTS, GPUS, CARD, COLLECTION = 8, 2, 80 * GIB, 9
DETAILS = """rank 1 of 4 failed first (ranks 0, 2, 3 stopped)
>       assert_close(gathered, expected)
E       AssertionError: Tensor-likes are not close! Mismatched elements: 12 / 4096

tests/test_fsdp.py:48: AssertionError
--- stacks of ranks 0, 2, 3 ---
Thread (most recent call first):
  File "tests/test_fsdp.py", line 51 in test_reshard"""
OUTPUT = "--- Captured stdout call (rank 1) ---\nstep 3: loss 2.3104"
chance = random.Random(5)


def tests():
    """Each one's name, ranks, seconds, and GPU memory for each rank."""
    yield "test_train.py::test_converges", 1, 150, 14
    for layers in 12, 24, 32, 40, 48, 56, 64, 80:
        yield f"test_models.py::test_decoder[{layers}]", 1, chance.uniform(22, 36), 30 + layers // 3
    for name in "all_gather", "reshard", "checkpoint":
        yield f"test_fsdp.py::test_{name}[4]", 4, chance.uniform(9, 16), 12
    for number in range(330):
        yield (
            f"test_ops.py::test_matmul[{number}]",
            1,
            chance.uniform(0.3, 3.2),
            chance.randint(2, 12),
        )
    yield "test_data.py::test_stream", 1, 8, 0


def simulate():
    waiting, running, attempts, loads = list(tests()), [], [], UsageLog()
    lanes, used, now = list(range(SLOTS)), [2] * GPUS, COLLECTION
    while waiting or running:
        while running and running[0][0] <= now:
            _, taken, amounts = heapq.heappop(running)
            lanes = sorted(lanes + taken)
            used = [a - b for a, b in zip(used, amounts, strict=True)]
        short_of = ""
        while waiting and not short_of:
            _, ranks, seconds, need = waiting[0]
            amounts = [need * ranks // GPUS] * GPUS
            if ranks == 1:
                amounts = [need * (gpu == used.index(min(used))) for gpu in range(GPUS)]
            after = [a + b for a, b in zip(used, amounts, strict=True)]
            short_of = "slots" * (ranks > len(lanes)) or "gpu-memory" * (max(after) * GIB > CARD)
            if not short_of:
                taken, lanes, used = lanes[:ranks], lanes[ranks:], after
                heapq.heappush(running, (now + seconds, taken, amounts))
                attempts.append(
                    Attempt(
                        f"tests/{waiting.pop(0)[0]}", "passed", started=EPOCH + now, ranks=ranks,
                        duration=seconds, setup_duration=seconds / 30, worker=f"gw{taken[0]}",
                        memory=(2 + need // 8) * GIB, gpu_memory=(need * GIB,),
                    )
                )  # fmt: skip
        gpus = {f"GPU {gpu}": (amount * GIB, CARD) for gpu, amount in enumerate(used)}
        ram = (6 + 3 * (SLOTS - len(lanes)) + sum(used) // 8) * GIB, 96 * GIB
        loads.add(UsageSample(EPOCH + now, "", SLOTS, SLOTS - len(lanes), ram, gpus, short_of))
        now += 0.1
    return attempts, loads.all(), now


def example():
    attempts, loads, end = simulate()
    gang, leaky, flaky = attempts[10], attempts[40], attempts[-1]
    gang.outcome, gang.message = "failed", "rank 1 of 4 failed first: Tensor-likes are not close!"
    gang.details, gang.output = DETAILS, OUTPUT
    leaky.properties = ((LEAK, f"{leaky.test} left the thread prefetch running"),)
    attempts.append(replace(flaky, number=2, started=EPOCH + end, duration=6, worker="gw0"))
    flaky.outcome, flaky.final, flaky.message = "failed", False, "TimeoutError: no batch in 8 s"
    for skipped in attempts[100:106]:
        skipped.outcome, skipped.message = "skipped", "needs bfloat16"
    run = made_up_run(
        attempts, usage=loads, slots=SLOTS, collection=COLLECTION, length=end + 7, exit_code=1,
        notes=[RunNote("stale-waive", "waives.txt:12: tests/test_ops.py::test_conv3d")],
    )  # fmt: skip
    arguments = ["--muster-html=report.html", "--muster-retries=1", "tests"]
    series = [
        ("tokens", 41_000, "1/s", {"model": "small"}),
        ("import_seconds", 0.42, "s", {"statement": "import trainer"}),
    ]
    metrics = [
        Metric(name, usual * chance.gauss(1, 0.03), unit, labels, EPOCH - day * 86_400, "ci")
        for day in range(20, -1, -1)
        for name, usual, unit, labels in series
    ]
    return replace(
        run, settings=replace(run.settings, root="/trainer", arguments=arguments)
    ), metrics


with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    page = Path(sys.argv[1] if sys.argv[1:] else Path(folder, "report.html"))
    write_page(*example(), page)
    browser.open(page, width=1280, height=1240)
    browser.driver.save_screenshot(Path(__file__).parents[1] / "docs/report.png")
    assert not (complaints := browser.complaints()), complaints

import subprocess
import sys

import psutil
import pytest

from pytest_muster.tools.import_cost.cost import TracedImport, Weight, heaviest
from pytest_muster.tools.import_cost.measure import ImportFailedError, as_statement, measure
from support.suite import wait_until


@pytest.fixture
def cost_of(suite):
    def cost_of(text, **options):
        path = [str(suite.root), *sys.path]
        return measure(as_statement(text), path=path, **{"runs": 1} | options)

    return cost_of


def test_the_peak_counts_and_not_what_remains_or_what_the_caller_holds(suite, cost_of):
    suite.file("spiky.py", "import time; time.sleep(0.05); len(b'x' * 100_000_000)")
    held = b"x" * 200_000_000
    cost = cost_of("spiky")
    assert cost.peak_memory_bytes == pytest.approx(100e6, rel=0.1)
    assert cost.seconds >= 0.05
    assert 1e6 < cost.baseline.peak_memory_bytes < len(held) / 4
    assert cost.modules - cost.baseline.modules == {"spiky"}


def test_measuring_loads_nothing_that_the_statement_might_need(cost_of):
    bare = [sys.executable, "-Xfaulthandler", "-c", "import sys; print(*sys.modules)"]
    assert cost_of("x = 1").modules == set(subprocess.check_output(bare, text=True).split())


def test_the_warm_up_is_not_counted(suite, cost_of):
    suite.file("lazy.py", "import kit\nif kit.first_time('built'): import colorsys\nkit.note(1)")
    cost = cost_of("lazy", runs=3)
    assert (len(suite.notes()), "colorsys" in cost.modules) == (4, False)
    assert cost.seconds == sorted(cost.samples)[1]


def test_chains_follow_every_way_of_importing(suite, cost_of):
    suite.file("top/__init__.py", "from . import middle")
    suite.file(
        "top/middle.py",
        """
        import importlib, threading
        importlib.import_module("big.part")
        try:
            import absent
        except ImportError:
            thread = threading.Thread(target=__import__, args=["colorsys"])
            thread.start()
            thread.join()
        """,
    )
    suite.file("big/__init__.py", "")
    suite.file("big/part.py", "data = b'x' * 30_000_000")
    cost = cost_of("from top import middle")
    assert cost.largest_chains()[0].chain == ("top", "top.middle", "big.part")
    assert cost.chain_to("big") == ("top", "top.middle", "big.part")
    assert cost.chain_to("colorsys") == ("colorsys",)
    assert [cost.chain_to(name) for name in ("absent", "bi", "big.par")] == [None] * 3


def test_weight_goes_to_the_deepest_import_and_is_counted_once():
    imports = [
        TracedImport("a", -1, 1.0, 0, True),
        TracedImport("b", 0, 0.75, 0, True),
        TracedImport("slow", 1, 0.734375, 0, True),
        TracedImport("quick", 0, 0.03125, 0, True),
    ]
    assert heaviest(imports, "seconds", 1.0) == [
        Weight(("a", "b", "slow"), 0.734375),
        Weight(("a",), 0.265625),
    ]


@pytest.mark.parametrize(
    ("source", "evidence"),
    [
        ("print('said'); 1 / 0", ['bad.py", line 1', "ZeroDivisionError", "said"]),
        ("raise SystemExit(0)", ["SystemExit"]),
        ("import os; os._exit(0)", ["exited with status 0"]),
        ("import os; os.kill(os.getpid(), 11)", ["SIGSEGV", 'bad.py", line 1']),
        ("input()", ["EOFError"]),
    ],
)
def test_an_import_that_does_not_finish_fails_with_evidence(suite, cost_of, source, evidence):
    suite.file("bad.py", source)
    with pytest.raises(ImportFailedError) as caught:
        cost_of("bad")
    assert [text for text in evidence if text not in str(caught.value)] == []


def test_a_hang_ends(cost_of):
    with pytest.raises(ImportFailedError, match=r"took over 0\.3 s"):
        cost_of("import time; time.sleep(600)", timeout=0.3)


def test_threads_and_children_do_not_outlive_it_but_exit_handlers_run(suite, cost_of):
    suite.file(
        "busy.py",
        """
        import atexit, subprocess, threading, time, kit
        threading.Thread(target=time.sleep, args=[600]).start()
        atexit.register(kit.note, subprocess.Popen(["sleep", "600"]).pid)
        """,
    )
    cost_of("busy")
    children = {pid for (pid,) in suite.notes()}

    def alive():
        found = psutil.process_iter(["status"])
        return [p for p in found if p.pid in children and p.info["status"] != psutil.STATUS_ZOMBIE]

    assert len(children) == 2
    assert wait_until(lambda: not alive())

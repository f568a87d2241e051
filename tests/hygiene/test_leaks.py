import re

import pytest

pytestmark = pytest.mark.forked_runs

HELPERS = """
import socket
KEPT = []

def linger(name):
    threading.Thread(target=threading.Event().wait, name=name, daemon=True).start()
"""


def write(suite, source, **others):
    suite.write(helpers=HELPERS, **others)
    suite.write(test_a=source.replace("\n", "\n        from helpers import *\n", 1))


def leaks(result):
    """The lines of the summary, without the numbers that differ between runs."""
    section = re.search(r"= leaks =+\n(.*?)\n[=-]", result.output, re.DOTALL)
    text = re.sub(r"(process|descriptor) \d+|:\[\d+\]", r"\1", section[1] if section else "")
    return sorted(text.splitlines())


def test_each_leak_is_blamed_on_its_maker(suite, runner):
    suite.ini("muster_leak_grace = 0")
    write(
        suite,
        """
        @pytest.fixture
        def careless(): linger("of a fixture")

        @pytest.fixture(scope="module")
        def server():
            KEPT.append(socket.socket())

        @pytest.fixture(scope="session")
        def lasting(): linger("of the session")

        @pytest.fixture(scope="module")
        def tidy():
            with open(__file__) as file:
                yield file

        def test_thread(tidy, server, lasting): linger("of a test")
        def test_fixture(careless): pass
        def test_file(): KEPT.append(open(ROOT / "kit.py"))
        def test_process(): KEPT.append(subprocess.Popen(["sleep", "100"]))
        def test_innocent(tidy, server, capfd, tmp_path):
            KEPT[-1].kill()
        """,
    )
    result = suite.pytest("--muster-leaks=report", *runner)
    assert (result.code, set(result.verdicts.values())) == (0, {"passed"})
    assert leaks(result) == [
        f"test_a.py::test_file left descriptor ({suite.root}/kit.py)",
        "test_a.py::test_process left process (sleep)",
        "test_a.py::test_thread left thread 'of a test'",
        "the function fixture 'careless' left thread 'of a fixture'",
        "the module fixture 'server' left descriptor (socket)",
        "the session fixture 'lasting' left thread 'of the session'",
    ]


def test_a_fixture_answers_for_its_teardown_and_its_pools_threads(suite):
    suite.ini("muster_leak_grace = 0")
    write(
        suite,
        """
        from concurrent.futures import ThreadPoolExecutor

        @pytest.fixture
        def yields():
            yield
            linger("a")

        @pytest.fixture
        def finalizes(request): request.addfinalizer(lambda: linger("b"))

        @pytest.fixture(scope="module")
        def tidy():
            with ThreadPoolExecutor(1) as pool:
                yield pool

        @pytest.fixture(scope="module")
        def untidy():
            KEPT.append(type("Client", (), {})())
            KEPT[0].pool = ThreadPoolExecutor(1, "c")
            return KEPT[0]

        def test_user(yields, finalizes, tidy, untidy):
            tidy.submit(int).result(), untidy.pool.submit(int).result()
        def test_last(): pass
        """,
    )
    assert leaks(suite.pytest("--muster-leaks=report")) == [
        "the function fixture 'finalizes' left thread 'b'",
        "the function fixture 'yields' left thread 'a'",
        "the module fixture 'untidy' left thread 'c_0'",
    ]


def test_a_leak_fails_its_test_but_hides_no_exception(suite, runner):
    suite.ini("muster_leak_grace = 0")
    write(
        suite,
        """
        @pytest.fixture
        def broken():
            yield
            raise KeyError("in teardown")

        def test_leaks(): linger("a")
        def test_raises():
            linger("b")
            raise ValueError("its own")
        def test_teardown_raises(broken): linger("c")
        def test_clean(): pass
        """,
    )
    result = suite.pytest("--muster-leaks=fail", *runner)
    assert list(result.verdicts.values()) == ["error", "failure", "error", "passed"]
    assert "left thread 'a'" in result.text("test_leaks")
    assert "ValueError: its own" in result.text("test_raises")
    assert "KeyError: 'in teardown'" in result.text("test_teardown_raises")
    assert len(leaks(result)) == 3


def test_what_ends_by_itself_or_is_known_is_no_leak(suite):
    suite.ini(
        r"""
        muster_leak_grace = 60
        muster_leak_ignore =
            ^mine$
            test_excused
        threadleak_exclude = asyncio_\d+
        markers = threadleak
        """
    )
    write(
        suite,
        """
        import multiprocessing.resource_tracker

        class TMonitor(threading.Thread): pass

        @pytest.fixture
        def returned(): return open(__file__)

        @pytest.fixture
        def leaves_a_file():
            yield
            KEPT.append(open(__file__))

        def test_excused_with_its_fixture(leaves_a_file): pass
        def test_slow_thread(): threading.Timer(0.1, print).start()
        def test_slow_process(): KEPT.append(subprocess.Popen(["sleep", "0.1"]))
        def test_file_in_another_threads_hands():
            closer = threading.Timer(0.1, open(__file__).close)
            closer.name = "mine"
            closer.start()
        def test_value_of_a_fixture(returned): pass
        def test_garbage():
            cycle = [open(__file__)]
            cycle.append(cycle)
        def test_tqdm(): TMonitor(target=threading.Event().wait, daemon=True).start()
        def test_tracker(): multiprocessing.resource_tracker.ensure_running()
        def test_listed(): linger("mine"), linger("asyncio_0 and more")
        def test_excused(): linger("other")
        def test_import(): import library
        def test_ours(gpu_memory): pass
        @pytest.mark.threadleak(enabled=False)
        def test_marked(): linger("other")
        """,
        library="from helpers import *\nlinger('of a library')\nFILE = open(__file__)",
    )
    result = suite.pytest("--muster-leaks=fail", "--strict-config")
    assert (result.code, leaks(result), len(result.verdicts)) == (0, [], 13)


def test_a_mocked_list_of_threads_misleads_no_check(suite):
    suite.write(
        test_a="""
        def test_mocks(monkeypatch):
            monkeypatch.setattr(threading, "enumerate", list)
            import colorsys
        """
    )
    assert suite.pytest("--muster-leaks=fail").summary == "1 passed"


def test_a_fixture_that_ends_with_its_worker_still_fails_the_run(suite):
    suite.ini("muster_leak_grace = 0")
    write(
        suite,
        """
        @pytest.fixture(scope="session")
        def lasting(): linger("late")

        @pytest.mark.ranks(2, backend="env")
        def test_gang(lasting): pass

        def test_after(): pass
        """,
    )
    result = suite.pytest("--muster-leaks=fail")
    assert result.code == 1
    assert leaks(result) == [
        f"the session fixture 'lasting' left thread 'late' on rank {rank}" for rank in (0, 1)
    ]


def test_gpu_memory_is_blamed_on_its_maker(gpu_suite):
    gpu_suite.ini("muster_leak_ignore = gpu-ledger")
    write(
        gpu_suite,
        """
        import simcuda, torch

        @pytest.fixture(scope="module")
        def model():
            garbage = [simcuda.allocate("1GiB")]
            garbage.append(garbage)
            return simcuda.allocate("2GiB")

        @pytest.fixture(scope="module")
        def cached(): KEPT.append(simcuda.allocate("512MiB"))

        @pytest.fixture
        def batch(): return simcuda.allocate("1GiB")

        def test_clean(model, batch, cached): simcuda.allocate("1GiB")
        def test_leaks(model, batch): KEPT.append(simcuda.allocate("256MiB"))
        def test_raises():
            tensor = simcuda.allocate("1GiB")
            assert not tensor
        def test_last(model): pass
        """,
    )
    assert leaks(gpu_suite.pytest("--muster-leaks=report")) == [
        "test_a.py::test_leaks left 256 MiB of GPU memory",
        "the module fixture 'cached' left 512 MiB of GPU memory",
    ]


@pytest.mark.slow
def test_a_gangs_own_group_is_no_leak_but_another_is(suite):
    suite.ini("muster_leak_grace = 0")
    write(
        suite,
        """
        import torch, torch.distributed as dist

        @pytest.mark.ranks(2)
        def test_clean(gang_tmp_path):
            group = dist.new_group()
            dist.all_reduce(torch.ones(1))  # after which neither rank is still connecting
            dist.destroy_process_group(group)

        @pytest.mark.ranks(2, backend="env")
        def test_makes_its_own():
            dist.init_process_group("gloo")
            dist.barrier()
            dist.destroy_process_group()

        @pytest.mark.ranks(2)
        def test_group(): dist.new_group()

        @pytest.mark.ranks(2)
        def test_one_rank(rank):
            if rank: linger("stray")

        def test_loader():
            assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
        """,
    )
    result = suite.run("--muster-leaks=fail", "--muster-hygiene", "-o", "muster_leak_grace=1")
    assert {name for name, verdict in result.verdicts.items() if verdict != "passed"} == {
        "test_group",
        "test_one_rank",
    }
    assert [re.sub(r"group '\w+'", "group", leak) for leak in leaks(result)] == [
        "test_a.py::test_group left process group on rank 0",
        "test_a.py::test_group left process group on rank 1",
        "test_a.py::test_one_rank left thread 'stray' on rank 1",
    ]


def test_what_a_wide_fixture_starts_in_its_teardown_is_its_leak(suite):
    suite.write(
        test_it="""
        def start(name):
            threading.Thread(target=time.sleep, args=[99], name=name, daemon=True).start()
        @pytest.fixture(scope="session")
        def outer():
            yield
            start("late")
        @pytest.fixture(scope="module", params=["a", "b"])
        def inner(outer, request):
            request.addfinalizer(lambda: start(request.param))
        def test_it(inner): pass
        """
    )
    result = suite.run("--muster-workers=1", "--muster-leaks=fail", "-o", "muster_leak_grace=0")
    assert result.code == 1
    for owner, thread in [
        ("session fixture 'outer'", "late"),
        ("module fixture 'inner'", "a"),
        ("module fixture 'inner'", "b"),
    ]:
        assert f"the {owner} left thread '{thread}'" in result.output

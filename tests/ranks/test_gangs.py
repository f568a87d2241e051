"""The gang machinery, on the `env` back end, which imports no framework."""

import json
import textwrap

import pytest

from support.time_limits import clock_starts_after

pytestmark = pytest.mark.forked_runs

RUNNERS = {
    "preload": ["--muster", "--muster-workers=2", "--muster-start=preload"],
    "fork": ["--muster", "--muster-workers=2", "--muster-start=fork"],
    "spawn": ["--muster", "--muster-workers=2", "--muster-start=spawn"],
    "plain": [],
    "xdist": ["-pxdist", "-n2"],
}
ranks = "import functools; ranks = functools.partial(pytest.mark.ranks, backend='env')\n"


@pytest.fixture(params=RUNNERS)
def runner(request):
    return RUNNERS[request.param]


# Ranks that `spawn` starts are slow to come, and are then supervised like any others.
without_spawn = pytest.mark.parametrize(
    "runner", [name for name in RUNNERS if name != "spawn"], indirect=True
)


@pytest.fixture
def write(suite):
    return lambda source: suite.write(test_it=ranks + textwrap.dedent(source))


def test_every_way_to_mark_a_test(suite, write, runner):
    write("""
        import unittest

        @ranks(2, 3)
        @pytest.mark.parametrize("unpicklable", [lambda: 0], ids=["lambda"])
        def test_function(rank, world_size, unpicklable): note("function", world_size, rank)
        @ranks()
        @pytest.mark.parametrize("world_size", [1, 2])
        def test_adopted(rank, world_size): note("adopted", int(os.environ["WORLD_SIZE"]), rank)
        @ranks(2)
        class TestClass:
            def test_method(self, rank): note("class", 2, rank)
        @ranks(1, 2)
        class Case(unittest.TestCase):
            def test_case(self): note("case", int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]))
        def test_ordinary(): assert "RANK" not in os.environ
    """)
    suite.write(
        test_module="""
        pytestmark = pytest.mark.ranks(2, backend="env")
        def test_in_module(rank): note("module", 2, rank)
    """
    )
    result = suite.pytest(*runner)
    assert (result.code, result.summary) == (0, "9 passed")
    assert {"test_function[lambda-3]", "test_case[2]", "test_method"} < set(result.verdicts)
    for kind, sizes in {
        "function": [2, 3], "adopted": [1, 2], "class": [2], "case": [1, 2], "module": [2],
    }.items():  # fmt: skip
        assert sorted(suite.notes(kind)) == [(size, rank) for size in sizes for rank in range(size)]


@pytest.mark.representative
@without_spawn
def test_one_verdict(suite, write, runner):
    write("""
        pytestmark = ranks(2)
        @pytest.fixture
        def bad_setup(rank): assert rank == 0
        @pytest.fixture
        def bad_teardown(rank):
            yield
            assert rank == 0

        def test_one_raises(rank):
            print("output of", rank)
            time.sleep(0 if rank else 120)
            assert [rank] == [0]
        def test_one_dies_after_the_other_passed(rank):
            touch("passed") if rank == 0 else (wait_for("passed"), segfault())
        def test_one_exits_quietly(rank): rank and os._exit(0)
        def test_all_skip(): pytest.skip("no")
        def test_one_skips(rank): rank and pytest.skip("only me")
        def test_setup(bad_setup): pass
        def test_teardown(bad_teardown): pass
        @pytest.mark.xfail(strict=True)
        def test_expected_on_one(rank): assert rank == 0
        @pytest.mark.xfail(strict=True)
        def test_unexpected_pass(): pass
        def test_passes(): pass
    """)
    result = suite.pytest(*runner)
    assert result.verdicts == {
        "test_one_raises": "failure", "test_one_dies_after_the_other_passed": "failure",
        "test_one_exits_quietly": "failure", "test_all_skip": "skipped", "test_one_skips": "failure",
        "test_setup": "error", "test_teardown": "error", "test_expected_on_one": "xfailed",
        "test_unexpected_pass": "failure", "test_passes": "passed",
    }  # fmt: skip
    assert result.text("test_one_raises").lstrip().startswith("rank 1 of 2 failed first")
    assert "At index 0 diff: 1 != 0" in result.text("test_one_raises")
    assert "output of 1" in result.output
    assert "rank 1 of 2 was killed by SIGSEGV" in result.text(
        "test_one_dies_after_the_other_passed"
    )
    assert "rank 1 skipped (only me); rank 0 passed: the ranks disagree" in result.output


def test_a_rank_that_is_slow_to_stop_is_still_torn_down(suite, write):
    write("""
        import ctypes
        @pytest.fixture
        def resource(rank):
            yield
            note(rank)
        @ranks(2)
        def test_it(resource, rank):
            if rank == 0:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                touch("deaf")
                ctypes.PyDLL(None).usleep(600_000)
            wait_for("deaf")
            assert rank == 0
    """)
    assert suite.run().verdicts == {"test_it": "failure"}
    assert sorted(suite.notes()) == [(0,), (1,)]


@pytest.mark.parametrize("size", [2, 3])
def test_a_crash_is_blamed_even_if_its_echo_is_heard_first(suite, write, size):
    write(f"""
        @ranks({size})
        @pytest.mark.xfail(raises=ConnectionError)
        def test_it(rank):
            if rank == 1:
                os.system(
                    "touch dying; until [ -e heard ]; do sleep 0.01; done; "
                    f"sleep 0.1; kill -SEGV {{os.getpid()}}; sleep 60"
                )
            rank == 2 and time.sleep(60)  # it fails too, but only because it is stopped
            wait_for("dying")
            touch("heard")
            raise ConnectionError("Connection reset by peer")
    """)
    result = suite.run()
    assert result.verdicts == {"test_it": "failure"}
    assert f"rank 1 of {size} was killed by SIGSEGV" in result.text("test_it")


def test_a_failed_subtest_on_one_rank_fails_the_test(suite, write):
    if not hasattr(pytest, "Subtests"):
        pytest.skip("pytest has subtests from version 9")
    write("""
        @ranks(2)
        def test_it(subtests, rank):
            with subtests.test(): assert rank == 0
            note("went on")
    """)
    assert suite.run().verdicts == {"test_it": "failure"}
    assert len(suite.notes()) == 2


def test_a_gang_is_reused_until_a_test_fails(suite, write, runner):
    write("""
        @pytest.fixture(scope="module")
        def wide(rank): note("built", rank)
        @ranks(2)
        @pytest.mark.xdist_group("all")
        @pytest.mark.parametrize("number", range(1, 13))
        def test_it(wide, rank, number):
            rank and note("ran", number, os.getpid())
            assert (rank, number) != (1, 6)
    """)
    grouped = ["--dist=loadgroup"] * ("-n2" in runner)
    assert suite.pytest(*runner, *grouped, "-Wignore").summary == "1 failed, 11 passed"
    pids = dict(suite.notes("ran"))
    assert pids[1] == pids[6] != pids[7] == pids[12]
    assert len(suite.notes("built")) == 4


def test_ranks_meet_before_teardown_and_share_a_folder(suite, write):
    write("""
        import unittest
        @pytest.fixture
        def checked(gang_tmp_path):
            assert list(gang_tmp_path.iterdir()) == []
            yield
            assert (gang_tmp_path / "late").exists()
        @ranks(2)
        @pytest.mark.parametrize("again", range(2))
        def test_it(checked, rank, gang_tmp_path, tmp_path, again):
            note(str(tmp_path))
            if rank:
                wait_for(f"ready{again}"), time.sleep(0.2), (gang_tmp_path / "late").touch()
            touch(f"ready{again}")
        @ranks(2)
        class Case(unittest.TestCase):
            def tearDown(self): assert (ROOT / "late").exists()
            def test_case(self):
                if os.environ["RANK"] == "1": time.sleep(0.2), touch("late")
    """)
    assert suite.run().summary == "3 passed"
    assert len(set(suite.notes())) == 4


def test_ranks_get_torchruns_variables(suite, write):
    write("""
        @ranks(2)
        def test_it(): note(dict(os.environ))
    """)
    suite.run()
    first, second = sorted((env for (env,) in suite.notes()), key=lambda env: env["RANK"])
    assert second.items() >= {
        "RANK": "1", "LOCAL_RANK": "1", "ROLE_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2",
        "NODE_RANK": "0", "GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": first["MASTER_PORT"], "TORCHELASTIC_RESTART_COUNT": "0",
    }.items()  # fmt: skip


def test_a_rank_read_at_import_is_right(suite, write):
    write("""
        RANK = int(os.getenv("RANK", 0))
        @ranks(2)
        def test_it(rank): assert RANK == rank
        def test_ordinary(): pass
    """)
    assert suite.run_in_workers().code == 0


@pytest.mark.representative
def test_a_timeout_groups_identical_stacks(suite, write):
    suite.write(conftest=clock_starts_after("test_it", *"0123"))
    write("""
        # Unlike `touch`, `mkdir` adds no frame to a stack.
        def usual(sign): os.mkdir(sign), time.sleep(120)
        def odd(sign): os.mkdir(sign), time.sleep(120)
        @ranks(4)
        @pytest.mark.timeout(0.3, func_only=True)
        def test_it(rank): (odd if rank == 2 else usual)(f"{ROOT}/{rank}")
    """)
    text = suite.run().text("test_it")
    assert "stacks of ranks 0, 1, 3" in text
    assert "stacks of rank 2" in text


@without_spawn
def test_a_suites_own_markers_start_ranks(suite, runner):
    suite.ini("""
        muster_markers =
            world_size: ranks(backend="env")
            pair: ranks(2, backend="env")
    """)
    suite.write(
        test_it="""
        def size(): return int(os.getenv("WORLD_SIZE", 0))
        @pytest.mark.world_size(2)
        def test_one(): note("one", size())
        @pytest.mark.world_size([1, 2])
        def test_list(): note("list", size())
        @pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.world_size(2))])
        def test_parameter(world_size): note("parameter", size())
        @pytest.mark.pair
        def test_pair(): note("pair", size())
    """
    )
    assert suite.pytest(*runner, "--strict-markers").summary == "6 passed"
    found = {kind: sorted(suite.notes(kind)) for kind in ("one", "list", "parameter", "pair")}
    assert found == {
        "one": [(2,), (2,)], "list": [(1,), (2,), (2,)], "parameter": [(0,), (2,), (2,)],
        "pair": [(2,), (2,)],
    }  # fmt: skip


@pytest.mark.parametrize("runner", [RUNNERS["fork"], RUNNERS["preload"], []])
def test_coverage_has_every_rank_even_of_a_gang_that_was_killed(suite, write, runner):
    suite.plugins.append("pytest_cov")
    suite.file("measured.py", "".join(f"def f{n}():\n    return {n}\n" for n in range(3)))
    write("""
        import measured
        pytestmark = ranks(2)
        def test_covers(rank): getattr(measured, f"f{rank}")()
        def test_dies(): os.abort()
    """)
    suite.pytest(*runner, "--cov=measured", "--cov-report=json")
    report = json.loads((suite.root / "coverage.json").read_text())
    assert report["files"]["measured.py"]["missing_lines"] == [6]


@pytest.mark.parametrize("runner", [RUNNERS["fork"], []])
def test_a_bad_marker_is_the_error_of_its_test_alone(suite, write, runner):
    suite.install(sitecustomize="import sys; sys.modules['jax'] = None")
    write("""
        @ranks(0)
        def test_size(): pass
        @ranks(2, "4")
        def test_text(): pass
        @ranks()
        def test_none(): pass
        @ranks(2, backend="glue")
        def test_backend(): pass
        @ranks(2, backend="jax")
        def test_missing(): pass
        @ranks(2, backend="nccl")
        def test_no_gpus(): pass
        def test_fine(): pass
    """)
    suite.env["CUDA_VISIBLE_DEVICES"] = ""
    result = suite.pytest(*runner)
    assert result.summary == "1 passed, 1 skipped, 5 errors"
    for name, fix in {
        "size": "0 is not a number of ranks; give whole numbers",
        "text": "'4' is not a number of ranks",
        "none": "ranks() has no size; write ranks(2)",
        "backend": "unknown back end 'glue'; use one of gloo, nccl, mpi, jax, env",
        "missing": "the jax back end needs jax; run: pip install jax",
    }.items():
        assert f"test_it.py::test_{name}: {fix}" in result.text(f"test_{name}")
    assert "needs 2 GPUs; 0 visible" in result.text("test_no_gpus")


def test_a_hook_adds_a_back_end_and_a_failure_to_join_fails_its_test(suite, write):
    suite.write(
        conftest="""
        def pytest_muster_backends():
            return {"own": lambda rank, size: note(rank, size), "broken": lambda rank, size: 1 / rank}
    """
    )
    write("""
        @ranks(2, backend="own")
        def test_own(): pass
        @ranks(2, backend="broken")
        def test_broken(): pass
    """)
    result = suite.run()
    assert result.verdicts == {"test_own": "passed", "test_broken": "error"}
    assert sorted(suite.notes()) == [(0, 2), (1, 2)]
    assert "ZeroDivisionError" in result.text("test_broken")


def test_fixtures_of_the_host_process_are_torn_down_around_a_gang(suite, write):
    write("""
        @pytest.fixture(scope="module")
        def wide():
            yield
            note("torn down")
        def test_here(wide): pass
        @ranks(2)
        def test_there(): pass
    """)
    suite.write(test_later="def test_later(): note('later')")
    assert suite.pytest().summary == "3 passed"
    assert suite.notes() == [("torn down",), ("later",)]


@pytest.mark.parametrize("runner", [RUNNERS["fork"], []])
def test_reruns_repeat_a_test_on_a_new_gang(suite, write, runner):
    suite.plugins.append("rerunfailures")
    write("""
        @ranks(2)
        @pytest.mark.flaky(reruns=1)
        def test_it(rank): assert not (rank and first_time("failed"))
    """)
    assert suite.pytest(*runner).verdicts == {"test_it": "passed"}


def test_an_xfail_on_one_rank_hides_no_failure_of_another(suite, write):
    write("""
        pytestmark = ranks(2)
        @pytest.fixture
        def bad_teardown(rank):
            yield
            assert rank == 0
        @pytest.mark.parametrize("late", "01")
        def test_teardown(bad_teardown, rank, late):
            time.sleep(0.1 * (rank == int(late))), pytest.xfail("known")
        def test_later(rank):
            if rank == 0:
                touch("gave up"), pytest.xfail("known")
            wait_for("gave up"), time.sleep(0.3)
            assert False
    """)
    assert suite.run().summary == "1 failed, 2 xfailed, 2 errors"

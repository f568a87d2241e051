import contextlib
import importlib.util
import socket
from pathlib import Path

import pytest

from support.mpi import MPICH, OPEN_MPI_4, use_mpi
from support.network import confine

pytestmark = [pytest.mark.slow, pytest.mark.forked_runs]

TORCH = "\n        import torch, torch.distributed as dist\n"
# This imports torch once and not twice, for tests in which it cannot matter how ranks start.
FORK = "--muster-start=fork"
LOOPBACK_ONLY = """
    import psutil
    @pytest.fixture(autouse=True)
    def listens_on_loopback_only():
        yield
        for process in psutil.Process(), *psutil.Process().children(recursive=True):
            for connection in process.net_connections():
                if connection.status == "LISTEN":
                    assert connection.laddr.ip in ("127.0.0.1", "::1", "::ffff:127.0.0.1")
"""


@pytest.fixture(autouse=True)
def conftest(suite):
    suite.write(conftest=LOOPBACK_ONLY)


@pytest.mark.parametrize("runner", [["--muster"], []])
def test_gloo(suite, runner):
    suite.write(
        test_it=TORCH
        + """
        import numpy.random, random
        @pytest.fixture(scope="session")
        def early(): assert dist.is_initialized()
        @pytest.mark.ranks(2, 5)
        def test_all_reduce(early, rank, world_size):
            total = torch.tensor(rank)
            dist.all_reduce(total)
            assert total == sum(range(world_size))
        @pytest.mark.ranks(2)
        def test_unseeded(): note(torch.rand(1).item(), numpy.random.rand(), random.random())
    """
    )
    assert suite.pytest(*runner).summary == "3 passed"
    assert all(one != other for one, other in zip(*suite.notes(), strict=True))


def test_generators_that_the_suite_seeded_agree(suite, start):
    suite.write(
        test_it=TORCH
        + """
        import numpy.random
        torch.manual_seed(3), numpy.random.seed(3)
        @pytest.mark.ranks(2)
        def test_seeded(): note(torch.rand(1).item(), numpy.random.rand())
    """
    )
    assert suite.run_in_workers(start).code == 0
    first, second = suite.notes()
    assert first == second


def test_a_rank_that_never_enters_the_barrier_leads_the_report(suite):
    suite.write(
        test_it=TORCH
        + """
        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("how", ["raises", "segfaults", "skips", "returns"])
        def test_it(rank, how):
            if rank == 1:
                assert how != "raises"
                how == "segfaults" and segfault()
                how == "skips" and pytest.skip("not here")
                return
            dist.barrier()
        @pytest.mark.ranks(3)
        @pytest.mark.timeout(3)
        def test_hang(rank):
            time.sleep(120 if rank == 1 else 0)
            dist.barrier()
    """
    )
    result = suite.run(FORK, "--muster-workers=8")
    assert set(result.verdicts.values()) == {"failure"}
    for how, lead in {
        "raises": "rank 1 of 2 failed first (rank 0 stopped)",
        "segfaults": "rank 1 of 2 was killed by SIGSEGV",
        "skips": "rank 1 skipped (not here); rank 0 waited in barrier at test_it.py:",
        "returns": "rank 1 had finished the test; rank 0 waited in barrier at test_it.py:",
    }.items():
        assert result.text(f"test_it[{how}]").lstrip().startswith(lead)
    assert "by peer" not in result.output
    assert "rank 1 never reached that collective; ranks 0, 2 waited in barrier" in result.output


def test_a_slow_rank_is_not_taken_for_a_stuck_one(suite):
    suite.write(
        test_it=TORCH
        + """
        @pytest.mark.ranks(3)
        def test_it(rank):
            pair = dist.new_group([1, 2])
            if rank:
                time.sleep(3 if rank == 2 else 0)
                dist.barrier(pair)
    """
    )
    assert suite.run(FORK).summary == "1 passed"


def test_a_counter_that_gloo_left_behind_is_not_an_open_collective(suite):
    suite.write(
        test_it=TORCH
        + """
        import pickle
        from pytest_muster.frameworks.backends.torch_group import _becomes_idle
        native = torch._C._distributed_c10d

        def lagging(*arguments, dump=native._dump_fr_trace):
            trace = pickle.loads(dump(*arguments))
            for status in trace["pg_status"].values():
                status["last_completed_collective"] = 1
            return pickle.dumps(trace)

        @pytest.mark.ranks(2)
        def test_it(rank, monkeypatch):
            monkeypatch.setattr(native, "_dump_fr_trace", lagging)
            dist.barrier(), dist.barrier()
            while not _becomes_idle(): pass
            rank and wait_for("looked")
            work = dist.barrier(async_op=True)
            assert rank or not _becomes_idle()
            touch("looked"), work.wait()
    """
    )
    assert suite.run(FORK, "--muster-timeout=60").summary == "1 passed"


def test_nothing_stray_reaches_the_next_test(suite):
    suite.write(
        test_it=TORCH
        + """
        kept, mess = [], torch.full([1], 99.0)
        STRAYS = {
            "none": lambda rank: dist.send(mess, 1) if rank == 0 else dist.recv(mess, 0),
            "collective": lambda rank: rank or dist.all_reduce(mess, async_op=True),
            "messages": lambda rank: dist.isend(mess, 1 - rank),
            "destroyed": lambda rank: dist.destroy_process_group(),
            "made anew": lambda rank: (dist.destroy_process_group(), dist.init_process_group("gloo")),
        }
        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("step", ["leaves", "next"])
        @pytest.mark.parametrize("stray", STRAYS)
        def test_it(rank, stray, step):
            rank and note(stray, os.getpid())
            if step == "leaves":
                return kept.append(STRAYS[stray](rank))
            value = torch.ones(1)
            dist.all_reduce(value)
            dist.send(value, 1) if rank == 0 else dist.recv(value, 0)
            assert value == 2
    """
    )
    assert suite.run("--muster-timeout=60").summary == "10 passed"
    gangs = [
        len(set(suite.notes(stray))) for stray in ("none", "collective", "messages", "destroyed")
    ]
    assert gangs == [1, 2, 2, 2]


def test_gangs_side_by_side_with_the_usual_port_taken(suite):
    suite.write(
        test_it=TORCH
        + """
        @pytest.mark.ranks(2, backend="env")
        @pytest.mark.parametrize("number", range(8))
        def test_it(rank, number):
            touch(f"started{number}")
            for other in range(8): wait_for(f"started{other}", 120)
            dist.init_process_group("gloo")
            total = torch.tensor(number)
            dist.all_reduce(total)
            assert total == 2 * number
    """
    )
    with socket.socket() as taken:
        with contextlib.suppress(OSError):  # then it is taken already
            taken.bind(("127.0.0.1", 29500))
        assert suite.run(FORK, "--muster-workers=16").summary == "8 passed"


def test_tests_can_make_and_destroy_their_own_groups_in_one_gang(suite):
    suite.write(
        test_it=TORCH
        + """
        @pytest.mark.ranks(2, backend="env")
        @pytest.mark.parametrize("number", range(3))
        def test_it(number):
            note(os.getpid())
            dist.init_process_group("gloo")
            dist.barrier()
            dist.destroy_process_group()
    """
    )
    assert suite.run("--muster-timeout=60").summary == "3 passed"
    assert len(set(suite.notes())) == 2


def test_the_store_is_on_loopback_when_a_test_is_the_first_to_import_torch(suite):
    suite.write(
        test_it="""
        import psutil

        @pytest.mark.ranks(2, backend="env")
        @pytest.mark.parametrize("number", range(2))
        def test_it(number):
            import torch.distributed as dist
            dist.init_process_group("gloo")
            own = psutil.Process().net_connections()
            assert {each.laddr.ip for each in own if each.status == "LISTEN"} == {"127.0.0.1"}
            dist.barrier()
            dist.destroy_process_group()
    """
    )
    assert suite.run("--muster-timeout=120").summary == "2 passed"


def test_torch_is_imported_for_a_suite_that_has_not(suite):
    suite.write(
        test_it="""
        @pytest.mark.ranks(2)
        def test_it(): assert sys.modules["torch.distributed"].get_backend() == "gloo"
    """
    )
    assert suite.run().summary == "1 passed"


@pytest.mark.parametrize(
    ("library", "imported"),
    [(MPICH, "from mpi4py import MPI"), (MPICH, ""), (OPEN_MPI_4, "from mpi4py import MPI")],
)
def test_mpi(suite, library, imported):
    use_mpi(suite, library)
    confine(suite)
    suite.env["OMPI_MCA_oob_tcp_if_include"] = "lo"  # for the import during collection
    suite.write(
        test_it=f"""
        {imported}
        pytestmark = pytest.mark.ranks(2, backend="mpi")
        @pytest.fixture
        def world():
            from mpi4py import MPI
            yield MPI.COMM_WORLD
            for line in open("/proc/self/maps"):
                if "/dev/shm/" in line: note("shared", line.split()[5])
        def test_stray(world, rank):
            rank or world.bcast("stray")
            note("pid", os.getpid())
        def test_next(world, rank):
            assert (world.rank, world.bcast("fresh"), world.allreduce(1)) == (rank, "fresh", 2)
            note("pid", os.getpid())
        def test_crash(world, rank): segfault() if rank else world.Barrier()
        def test_early(world, rank): assert rank or world.recv(source=1)
        @pytest.mark.ranks(4, backend="mpi")
        def test_four(world): assert world.allreduce(1) == 4
    """
    )
    result = suite.run()
    assert result.summary == "2 failed, 3 passed"
    assert "rank 1 of 2 was killed by SIGSEGV" in result.text("test_crash")
    assert "rank 1 had finished the test; rank 0 waited in test_it.py" in result.text("test_early")
    assert len(set(suite.notes("pid"))) == 2
    assert not any(Path(file).exists() for (file,) in suite.notes("shared"))


def test_an_mpi_rank_that_reads_its_own_socket_is_not_out_of_step(suite):
    suite.write(
        test_it="""
        import socket
        @pytest.mark.ranks(2, backend="mpi")
        def test_it(rank):
            ours, theirs = socket.socketpair()
            threading.Timer(0 if rank else 3, theirs.send, [b"."]).start()
            assert ours.recv(1) == b"."
    """
    )
    assert suite.run().summary == "1 passed"


@pytest.mark.parametrize("at_import", ["", "jax.numpy.ones(1)"])
def test_jax(suite, at_import):
    if not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    suite.write(
        test_it=f"""
        import jax
        from jax.experimental.multihost_utils import process_allgather
        {at_import}
        pytestmark = pytest.mark.ranks(2, backend="jax")
        def test_gather(rank): assert process_allgather(jax.numpy.array(rank)).tolist() == [0, 1]
        @pytest.fixture
        def slow_teardown(rank):
            yield
            rank and time.sleep(0.3)  # time to notice that rank 0 was killed
            note("torn down", rank)
        def test_fails(rank, slow_teardown):
            rank and time.sleep(0.2)  # so that rank 0 is stuck, and gets killed
            assert rank == 0
            process_allgather(jax.numpy.array(rank))
        def test_after(): assert jax.process_count() == 2
    """
    )
    result = suite.run()
    assert result.summary == "1 failed, 2 passed"
    assert "rank 1 of 2 failed first" in result.text("test_fails")
    assert (1,) in suite.notes("torn down")


def test_the_jax_coordinator_outlives_signals_to_the_job(suite):
    if not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    suite.write(
        test_it="""
        import jax, psutil
        @pytest.mark.ranks(2, backend="jax")
        def test_it(rank):
            if rank == 0:
                (coordinator,) = psutil.Process().children()
                for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                    coordinator.send_signal(number)
                time.sleep(0.3)
                assert coordinator.status() != psutil.STATUS_ZOMBIE
        """,
    )
    assert suite.run().summary == "1 passed"


def test_a_failure_leads_even_when_teardown_then_stalls(suite):
    suite.write(
        test_it=TORCH
        + """
        @pytest.fixture
        def uneven(rank):
            yield
            rank and dist.barrier()
        @pytest.mark.ranks(2)
        def test_it(uneven, rank):
            touch(str(rank)), wait_for("0")
            assert rank == 0
            time.sleep(60)
    """
    )
    text = suite.run(FORK).text("test_it")
    assert text.lstrip().startswith("rank 1 of 2 failed first")
    assert text.count("in uneven") == 1  # asked for its stack once, and then killed

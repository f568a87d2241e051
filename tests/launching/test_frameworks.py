import importlib.util
import json
import os
import shlex

import pytest

from support.clusters import mapping
from support.mpi import MPICH, OPEN_MPI_4, OPEN_MPI_5, use_mpi
from support.network import keep_few_variables, skip_unless_confined

pytestmark = pytest.mark.slow


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


TORCH = """
    import os, sys, psutil, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if rank == 1 and "fail" in sys.argv:
        raise ValueError("a bad batch")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    model(torch.full((2, 4), float(rank))).sum().backward()
    dist.all_reduce(model.weight.grad)
    model.weight.data -= 0.1 * model.weight.grad
    print("gradient", model.weight.grad.sum().item())
    port = int(os.environ["MASTER_PORT"])
    servers = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN"]
    print("store at", *(address for address, number in servers if number == port))
    dist.barrier()
    dist.destroy_process_group()
"""
MPI = """
    import os, signal, sys, kit, psutil
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    print("rank", os.environ["MPI_LOCALRANKID"], "sum", world.allreduce(world.rank + 1))
    for each in psutil.Process().memory_maps():
        if each.path.startswith("/dev/shm/") or "_segment." in each.path:
            kit.note("segment", each.path)
    for each in psutil.net_connections():
        if each.status == "LISTEN":
            kit.note("listens", each.laddr.ip)
    kit.note("cores", len(os.sched_getaffinity(0)))
    world.barrier()
    if world.rank == 1:
        exec(sys.argv[1])
    world.barrier()
"""
PADDLE = """
    import sys, paddle, paddle.distributed as dist
    dist.init_parallel_env()
    if dist.get_rank() == 1 and "fail" in sys.argv:
        raise ValueError("a bad batch")
    total = paddle.to_tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total)
    print("rank", dist.get_rank(), "sum", total.item())
    dist.barrier()
"""


@pytest.fixture(autouse=True)
def scripts(suite):
    for name, source in {"train": TORCH, "by_mpi": MPI, "by_paddle": PADDLE}.items():
        suite.file(f"{name}.py", source)


@needs("torch")
def test_torch_meets_on_loopback(muster_launch):
    assert muster_launch("--ranks=2", "train.py")["codes"] == [0, 0]
    for rank in 0, 1:
        assert "gradient 8.0\nstore at 127.0.0.1\n" in muster_launch.log(rank)


@needs("torch")
def test_a_failure_through_torchrun(muster_launch):
    result = muster_launch("--ranks=2", "--launcher=torchrun", "train.py", "fail")
    assert result["failure"].startswith("rank 1 raised ValueError: a bad batch")
    assert 'train.py", line 6' in result["failure"]


@needs("torch")
def test_torchrun_passes_with_its_store_on_loopback(suite, muster_launch):
    show = "import os; print(os.environ['RANK'], os.environ['TORCHELASTIC_RUN_ID']); import train"
    suite.file("show.py", show)
    assert muster_launch("--ranks=2", "--launcher=torchrun", "-m", "show")["codes"] == [0, 0]
    assert "1 none\n" in muster_launch.log(1)
    assert "store at 127.0.0.1\n" in muster_launch.log(0)


@needs("mpi4py")
def test_mpiexec_opens_no_port_however_many_variables_there_are(suite, muster_launch):
    skip_unless_confined()
    suite.env |= {f"FILLER{n}": "x" for n in range(300)}
    deed = "assert sum(name.startswith('FILLER') for name in os.environ) == 300"
    assert muster_launch("--ranks=2", "--launcher=mpiexec", "by_mpi.py", deed)["codes"] == [0, 0]
    assert set(suite.notes("listens")) <= {("127.0.0.1",)}


def test_a_launcher_that_opens_ports_must_be_allowed(suite, muster_launch):
    skip_unless_confined()
    muster_launch.prelude = (
        "from pytest_muster.frameworks.backends import mpi; mpi.find_mpiexec = lambda: '/bin/false'"
    )
    assert "--open-ports" in muster_launch.refusal("--launcher=mpiexec", "by_mpi.py")
    allowed = muster_launch("--launcher=mpiexec", "--open-ports", "by_mpi.py")
    assert allowed["failure"].startswith("mpiexec exited with status 1")


@needs("torch")
def test_two_machines_meet(suite, muster_launch, gpus):
    skip_unless_confined()  # or the fixed port may be taken
    suite.file("mapping.json", json.dumps(mapping({1: 0}, {0: 1})))
    suite.env["GLOO_SOCKET_IFNAME"] = "lo"
    first, second = (
        shlex.join(muster_launch.line("--mapping=mapping.json", f"--host={host}", "train.py"))
        for host in ("127.0.0.1", "127.0.0.2")
    )
    both = muster_launch.start_command(["sh", "-c", f"{first} & {second} && wait $!"])
    assert muster_launch.finish(both).returncode == 0
    assert "gradient 8.0\nstore at 127.0.0.2\n" in muster_launch.log(1)


@needs("mpi4py")
@pytest.mark.parametrize(
    ("library", "deed", "words"),
    [
        (MPICH, "pass", None),
        (MPICH, "os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed by SIGKILL"),
        (MPICH, "world.Abort(7)", "Abort(7)"),
        (MPICH, "sys.exit(3)", "Abort(3)"),
        (MPICH, "1 / 0", "rank 1 raised ZeroDivisionError"),
        (OPEN_MPI_4, "pass", None),
        (OPEN_MPI_4, "os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed by SIGKILL"),
        (OPEN_MPI_4, "1 / 0", "rank 1 raised ZeroDivisionError"),
        (OPEN_MPI_5, "world.Abort(7)", "rank 1 exited with status 7"),
    ],
)
def test_mpiexec(suite, muster_launch, library, deed, words):
    skip_unless_confined()  # or the machine's own servers would be seen
    keep_few_variables(suite)
    use_mpi(suite, library)
    result = muster_launch("--ranks=2", "--launcher=mpiexec", "by_mpi.py", deed)
    assert words in result["failure"] if words else result["codes"] == [0, 0]
    assert muster_launch.log(1).startswith("rank 1 sum 3\n")
    assert library == OPEN_MPI_5 or set(suite.notes("listens")) <= {("127.0.0.1",)}
    assert suite.notes("cores") == [(len(os.sched_getaffinity(0)),)] * 2
    assert [path for (path,) in suite.notes("segment") if os.path.exists(path)] == []


@needs("paddle")  # from paddlepaddle, which is too large for the `dev` extra
@pytest.mark.parametrize("options", [(), ("--launcher=paddle.distributed.launch", "--open-ports")])
def test_paddle(muster_launch, options):
    assert muster_launch("--ranks=2", *options, "by_paddle.py")["codes"] == [0, 0]
    assert "rank 1 sum 3.0" in muster_launch.log(1)
    assert muster_launch("--ranks=2", *options, "by_paddle.py", "fail")["failed_rank"] == 1

"""Every fenced example in the manual is tried, each page in a small project of its own.

A page's function takes examples by words that they hold. Commands that it leaves are run after it,
and must succeed. Any other example that it leaves fails the test.
"""

import importlib.util
import json
import re
import shlex
import textwrap

import pytest
import yaml

from pytest_muster.scheduling.claims import Claim, Resource, RunBudget, Want
from pytest_muster.sharing import words
from pytest_muster.sharing.entries import RunEntry
from support.network import confine, keep_few_variables, skip_unless_confined
from support.simulated_gpu import Card, Machine
from support.terminal import PseudoTerminal

from .manual import PAGES, ROOT, Page, assert_shows

SCENARIOS = {}
PASSING = "def test_it(): pass"
FAILED_CASE = '<testcase classname="tests.test_ops" name="test_big"><failure/></testcase>'


@pytest.mark.slow
@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_every_example_works(path, suite):
    page = Page(path, suite)
    if scenario := SCENARIOS.get(path.name):
        scenario(page, suite)
    page.run_the_rest()
    assert [example.place for example in page.untried] == [], "try these in this file"


def for_page(name):
    return lambda scenario: SCENARIOS.setdefault(name, scenario)


def require(*modules):
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def add_gpus(suite, *cards):
    machine = Machine(suite.root.parent, cards)
    suite.env = machine.environ(suite.env)
    return machine.uuids


def passed(*names):
    return dict.fromkeys(names, "passed")


@for_page("edit-loop.md")
def edit_loop(page, suite):
    suite.env["XDG_RUNTIME_DIR"] = str(suite.root.parent)
    suite.file("tests/test_model.py", PASSING)
    assert "1 passed" in page.run("muster test")


@for_page("README.md")
def readme(page, suite):
    require("torch")
    add_gpus(suite, Card("24GiB", model="NVIDIA L4"))
    suite.file("test_it.py", PASSING)
    page.run_the_rest()
    page.save("test_it.py", "def test_all_reduce")
    suite.write(
        test_ops="def test_kernel(): segfault()",
        test_ddp="""
        import torch, torch.distributed as dist

        @pytest.mark.ranks(2)
        def test_sync(rank):
            if rank == 0:
                dist.all_reduce(torch.ones(1))
    """,
    )
    result = suite.run()
    assert result.verdicts == passed(
        "test_all_reduce[2]", "test_all_reduce[4]", "test_big_model"
    ) | {
        "test_kernel": "failure",
        "test_sync": "failure",
    }
    assert_shows(page.take("CRASHED"), result.output)


@for_page("getting-started.md")
def getting_started(page, suite):
    page.save("test_first.py", "def test_crash")
    suite.env["PYTEST_ADDOPTS"] += " --muster-workers=2"
    page.run("$ pytest", code=1)
    page.save("pytest.ini", "muster = true")
    assert "workers start by preload" in page.shell("pytest -k sum")


@for_page("sharing.md")
def sharing(page, suite):
    budget, lock = RunBudget(1, 1, {}, frozenset()), Resource("lock", "key")
    holder = RunEntry(Claim(budget, {lock: 1}, {}), 4121, "/home/ann/trainer", {"key": "db"}, {})
    wait = words.describe_wait(Want({lock: 1}, lock, 0), holder, [holder])
    assert_shows(page.take("waiting for"), f"muster: waiting for {wait}".replace("root", "ann"))
    assert '"runs": []' in page.run("muster top")


@for_page("children.md")
def children(page, suite):
    add_gpus(suite, *["24GiB"] * 3)
    page.save("test_it.py", "needs(cold=True)")
    page.save("conftest.py", "_spawn_processes")
    suite.write(
        test_spawning="""
        import simcuda

        class TestSpawning:
            def _spawn_processes(self): pass
            def test_share(self): assert (simcuda.device_count(), os.environ["MUSTER_CPUS"]) == (2, "2")
    """
    )


@for_page("affected.md")
def affected(page, suite):
    suite.env["XDG_STATE_HOME"] = str(suite.root.parent)
    suite.file("test_it.py", PASSING)
    assert "1 deselected" in page.run("=only")


@for_page("debugging.md")
def debugging(page, suite):
    suite.file("test_it.py", "def test_it(): assert False")
    assert "(Pdb) 42" in page.shell(f"printf 'p 42\\nc\\n' | {page.take('--pdb')}", code=1)


@for_page("watch.md")
def watch(page, suite):
    require("watchfiles")
    suite.env["XDG_RUNTIME_DIR"] = suite.env["XDG_STATE_HOME"] = str(suite.root.parent)
    suite.file("tests/test_it.py", PASSING)
    install, command = page.take("muster watch").splitlines()
    page.command(install)
    with PseudoTerminal(shlex.split(command), suite.root, suite.env) as terminal:
        terminal.expect("1 passed")
        terminal.send("q")
        terminal.exit_code()
    page.shell("muster server stop")


@for_page("hardware.md")
def hardware(page, suite):
    assert "skipped" in page.run("--hardware", code=5)


@for_page("containers.md")
@for_page("limits.md")
def with_one_test(page, suite):
    suite.file("test_it.py", PASSING)


@for_page("migrating.md")
def migrating(page, suite):
    require("xdist")
    suite.env["PYTEST_ADDOPTS"] += " -pxdist"
    suite.file("test_it.py", PASSING)
    assert "verdicts that differ: none" in page.run("muster compare")
    add_gpus(suite, *["10GiB"] * 3)
    page.save("pytest.ini", "muster_markers", more="markers = multi_gpu")
    page.save("conftest.py", "def pytest_muster_needs")
    suite.write(
        test_it="""
        import simcuda

        @pytest.mark.world_size(2, backend="env")
        def test_sized(world_size): assert world_size == 2

        @pytest.mark.gpu
        @pytest.mark.serial
        @pytest.mark.standalone
        def test_one(): assert simcuda.device_count() == 1

        @pytest.mark.multi_gpu(num_gpus=2)
        def test_two(): assert simcuda.device_count() == 2
    """
    )
    assert suite.run("--strict-markers").verdicts == passed("test_sized", "test_one", "test_two")


@for_page("running.md")
def running(page, suite):
    add_gpus(suite, Card("24GiB", model="NVIDIA L4"))
    suite.install(
        simcuda=(ROOT / "tests/support/simulated_gpu/site-packages/simcuda.py").read_text(),
        eager="import simcuda\nsimcuda.init()",
    )
    suite.file("tests/helpers.py", "import simcuda\nHAS_FP8 = simcuda.capability() >= (8, 9)")
    suite.file("tests/test_fp8.py", f"import helpers\n{PASSING}")
    suite.file("tests/test_other.py", f"import eager\n{PASSING}")
    assert_shows(page.take("because"), page.run("--muster-timeout"))
    # The rest of the sample depends on torch, on what is installed and on what is slow.
    sample = re.sub(
        r"(?m)^ +(back ends|the mpi|imported once|\d|of which).*", "", page.take("machine:")
    )
    assert_shows(sample, page.shell("muster doctor"))


@for_page("ranks.md")
def ranks(page, suite):
    require("torch")
    page.save("pytest.ini", "muster_markers")
    page.save("conftest.py", "def pytest_itemcollected", "def pytest_muster_backends")
    suite.file("mylib.py", "seats = []\ndef init(*seat): seats.append(seat)")
    page.save("test_it.py", "def test_checkpoint")
    suite.write(
        test_ddp="""
        import mylib, torch, torch.distributed as dist

        @pytest.fixture
        def gloo_group(): return dist.group.WORLD

        def test_by_fixture(gloo_group): assert gloo_group.size() == 2

        @pytest.mark.world_size(2)
        def test_by_size(): assert dist.get_world_size() == 2

        @pytest.mark.distributed
        def test_by_name(): assert dist.get_world_size() == 2

        @pytest.mark.ranks(2, backend="mylib")
        def test_own_back_end(rank): assert mylib.seats == [(rank, 2)]

        @pytest.mark.ranks(2)
        def test_hang(rank):
            if rank == 0:
                dist.all_reduce(torch.ones(1))
    """
    )
    result = suite.run()
    assert result.verdicts == {"test_hang": "failure"} | passed(
        "test_checkpoint[2]", "test_checkpoint[4]", "test_by_fixture", "test_by_size",
        "test_by_name", "test_own_back_end",
    )  # fmt: skip
    assert_shows(page.take("out of step"), result.output)
    assert re.search(r"out of step\nat test_\w+.py:\d+\nrerun: .*::test_hang", result.output)


@for_page("resources.md")
def resources(page, suite):
    add_gpus(suite, *["24GiB"] * 5)
    page.save("pytest.ini", "muster_markers")
    page.save("conftest.py", "llama_70b")
    page.save("test_it.py", "def test_big_model", "def test_fits")
    suite.file(
        "mylib.py", "import simcuda\nkept = []\ndef train(): kept.append(simcuda.allocate('1g'))"
    )
    suite.write(
        test_leases="""
        import simcuda

        @pytest.mark.gpu2
        @pytest.mark.no_xdist
        def test_two(): assert simcuda.device_count() == 2

        def test_llama_70b(): assert simcuda.device_count() == 4
    """
    )
    assert suite.run("--strict-markers", "--muster-memory=16GiB").verdicts == passed(
        "test_big_model", "test_fits", "test_two", "test_llama_70b"
    )


@for_page("selection.md")
def selection(page, suite):
    add_gpus(suite, *[Card(model="NVIDIA H100")] * 2)
    page.save("pytest.ini", "muster_opt_in")
    page.save("waives.txt", "SKIP (bug #12)")
    page.save("disabled.json", "__main__.TestImage")
    page.save("stages.yml", "two_gpus:")
    page.save("durations.json", '"durations"')
    suite.file("nightly.txt", "ops\n")
    suite.file("ops/test_conv.py", "def test_conv(): assert False")
    suite.file("nn/test_nn.py", "def test_attention(): pass\ndef test_small_attention(): pass")
    suite.file("e2e/test_train.py", "def test_train(): pass")
    suite.file(
        "ops/test_mm.py",
        """
        import os, pytest

        class TestMM:
            @pytest.mark.parametrize("layout", ["fp8 row-major"])
            def test_split(self, layout): pass

        def test_batched(): assert False

        class TestImageCUDA:
            def test_resize(self): pass

        @pytest.mark.slow
        def test_slow(): pass

        @pytest.mark.ray
        def test_ray(): assert os.environ["DISABLE_MPI"] == "1"
    """,
    )
    suite.env["RUN_RAY_TESTS"] = "1"
    result = suite.run("--muster-waives=waives.txt", "--muster-waives=disabled.json")
    assert result.verdicts == (
        passed("test_small_attention", "test_train", "test_ray")
        | dict.fromkeys(["test_batched", "test_conv"], "xfailed")
        | dict.fromkeys(
            ["test_split[fp8 row-major]", "test_attention", "test_resize", "test_slow"], "skipped"
        )
    )
    assert "stale" not in result.output
    assert "1 passed" in page.run("stages.yml")
    page.run_the_rest()
    tests = suite.root / "ops/test_mm.py"
    tests.write_text(tests.read_text().replace("batched", "batches"))
    output = page.shell("pytest --muster-waives=waives.txt ops/test_mm.py", code=1)
    assert_shows(page.take("stale waives"), output)


@for_page("ci.md")
def ci(page, suite):
    add_gpus(suite, Card(capability=(9, 0)))
    page.save("cases.txt", "ISOLATION")
    for folder in "tests", "unittest/ops", "unittest/serve", "unittest/fp8":
        suite.file(f"{folder}/test_{folder.rpartition('/')[2]}.py", "def test_small(): pass")
    suite.file("waives.txt", "unittest/serve --maxfail=3 SKIP\nunittest/fp8 SKIP")
    suite.file("durations.json", "{}")
    assert "muster run: 1 passed, 2 skipped" in page.run("-P H100-Nightly")
    page.shell("rm -r reports")

    # Of each recipe, one shard runs. So the merge must say that the others are missing.
    suite.file("waives.txt", "")
    jobs = yaml.safe_load(page.take("runs-on"))["jobs"].values()
    for line in (step["run"] for job in jobs for step in job["steps"] if "run" in step):
        code = 1 if "muster merge" in line else 0
        output = page.command(line.replace("${{ matrix.shard }}", "1"), code=code)
    assert "missing" in output
    assert "1 passed" in output

    # test_recipes.py runs these on a real Slurm, where one is installed.
    assert "1 passed" in page.command(re.sub(r"^srun( --\S+)+", "", page.take("srun --")))
    suite.file("cases.txt", "tests")
    page.save("tests.sbatch", "#SBATCH")
    page.shell("SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=1 bash tests.sbatch")
    install, submit, merge = page.take("sbatch --parsable").splitlines()
    page.command(install)
    assert "tests.sbatch" in submit
    output = page.command(shlex.split(merge)[-1].replace("$job", "7"), code=1)
    assert "missing" in output
    assert "1 passed" in output


@for_page("clusters.md")
def clusters(page, suite):
    suite.file("test_it.py", PASSING)
    page.take("on node-a")  # It takes two nodes to print this, which tests/cluster has.


@for_page("reports.md")
def reports(page, suite):
    suite.write(
        test_ops="""
        def test_skips(): pytest.skip()
        def test_passes(): pass
    """
    )
    page.run("--trace")
    assert json.loads((suite.root / "trace.json").read_text())
    page.run("--junitxml")
    passing = (suite.root / "report.xml").read_text()
    suite.file("second.xml", passing)
    for name in "first.xml", "shards/1.xml":
        suite.file(name, passing.replace("</testsuite>", f"{FAILED_CASE}</testsuite>"))
    page.run("muster merge")
    cases = '<testcase classname="tests.test_ops" name="test_big">{}</testcase>'
    cases += '<testcase classname="tests.test_io" name="test_load">{}</testcase>'
    suite.file("xdist.xml", f"<testsuite>{cases.format('<failure/>', '')}</testsuite>")
    not_run = '<skipped type="muster.not-run" message="not run: stopped"/>'
    suite.file("muster.xml", f"<testsuite>{cases.format('', not_run)}</testsuite>")
    page.run("muster compare", code=1)


@for_page("history.md")
def history(page, suite):
    suite.file("mylib.py", "def tokens_per_second(): return 1234")
    page.save("test_it.py", "def test_throughput")
    assert suite.run().verdicts == passed("test_throughput")
    page.run_the_rest()
    assert "1234" in (suite.root / "metrics.csv").read_text()
    assert "test_throughput" in (suite.root / "durations.json").read_text()


@for_page("hygiene.md")
def hygiene(page, suite):
    suite.file("mylib.py", "seeds = []\nseed = seeds.append\ndtype = 'float32'")
    suite.env["WANDB_PROJECT"] = "real"
    page.save("pytest.ini", "muster_hygiene = true", more="pythonpath = .")
    page.save("conftest.py", "def pytest_muster_seed")
    suite.file(
        "tests/test_io.py",
        """
        import atexit, logging, os, subprocess, threading, mylib, pytest

        @pytest.fixture(scope="module")
        def server(): atexit.register(subprocess.Popen(["sleep", "600"]).kill)

        def test_upload(server):
            threading.Thread(target=threading.Event().wait, name="uploader", daemon=True).start()

        def test_is_clean():
            assert mylib.seeds[-1] == 0 and "WANDB_PROJECT" not in os.environ
            assert logging.getLogger("urllib3").level == logging.WARNING
            assert "CUBLAS_WORKSPACE_CONFIG" in os.environ
    """,
    )
    assert "2 passed" in page.run("$ pytest --muster-leaks")
    (suite.root / "tests/test_io.py").unlink()
    suite.file("test_it.py", PASSING)
    page.run("--muster-hygiene")
    suite.file("tests/test_amp.py", "import mylib\ndef test_double(): mylib.dtype = 'float64'")
    suite.file(
        "tests/test_loss.py", "import mylib\ndef test_dtype(): assert mylib.dtype == 'float32'"
    )
    result = suite.run("--muster-workers=1", "tests")
    assert result.verdicts == {"test_double": "passed", "test_dtype": "failure"}


@for_page("imports.md")
def imports(page, suite):
    for name in "cli", "models":
        suite.file(f"mylib/{name}.py", "")
    suite.file("mylib/__init__.py", "from . import models\nclass Trainer: pass")
    page.save("test_it.py", "def test_import_is_light")
    page.save("pyproject.toml", "[tool.muster.imports]")
    page.shell(
        "git init -q && git -c user.name=test -c user.email=test@example.com commit -qm start"
        " --allow-empty && git update-ref refs/remotes/origin/main HEAD"
    )
    assert suite.run().verdicts == passed("test_import_is_light")
    assert "from mylib import Trainer" in page.shell("muster imports --runs 1")
    # A busy machine must not decide the verdict, so this library surely takes more memory now.
    suite.file("torch.py", "weights = b'1' * 10_000_000")
    suite.file("mylib/models.py", "import torch")
    page.run("--forbid torch", code=1)
    assert "origin/main" in page.run("--against", code=1)


@for_page("launch.md")
def launch(page, suite):
    require("mpi4py")
    keep_few_variables(suite)
    suite.env["PYTEST_ADDOPTS"] = "-pmuster"
    add_gpus(suite, *["10GiB"] * 4)
    for name in "train.py", "mylib/train.py":
        suite.file(name, "import os\nprint('loss', os.environ.get('CUDA_VISIBLE_DEVICES'))")
    page.save("test_it.py", "def test_training")
    page.save("cluster.json", '"machines"')
    page.save("mapping.json", '"ranks": {')
    assert suite.run().verdicts == passed("test_training")
    page.run("is not visible", code=4)
    assert "loss 1,0" in page.shell(
        "muster launch --topology cluster.json --mapping mapping.json train.py"
    )


@for_page("orchestrators.md")
def orchestrators(page, suite):
    require("mpi4py", "ray")
    skip_unless_confined()
    confine(suite)
    keep_few_variables(suite)
    suite.env["HOME"] = str(suite.root)
    # Clusters and pools are slow to start, so one of each serves.
    page.save("pytest.ini", "muster_opt_in", more="muster_ray_scope = module")
    suite.file(
        "mylib.py",
        """
        class LLM:
            def __init__(self, model, orchestrator_type=None): self.kind = orchestrator_type
            def generate(self, prompt): return self.kind
    """,
    )
    page.save("test_pool.py", "def test_total")
    more = """
        @pytest.mark.orchestrators("mpi", "ray")
        def test_cluster(cluster, orchestrator, request):
            assert ("ray_cluster" in request.fixturenames) == (orchestrator == "ray")
    """
    page.save(
        "test_ray.py",
        "def test_task",
        "def test_generate",
        "def cluster",
        more=textwrap.dedent(more),
    )
    assert suite.run("--muster-enable=ray", "--muster-workers=1", "--muster-group=file", "--deselect=test_pool.py::test_total[4]").verdicts == passed(
        "test_total[2]", "test_task", "test_generate[mpi]", "test_generate[ray]",
        "test_cluster[mpi]", "test_cluster[ray]",
    )  # fmt: skip


@for_page("architecture.md")
def architecture(page, suite):
    for diagram in "a gang of one", "══ Ray ══", "PARKING", "a fork of a branch", "waiter":
        page.take(diagram)

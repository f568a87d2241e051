"""The recipes of docs/ci.md, on a real Slurm and under actionlint, where those are installed."""

import os
import shlex
import shutil
import subprocess
import xml.etree.ElementTree as ET
from collections import Counter

import pytest

from support import slurm
from support.simulated_gpu import Machine
from support.suite import Result, wait_until

from .manual import ROOT, Page, examples_in

CI = ROOT / "docs/ci.md"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_the_workflow_passes_actionlint():
    (workflow,) = (example.text for example in examples_in(CI) if "runs-on" in example.text)
    done = subprocess.run(["actionlint", "-"], input=workflow, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Login:
    """A user's shell on the cluster, in a project that has the recipe's files."""

    def __init__(self, prefix, suite):
        self._prefix, self._suite, self.page = prefix, suite, Page(CI, suite)
        inherited = "SLURM", "SBATCH", "SRUN", "SQUEUE", "SCANCEL"
        suite.env = {k: v for k, v in suite.env.items() if not k.startswith(inherited)}
        suite.env = Machine(suite.root.parent, ["10GiB"] * slurm.GPUS).environ(suite.env)
        self.page.save("tests.sbatch", "#SBATCH")
        suite.file("cases.txt", "test_it.py")
        suite.file("waives.txt", "")
        suite.file("durations.json", "{}")

    def run(self, script, code=0):
        return self.page.shell(shlex.join([*self._prefix, "bash", "-ec", script]), code)

    def submit_the_recipe(self):
        """Returns the ids of the array and of the merge."""
        _, *commands = self.page.take("sbatch --parsable").splitlines()
        *_, merge, array = self.run("\n".join([*commands, "echo $job"])).split()
        return array, merge

    def wait_for(self, job, *states):
        """Until the job, or each task of an array, is in one of the states. Returns which."""

        def now():
            return set(self.run(f"squeue --noheader --states=all -o %T -j {job}").split())

        assert wait_until(lambda: now() <= set(states), 120), now()
        return now()

    def output(self, job):
        return (self._suite.root / f"slurm-{job}.out").read_text()

    def report(self, name):
        return Result(0, "", ET.parse(self._suite.root / name).getroot())


@pytest.fixture
def login(suite, tmp_path_factory):
    slurm.skip_unless_possible()
    with slurm.cluster(tmp_path_factory.mktemp("slurm")) as prefix:
        yield Login(prefix, suite)
        assert suite.kill_survivors() == [], "a job left processes behind"


@pytest.mark.slow
def test_srun_runs_a_suite_on_what_it_was_given(login, suite):
    suite.file(
        "tests/test_it.py",
        """
        import pytest, simcuda

        @pytest.mark.needs(gpus=1)
        def test_gpu(): assert simcuda.device_count() == 1

        @pytest.mark.needs(gpus=2)
        def test_more_gpus(): pass

        @pytest.mark.ranks(2, backend="env")
        def test_ranks(world_size): assert world_size == 2

        def test_fails(): assert False
    """,
    )
    command = login.page.take("srun --").strip().replace("--cpus-per-task=4", "--cpus-per-task=1")
    assert "muster: 1 slot, " in login.run(command, code=1)
    assert login.report("report.xml").verdicts == {
        "test_gpu": "passed", "test_more_gpus": "skipped", "test_ranks": "passed",
        "test_fails": "failure",
    }  # fmt: skip


@pytest.mark.slow
def test_a_requeued_task_resumes_and_a_cancelled_one_fails_the_merge(login, suite):
    # Both nodes are this machine, so they have the same cards, and tasks would wait for those.
    suite.env["PYTEST_ADDOPTS"] += " --muster-workers=1 --muster-share=off"
    suite.write(
        test_it="""
        TASK = os.environ["SLURM_ARRAY_TASK_ID"]

        @pytest.mark.parametrize("n", range(24))
        def test_it(n):
            note(TASK, n)
            if TASK in "12" and not first_time(f"began-{TASK}") and first_time(f"held-{TASK}"):
                time.sleep(120)
    """
    )
    array, merge = login.submit_the_recipe()
    suite.wait_for("held-1")
    suite.wait_for("held-2")
    login.run(f"scontrol requeue {array}_1; scancel {array}_2")
    login.wait_for(f"{array}_1", "PENDING")
    # Slurm would hold it back for two minutes, and rejects a restart within the same second.
    login.run(f"sleep 2; scontrol update JobId={array}_1 StartTime=now")
    assert login.wait_for(merge, "COMPLETED", "FAILED") == {"FAILED"}

    assert "1 taken from the run that this one resumed" in login.output(f"{array}_1")
    assert sorted(Counter(suite.notes("1")).values()) == [1, 1, 2]
    assert "1 failed, 1 not run, 22 passed" in login.output(merge)
    assert "shard 2/8" in login.output(merge)
    report, (interrupted,) = login.report(f"runs/{array}.xml"), suite.notes("2")[-1]
    assert "the run received SIGTERM" in report.text(f"test_it[{interrupted}]")
    assert report.junit.find(".//flakyFailure") is None


@pytest.mark.slow
def test_tasks_on_one_machine_each_use_the_cpus_that_they_were_given(login, suite):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    suite.write(
        test_it="""
        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            touch(f"task-{os.environ['SLURM_ARRAY_TASK_ID']}")
            wait_for("task-1")
            wait_for("task-2")
    """
    )
    # Runs that took themselves to be on the same CPU would share this one slot.
    suite.env["PYTEST_ADDOPTS"] += " --muster-workers=1"
    array = login.run("sbatch --parsable --array=1-2 -w one --cpus-per-task=1 tests.sbatch").strip()
    login.wait_for(array, "COMPLETED", "FAILED")
    for task in 1, 2:
        output = login.output(f"{array}_{task}")
        assert "muster run: 1 passed;" in output
        assert "waiting for" not in output

"""The command that a job prints under a failure."""

import re
import shlex
import subprocess

from support.jobs import run_job


def test_it_can_be_pasted_and_enables_what_the_job_did(suite):
    suite.ini("muster_opt_in = ray")
    suite.write(test_it="@pytest.mark.ray\ndef test_fails(): assert 0")
    output = run_job(suite, "--run-ray", "--muster-retries=0").output
    command = shlex.split(re.search(r"\S+ -m pytest --muster .*", output)[0])
    assert command[4:] == [
        "test_it.py::test_fails", "--muster-enable=ray", "-p", "muster", "--muster-retries=0",
    ]  # fmt: skip
    again = subprocess.run(command, cwd=suite.root, env=suite.env, capture_output=True, text=True)
    assert " 1 failed " in again.stdout

"""The doctor foretells how a real run starts."""

import json
import re

import pytest

from support.simulated_gpu import Machine
from support.suite import IN_ONE_PROCESS

TEST = "def test_it(): pass"
RANKED = "@pytest.mark.ranks(2, backend='env')\ndef test_ranked(): pass"


def foretold(suite, *args):
    """The doctor's finding, once a real run has borne it out."""
    plugins = [f"-p{name}" for name in ("muster", *suite.plugins)]
    doctor = suite.muster("doctor", "--json", "--muster-workers=2", *plugins, *args)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    start, run = json.loads(doctor.stdout)["start"], suite.run(*args)
    assert run.code == 0
    mode = re.search(r"workers start by (\w+)", run.output)[1]
    assert start["workers"] == (None if IN_ONE_PROCESS in run.output else mode)
    left_out = re.findall(r"imports (\S+) for itself, because importing it (.*)", run.output)
    assert blamed(start, "preload") == [(f"importing {name}", deed) for name, deed in left_out]
    assert blamed(start, "fork") == re.findall(r"as asked, although (\S+) (.*)", run.output)
    return start


def blamed(start, mode):
    return [
        (each["place"], each["deed"]) for each in start["obstacles"] if each["rules_out"] == mode
    ]


@pytest.mark.parametrize(
    ("library", "deed", "only_for_ranks"),
    [
        ("import simcuda; simcuda.init()", "starts CUDA", False),
        ("threading.Thread(target=time.sleep, args=[99], daemon=True).start()", "starts a thread", False),
        ("'kit' in sys.modules or os._exit(1)", "ends the process", False),
        ("os.getenv('RANK')", "reads RANK, which differs from process to process", True),
    ],
    ids=["CUDA", "thread", "exit", "rank"],
)  # fmt: skip
def test_a_library_that_is_left_out(suite, tmp_path, library, deed, only_for_ranks):
    suite.env = Machine(tmp_path).environ(suite.env) if "CUDA" in deed else suite.env
    suite.install(fine="", library=f"import os, sys, threading, time; {library}")
    suite.write(test_it=f"import fine, library\n{TEST}\n{RANKED}")
    start = foretold(suite)
    assert blamed(start, "preload") == [("importing library", deed)]
    assert start["obstacles"][0]["only_for_ranks"] == only_for_ranks
    assert start["libraries"][0] == "fine"
    assert ("library" in start["libraries"]) == only_for_ranks
    text = suite.muster("doctor", "-pmuster").stdout
    assert "imported once for all: fine" in text
    assert f"not preloaded{' for ranks' * only_for_ranks}: importing library {deed}" in text


def test_a_suite_that_cannot_start_twice(suite):
    lock = (
        "import fcntl; LOCK = open('lock', 'w'); fcntl.flock(LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    )
    suite.write(conftest=lock, test_it=TEST)
    assert foretold(suite)["workers"] is None
    assert "no workers: a worker cannot load the suite" in suite.muster("doctor", "-pmuster").stdout


def test_only_fork_minds_what_the_suite_starts(suite, start):
    thread = "threading.Thread(target=time.sleep, args=[99], daemon=True).start()"
    suite.write(test_it=f"{thread}\n{TEST}")
    found = foretold(suite, start)
    assert found["workers"] == start.partition("=")[2]
    assert blamed(found, "fork") == [("test_it.py", "starts a thread")] * ("fork" in start)


def test_muster_loaded_by_a_conftest_file(suite):
    suite.install(library="")
    suite.write(conftest="import library\npytest_plugins = ['pytest_muster.plugin']", test_it=TEST)
    suite.command = lambda *args, usual=suite.command: [w for w in usual(*args) if w != "-pmuster"]
    assert "library" in json.loads(suite.muster("doctor", "--json").stdout)["start"]["libraries"]
    for _ in "first run", "with history":
        assert suite.run_in_workers().summary == "1 passed"


def test_known_plugins_change_nothing(suite):
    suite.plugins = ["xdist", "pytest_cov", "randomly", "rerunfailures", "timeout", "syrupy"]
    suite.install(library="import os; os.getenv('A')")
    suite.write(test_it=f"import library\n{TEST}")
    start = foretold(suite, "-n2", "--cov=.")
    assert (start["workers"], start["obstacles"]) == ("preload", [])

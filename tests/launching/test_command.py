import json
import signal

import pytest

from support.suite import wait_until

# Not the suite's usual header, which takes the time to import pytest.
HEADER = (
    "import os, signal, subprocess, sys, threading, time\n"
    "from kit import *\n"
    "rank = int(os.environ['RANK'])\n"
)
HANG_WITH_A_DAEMON = (
    "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
    "subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
    "touch(f'up{rank}')\n"
    "time.sleep(600)\n"
)
# The hardest case: by then it has not even heard that the ranks have started.
IT_OVERSLEEPS_ITS_TIMEOUT = (
    "import kit, time\n"
    "from pytest_muster.tools.launch import attempt\n"
    "def oversleep(*_):\n"
    "    kit.wait_for('up0'), kit.wait_for('up1')\n"
    "    attempt.monotonic = lambda: time.monotonic() + 3600\n"
    "attempt.PeakSampler.sample = oversleep\n"
)


def time_limit(name, seconds):
    """A prelude that changes how long the launcher waits for something."""
    module = "from pytest_muster.tools.launch import attempt"
    return f"{module}\nassert attempt.{name}\nattempt.{name} = {seconds}\n"


@pytest.fixture
def script(suite):
    return lambda *lines: suite.file("script.py", HEADER + "\n".join(lines)).name


def test_ranks_get_the_variables_of_torchrun_and_paddle(suite, muster_launch, script):
    suite.env |= {"RANK": "7", "MASTER_PORT": "1"}
    assert muster_launch("--ranks=2", script("note(rank, dict(os.environ))"))["codes"] == [0, 0]
    first, second = (variables for _, variables in sorted(suite.notes()))
    for name in "RANK", "LOCAL_RANK", "PADDLE_TRAINER_ID", "PADDLE_RANK_IN_NODE":
        assert (first[name], second[name]) == ("0", "1")
    assert first["WORLD_SIZE"] == first["PADDLE_TRAINERS_NUM"] == "2"
    assert first["MASTER_PORT"] == second["MASTER_PORT"] != "1"
    assert (first["MASTER_ADDR"], first["OMP_NUM_THREADS"]) == ("127.0.0.1", "1")
    own = [each["PADDLE_CURRENT_ENDPOINT"] for each in (first, second)]
    assert first["PADDLE_TRAINER_ENDPOINTS"].split(",") == own
    assert len(set(own)) == 2


def test_the_script_runs_as_under_plain_python(suite, muster_launch, script):
    suite.install(sitecustomize="THEIRS = True")
    name = script(
        "import sitecustomize",
        "note(__name__, sys.argv, sys.path[0], os.environ['PYTHONPATH'], sitecustomize.THEIRS)",
    )
    arguments = ["--ranks", "a b", "$HOME;", "--", "", "é"]
    assert muster_launch(name, *arguments)["ok"]
    root, path = str(suite.root), suite.env["PYTHONPATH"]
    assert suite.notes() == [("__main__", [name, *arguments], root, path, True)]


def test_a_module(suite, muster_launch, script):
    script("note(rank, sys.argv[1:])")
    assert muster_launch("--ranks", 2, "-m", "script", "--timeout", "x")["ok"]
    assert sorted(suite.notes()) == [(0, ["--timeout", "x"]), (1, ["--timeout", "x"])]


def test_logs_are_appended_to_and_the_first_is_shown(muster_launch, script):
    name = script("print('out', rank)", "print('err', rank, file=sys.stderr)")
    for _ in range(2):
        assert muster_launch.run("--ranks=2", name).stdout == "out 0\nerr 0\n"
    assert muster_launch.log(1) == "out 1\nerr 1\n" * 2


def test_peaks(muster_launch, script):
    result = muster_launch("--ranks=2", script("data = b'x' * (rank * 100 << 20)", "del data"))
    small, large = (rank["peak_memory_bytes"] for rank in result["ranks"])
    assert 0 < small < 50 << 20 < 95 << 20 < large


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("sys.exit(3)", 3, "rank 1 exited with status 3"),
        ("1 / 0", 1, "rank 1 raised ZeroDivisionError: division by zero, and exited with status 1"),
        ("os.kill(os.getpid(), signal.SIGKILL)", -9, "rank 1 was killed by SIGKILL"),
        ("os.killpg(0, signal.SIGKILL)", -9, "rank 1 was killed by SIGKILL"),
        ("segfault()", -11, "in segfault"),
    ],
)
def test_a_failure_stops_the_rest(muster_launch, script, fault, code, words):
    name = script(f"if rank: wait_for('up0'); print('last words'); {fault}", HANG_WITH_A_DAEMON)
    result = muster_launch("--ranks=2", name)
    assert (result["codes"], result["failed_rank"]) == ([-9, code], 1)
    for part in words, "stopped rank 0", "last words":
        assert part in result["failure"]


def test_a_rank_that_only_lost_its_peer_is_not_blamed(muster_launch, script):
    muster_launch.prelude = time_limit("_ROOT_CAUSE_SECONDS", 60)
    name = script(
        "import atexit",
        "if rank: wait_for('lost'); os._exit(5)",
        "atexit.register(touch, 'lost')",
        "raise RuntimeError('Connection closed by peer')",
    )
    assert muster_launch("--ranks=2", name)["failed_rank"] == 1


def test_a_rank_that_raised_cannot_hang_at_its_exit(muster_launch, script):
    muster_launch.prelude = time_limit("_EXIT_SECONDS", 0.1)
    result = muster_launch(script("threading.Timer(600, print).start()", "raise KeyError"))
    assert result["failure"].startswith("rank 0 raised KeyError, and was killed")


def test_an_error_that_is_only_printed_or_is_a_childs_is_no_failure(muster_launch, script):
    name = script(
        "try: 1 / 0",
        "except Exception: sys.excepthook(*sys.exc_info())",
        "if not os.fork(): raise KeyError",
        "os.wait()",
    )
    assert muster_launch(name)["ok"]


def test_a_timeout_shows_where_ranks_were(muster_launch, script):
    muster_launch.prelude = IT_OVERSLEEPS_ITS_TIMEOUT + time_limit("_STACKS_SECONDS", 60)
    result = muster_launch(
        "--ranks=2", "--timeout=3600", "--max-restarts=1", script(HANG_WITH_A_DAEMON)
    )
    assert (result["timed_out"], result["restarts"], result["codes"]) == (True, 0, [-9, -9])
    assert result["failure"].startswith("timed out after 3600 s; stopped ranks 0, 1")
    assert result["failure"].count('script.py", line') == 2


def test_a_passing_script_leaves_no_daemon(muster_launch, script):
    assert muster_launch(script("subprocess.Popen(['sleep', '600'], start_new_session=True)"))["ok"]


def test_a_script_that_kills_its_parent_fails(muster_launch, script):
    name = script("os.kill(os.getppid(), signal.SIGKILL)", "time.sleep(600)")
    assert not json.loads(muster_launch.finish(muster_launch.start("--json", name)).stdout)["ok"]


@pytest.mark.parametrize(("allowed", "ok"), [(1, False), (3, True)])
def test_restarts(muster_launch, script, allowed, ok):
    name = script("sys.exit(rank and int(os.environ['TORCHELASTIC_RESTART_COUNT']) < 2)")
    result = muster_launch("--ranks=2", f"--max-restarts={allowed}", name)
    assert (result["ok"], result["restarts"]) == (ok, min(allowed, 2))


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, -15), (signal.SIGINT, 2)]
)
def test_nothing_outlives_the_command(suite, muster_launch, script, number, code):
    # A suite that runs in the background of a shell inherits an ignored SIGINT.
    suite.install(sitecustomize="import signal; signal.signal(2, signal.default_int_handler)")
    process = muster_launch.start("--ranks=2", script(HANG_WITH_A_DAEMON))
    suite.wait_for("up0")
    suite.wait_for("up1")
    process.send_signal(number)
    assert muster_launch.finish(process).returncode == code
    assert wait_until(lambda: not suite.processes())
    assert list(suite.root.parent.glob("muster-*")) == []


def test_the_command_imports_neither_pytest_nor_a_framework(suite, muster_launch, script):
    suite.install(**dict.fromkeys(["pytest", "torch", "paddle", "numpy"], "raise SystemExit(9)"))
    assert muster_launch("--ranks=2", script())["ok"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "name a script"),
        ("absent.py", "there is no script absent.py"),
        ("--ranks=0 kit.py", "ranks must be a whole number from 1"),
        ("--ranks=127 kit.py", "up to 126 ranks"),
        ("--timeout=nan kit.py", "timeout must be"),
        ("--auto-map kit.py", "--auto-map needs --topology"),
        ("--log-dir=kit.py kit.py", "cannot write"),
        ("--mapping=absent.json kit.py", "absent.json: cannot be read"),
    ],
)
def test_bad_requests(muster_launch, arguments, words):
    assert words in muster_launch.refusal(*arguments.split())

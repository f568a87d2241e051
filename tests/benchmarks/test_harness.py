import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from benchmarks.harness import Bench, CaseFailed, Contender, Figure, ratio, run_case, turns
from benchmarks.suites import Runner, Suite
from benchmarks.verdicts import FAILED, PASSED, PASSED_OR_FAILED

from benchmarks import commands, report, verdicts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")

REPOSITORY = Path(__file__).parents[2]


def scripted(name, *values, **options):
    return Contender(name, iter(values).__next__, **options)


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)


def test_each_round_starts_one_contender_later():
    order = turns([scripted(name) for name in "abc"], rounds=3)
    assert "".join(contender.name for contender in order) == "abcbcacab"


def test_a_slow_contender_can_sit_out_while_the_others_still_alternate():
    order = turns([scripted("a"), scripted("b"), scripted("s", most_rounds=1)], rounds=3)
    assert "".join(contender.name for contender in order) == "absbaab"


def test_ratios_divide_medians_by_the_better_peer(tmp_path):
    ours, slow, fast = Bench(tmp_path).race(
        scripted("ours", 2, 90, 3), scripted("slow", 9, 9, 1), scripted("fast", 6, 5, 7)
    )
    assert ratio(ours, slow, fast, at_most=0.5) == Figure("ours / fast", 0.5, "x", at_most=0.5)
    assert [ratio(ours, fast, at_most=limit).met for limit in (0.5, 0.4)] == [True, False]
    assert [ratio(slow, ours, at_least=limit).met for limit in (3, 4)] == [True, False]
    assert ours.met is None


def test_wrong_verdicts_fail_the_case_and_give_no_ratio(tmp_path):
    suite = Suite(tmp_path, {"test_it::test_good": PASSED, "test_it::test_bad": FAILED})
    suite.write({"test_it.py": "def test_good(): pass\ndef test_bad(): assert False\n"})

    def case(bench):
        lazy = Runner("lazy", ["-k", "good"])
        yield ratio(*bench.race(suite.timed(Runner("honest")), suite.timed(lazy)))

    result = run_case("demo", case, Bench(tmp_path, rounds=1))
    assert result.figures == []
    assert result.failure.startswith("lazy: 1 wrong verdicts: test_it::test_bad is absent")
    assert "FAILED" in report.table([result])


@pytest.mark.parametrize(
    ("cases", "expected", "right"),
    [
        (["<error/>"], FAILED, True),
        (["<failure/>", "<error/>"], FAILED, True),
        (["<failure/>"], PASSED_OR_FAILED, True),
        (["<skipped/>"], PASSED_OR_FAILED, False),
        (["<skipped/>"], PASSED, False),
        (["<skipped type='pytest.xfail'/>"], "skipped", False),
        (["", ""], PASSED, False),
        ([], PASSED_OR_FAILED, False),
    ],
)
def test_each_test_needs_its_one_right_verdict(tmp_path, cases, expected, right):
    junit = tmp_path / "junit.xml"
    listed = "".join(f"<testcase classname='m' name='t'>{case}</testcase>" for case in cases)
    junit.write_text(f"<testsuite>{listed}</testsuite>")
    assert (verdicts.mistakes(verdicts.read(junit), {"m::t": expected}) == []) is right


def test_a_run_inherits_no_state_and_no_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-option")
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / ".muster").mkdir()
    (tmp_path / ".muster" / "learned").touch()
    (tmp_path / "test_it.py").write_text(
        "import os, sys\n"
        "def test_it():\n"
        "    assert 'OMP_NUM_THREADS' not in os.environ and not sys.dont_write_bytecode\n"
        "    assert not os.path.exists('.muster/learned')\n"
    )
    assert Suite(tmp_path, {}).run(Runner("plain")).exit_code == 0


def test_a_hung_run_is_stopped_and_fails(tmp_path):
    with pytest.raises(CaseFailed, match="still running"):
        commands.run(["sleep", "60"], tmp_path, limit=0.1)


@pytest.mark.slow
def test_a_process_left_behind_is_killed_and_fails_the_run():
    finished = python(
        "-c",
        "from benchmarks import commands\n"
        "commands.adopt_orphans()\n"
        "commands.run(['sh', '-c', 'setsid sleep 60 & echo $!'], '.')",
    )
    *_, problem, pid = finished.stderr.splitlines()
    assert problem.endswith("processes left behind: 1")
    assert not psutil.pid_exists(int(pid))


def test_the_command_prints_a_table_and_writes_json(tmp_path):
    path = tmp_path / "figures.json"
    finished = python("-m", "benchmarks", "import", "--rounds=1", f"--json={path}")
    *_, figure = json.loads(path.read_text())["cases"]["import"]["figures"]
    assert f"{figure['value']:.3f} x" in finished.stdout
    assert finished.returncode == (0 if figure["met"] else 1)


@pytest.mark.parametrize("argument", ["nonesuch", "--rounds=0", "--scale=nan", "--json=."])
def test_a_bad_argument_is_named_before_anything_runs(argument):
    finished = python("-m", "benchmarks", argument)
    assert finished.returncode == 2
    assert argument.partition("=")[0] in finished.stderr.splitlines()[-1]

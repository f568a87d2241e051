import json
import shutil
import signal
import xml.etree.ElementTree as ET

import pytest

from support import junit
from support.jobs import SLEEPER, commit, run_job, start_job, wait_until_asleep
from support.recording import stored_runs

CASES = "--cases=cases.txt", "--output-dir=out"
SETTINGS = """
from pytest_muster.config.settings import Settings
def test_settings(pytestconfig):
    found = Settings.read(pytestconfig)
    note(found.retries, found.timeout, found.slots)
"""


def reports(suite):
    """The cases of each report in the output folder, by the name that it gives its case."""
    files = sorted((suite.root / "out").iterdir())
    names = [ET.parse(file).find(".//property[@name='muster.case']") for file in files]
    return {
        file.name if name is None else name.get("value"): junit.children(file)
        for file, name in zip(files, names, strict=True)
    }


def test_each_case_has_a_run_and_a_report(suite):
    suite.write(
        test_a="""
        @pytest.mark.parametrize("size", ["x y", "x/y"])
        def test_size(size): note(os.environ["PYTEST_XDIST_TESTRUNUID"])
        def test_flaky(): assert not first_time("flaky")
        """,
        test_skips="pytest.skip('not here', allow_module_level=True)",
        test_fatal="os._exit(9)",
        test_bad="def test_known(): assert 0\ndef test_shaky(): segfault()",
    )
    lines = [
        "test_a.py::test_size[x y] ISOLATION", "test_a.py::test_size[x/y]", "",
        ' test_a.py  -k "flaky" # twice', "test_a.py -k flaky", "test_skips.py", "test_fatal.py -q",
        "full:H100/test_fatal.py", "test_bad.py -k known -x", "test_bad.py -k shaky UNSTABLE",
    ]  # fmt: skip
    suite.file("cases.txt", "\ufeff" + "\r\n".join(lines))
    suite.file(
        "waives.txt", "full:A10/test_fatal.py  -q SKIP (bug 7)\ntest_bad.py -k known -x XFAIL"
    )
    result = run_job(suite, *CASES, "-S", "waives.txt", "-P", "A10-1")
    assert result.code == 0
    assert reports(suite) == {
        "test_a.py::test_size[x y]": ["test_size[x y]"],
        "test_a.py::test_size[x/y]": ["test_size[x/y]"],
        "test_a.py -k flaky": ["test_flaky flakyFailure"],
        "test_skips.py": ["test_skips skipped"],
        "test_fatal.py -q": ["A10-1/test_fatal.py -q skipped"],
        "test_bad.py -k known -x": ["test_known skipped"],
        "test_bad.py -k shaky": ["test_shaky skipped"],
    }
    assert junit.totals(suite.root / "junit.xml") == (7, 0, 0, 4)
    assert "bug 7" in result.text("A10-1/test_fatal.py -q")
    assert len(set(suite.notes())) == 2
    first = stored_runs(suite.root / ".muster/history.sqlite3")[0]
    assert first.settings.properties["muster.case"] == "test_a.py::test_size[x y]"


def test_cases_that_die_or_select_nothing_are_errors_and_others_still_run(suite):
    suite.write(
        test_quits="os._exit(0)",
        test_dies="subprocess.Popen(['sleep', '120'], start_new_session=True)\nsegfault()",
        test_skips="pytest.skip('not here', allow_module_level=True)",
        test_a="def test_a(): pass",
    )
    nothing = "test_a.py test_skips.py -k typo"
    suite.file("cases.txt", f"test_quits.py\ntest_dies.py\n{nothing}\ngone.py\ntest_a.py")
    result = run_job(suite, *CASES)
    assert result.code == 1
    assert "exited with status 0, and left no report" in result.text("test_quits.py")
    assert "SIGSEGV" in result.text("test_dies.py")
    assert "selects no tests" in result.text(nothing)
    assert "not found: gone.py" in result.text("gone.py")
    assert junit.totals(suite.root / "junit.xml") == (6, 0, 4, 1)
    assert len(reports(suite)) == 5


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("os._exit(0)", 3),
        ("", 5),
        ("def test_a(): pytest.exit('enough', 0)\ndef test_b(): pass", 2),
        ("def test_a(): assert 0", 1),
    ],
)
def test_the_exit_code_and_the_report_are_red_together(suite, source, code):
    suite.write(test_a=source)
    assert run_job(suite).code == code
    assert sum(junit.totals(suite.root / "junit.xml")[1:3]) == 1
    assert len(list(suite.root.glob(".muster/reports/*.xml"))) == 1


def test_forty_crashes_in_parallel_do_not_hide_six_failures(suite):
    suite.write(
        test_a="""
        @pytest.mark.parametrize("n", range(40))
        def test_crowded(n):
            if first_time(f"crashed {n}"):
                os.kill(os.getpid(), signal.SIGKILL)
        @pytest.mark.parametrize("n", range(6))
        def test_real(n): assert 0
        """
    )
    result = run_job(suite, "--muster-workers=2", "--tb=line")
    assert result.code == 1
    assert junit.totals(suite.root / "junit.xml") == (46, 6, 0, 0)
    assert len(result.junit.findall(".//flakyFailure")) == 40


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_a_preempted_job_tells_the_truth_and_is_resumed(suite, number):
    suite.write(
        test_a="def test_a(): note('ran', 'a'); assert 0",
        test_b="def test_b(): note('ran', 'b')" + SLEEPER,
        test_c="def test_c(): note('ran', 'c')",
    )
    cases = suite.file("cases.txt", "test_a.py\ntest_b.py\ntest_c.py\n")
    options = *CASES, "--muster-workers=1", "--muster-retries=0", "--muster-group=file"
    if number == signal.SIGKILL:  # An earlier job's verdicts must not stand in for this one's.
        (suite.root / "asleep").touch()
        run_job(suite, *options)
        (suite.root / "asleep").unlink()
        options = *options, "--muster-resume"
    process = start_job(suite, *options)
    wait_until_asleep(suite)
    process.send_signal(number)
    result = suite.finish(process)
    found = reports(suite)
    assert (len(found), found["test_c.py"]) == (3, ["test_c.py skipped"])
    if number == signal.SIGTERM:
        assert result.code == 2
        assert "SIGTERM" in result.text("test_sleeper")
        assert "not run: the job received SIGTERM" in result.text("test_c.py")
    else:
        assert ["test_b.py error"] in found.values()
        assert result.verdicts == {"run": "error"}
        assert suite.kill_survivors() == []

    suite.forget_notes()
    cases.write_text("test_a.py\ntest_b.py\n")
    assert "1 gone (test_c.py)" in run_job(suite, *options, "--muster-resume").output
    cases.write_text("test_a.py\ntest_b.py\ntest_c.py\n")
    result = run_job(suite, *options, "--muster-resume")
    assert (result.code, suite.notes("ran")) == (1, [("sleeper",), ("c",)])
    assert junit.totals(suite.root / "junit.xml") == (4, 1, 0, 0)
    assert len(reports(suite)) == 3


def test_pytest_gets_one_signal_when_every_process_of_the_job_is_sent_one(suite):
    suite.write(
        conftest="""
        def pytest_collection():
            signal.signal(signal.SIGTERM, lambda *_: note("signal"))
            touch("ready")
            wait_for("notes")
            time.sleep(0.5)
            pytest.exit("that was time enough to pass a signal on")
        """
    )
    process = start_job(suite)
    suite.wait_for("ready")
    for each in suite.processes():  # as Slurm does
        each.terminate()
    assert (suite.finish(process).code, suite.notes()) == (2, [("signal",)])


def test_a_job_is_not_resumed_on_another_commit(suite):
    suite.write(test_a="def test_a(): note(); assert 0\ndef test_b(): pass")
    suite.file("cases.txt", "test_a.py -x --muster-workers=1 --muster-retries=0")
    run_job(suite, *CASES)
    commit(suite)
    result = run_job(suite, *CASES, "--muster-resume")
    assert (result.code, len(suite.notes())) == (4, 1)
    assert "the commit has changed since the job began" in result.output


def test_a_job_that_reached_its_end_is_not_resumed(suite):
    suite.write(test_a="def test_a(): note()", test_b="raise ImportError")
    suite.file("cases.txt", "test_a.py\ntest_b.py")
    for count in 1, 2:
        run_job(suite, *CASES, "--muster-resume")
        assert len(suite.notes()) == count


@pytest.mark.parametrize("source", ["typed", "variable", "line", "conftest"])
def test_a_job_that_would_run_no_test_is_refused(suite, source):
    hook = "def pytest_configure(config): config.option.collectonly = True"
    suite.write(test_a="def test_a(): pass", conftest=hook * (source == "conftest"))
    suite.file("cases.txt", "test_a.py" + " --fixtures" * (source == "line"))
    suite.env["PYTEST_ADDOPTS"] = "--setup-only" * (source == "variable")
    result = run_job(suite, *CASES, *["--version"] * (source == "typed"))
    assert (result.code, "runs no test" in result.output) == (4, True)
    assert (suite.root / "out").exists() == (source == "conftest")


def test_a_checkout_that_takes_no_reports_still_has_its_tests_run(suite):
    suite.write(test_a="def test_a(): pass")
    suite.file(".muster", "")  # Unlike a folder's mode, this stops root too.
    result = run_job(suite)
    assert (result.code, result.verdicts) == (0, {"test_a": "passed"})
    assert f"cannot write to {suite.root}/.muster/reports" in result.output
    shutil.rmtree(result.output.rpartition("the reports are in ")[2].strip())


def test_timeout_ends_a_case_that_hangs_outside_any_test(suite):
    suite.write(test_a="time.sleep(120)", test_b=SETTINGS)
    suite.file("cases.txt", "test_a.py TIMEOUT (1)\ntest_b.py TIMEOUT (5000)")
    result = run_job(suite, *CASES, before="import pytest_muster.tools.ci.cases as c; c.MINUTE = 1")
    assert (result.code, suite.notes()[0][1]) == (2, 5000)
    assert "stopped at its TIMEOUT" in result.text("test_a.py")


def test_options_and_ini_values_beat_the_defaults_and_the_profile(suite):
    suite.write(test_a=SETTINGS, **{"unit/test_b": SETTINGS})
    suite.file("unit/kit.py", (suite.root / "kit.py").read_text().replace(".parent", ".parents[1]"))
    suite.file("unit/pytest.ini", "[pytest]\nmuster_retries=0\nmuster_timeout=70\nmuster_workers=3")
    typed = "test_a.py --muster-retries=2 -p timeout --timeout=90 --muster-workers=4"
    suite.file("cases.txt", f"test_a.py\nunit\n{typed}")
    rows = "".join(f"{case},X1,20\n" for case in ("test_a.py", "unit", typed))
    suite.file("profile.csv", f"unittest_case_name,gpu,parallel_factor\n{rows}")
    options = *CASES, "--profile=profile.csv", "--muster-condition=gpu=X1"
    assert "gives 20 slots, capped at 8" in run_job(suite, *options).output
    assert suite.notes() == [(1, 2400, 8), (0, 70, 3), (2, None, 4)]
    suite.forget_notes()
    suite.env["LLM_TEST_PARALLEL_OVERRIDE"] = "12"
    run_job(suite, *options)
    assert [slots for *_, slots in suite.notes()] == [12, 12, 4]


@pytest.mark.parametrize("gate", ["none", "ini", "conftest"])
def test_run_ray_opens_whichever_gate_the_suite_has(suite, gate):
    suite.ini("markers = ray\nmuster_opt_in =\n slow\n" + " ray: set RAY=on" * (gate == "ini"))
    suite.write(
        test_a=f"""
        @pytest.mark.slow
        @pytest.mark.ray
        def test_ray(pytestconfig):
            assert os.environ.get("RAY") == {"on" if gate == "ini" else None!r}
            assert pytestconfig.getoption("--run-ray", True)
        """,
        conftest="def pytest_addoption(parser): parser.addoption('--run-ray', action='store_true')"
        * (gate == "conftest"),
    )
    result = run_job(suite, "--run-ray", "--muster-enable=slow", "--muster-start=preload")
    assert result.verdicts == {"test_ray": "passed"}


def test_waives_may_be_relative_to_the_job_when_a_case_has_its_own_ini_file(suite):
    suite.file("unit/pytest.ini", "[pytest]")
    suite.file("unit/test_a.py", "def test_bad(): assert 0\ndef test_a(): pass\ndef test_b(): pass")
    suite.file("waives.txt", "unit/test_a.py::test_bad SKIP")
    suite.file("list.txt", "unit/test_a.py::test_bad\nunit/test_a.py::test_a")
    suite.env["PYTEST_ADDOPTS"] = "--junitxml=configured.xml"
    result = suite.muster("run", "unit", "-Swaives.txt", "--test-list", "list.txt", "--json")
    (case,) = json.loads(result.stdout)["cases"]
    assert (result.returncode, case["case"]) == (0, "unit")
    assert sorted(junit.children(case["report"])) == ["test_a", "test_bad skipped"]
    assert junit.totals(suite.root / "configured.xml") == (2, 0, 0, 1)


def test_a_dry_run_shows_the_plan_and_writes_nothing(suite):
    suite.write(conftest="note('loaded')")
    suite.file("cases.txt", "a -k 'x or y' TIMEOUT (2)\nb SKIP (slow)")
    suite.file("profile.csv", "unittest_case_name,gpu,parallel_factor\nb,X1,2")
    suite.file("waives.txt", "b -k y SKIP\na -x SKIP")
    options = "--dry-run", "--profile=profile.csv", "--muster-condition=gpu=X1", "-Swaives.txt"
    result = run_job(suite, *CASES, *options, "--", "--output-dir=theirs")
    assert (result.code, result.junit, suite.notes()) == (0, None, [])
    assert result.output.splitlines() == [
        "muster run: waives that match no case of this job: waives.txt:2",
        "a -k 'x or y'",
        "  pytest --muster --muster-waives=waives.txt --muster-condition=gpu=X1"
        " '--output-dir=***' a -k 'x or y'",
        "  at most 120 s",
        "  not in the profile for X1, so it is measured",
        "b",
        "  skipped: waived at cases.txt:2, slow",
    ]
    assert not any((suite.root / name).exists() for name in ("out", ".muster"))


def test_the_value_of_an_option_is_no_part_of_the_case(suite):
    suite.write(test_a="")
    suite.file("d.json", "{}")
    suite.file("profile.csv", "unittest_case_name,gpu,parallel_factor\ntest_a.py,X1,2")
    options = "--muster-durations d.json --muster-condition gpu=X1 --muster-hygiene test_a.py -q"
    result = suite.muster("run", "--dry-run", "--json", "--profile=profile.csv", *options.split())
    (case,) = json.loads(result.stdout)["cases"]
    assert (case["case"], case["note"]) == ("test_a.py -q", "the profile gives 2 slots")


@pytest.mark.parametrize(
    ("cases", "option", "code", "cause"),
    [
        ("test_a.py\ntest_a.py -k 'x", "-q", 4, "cases.txt:2: a ' is never closed"),
        ("# none\nfull:H100/test_a.py", "-q", 5, "has no case for this machine"),
        ("test_a.py", "-Sgone.txt", 4, "gone.txt: cannot be read"),
        ("test_a.py", "--muster-retries=x", 4, "--muster-retries=x: expected"),
        ("test_a.py", "--junitxml=cases.txt", 4, "is not a JUnit report"),
        ("test_a.py", "--output-dir=cases.txt", 4, "cannot write to cases.txt"),
    ],
)
def test_bad_input_stops_the_job_before_any_test(suite, cases, option, code, cause):
    suite.write(test_a="note('collected')")
    suite.file("cases.txt", cases)
    result = run_job(suite, *CASES, option)
    assert (result.code, suite.notes(), cause in result.output) == (code, [], True)


def test_a_secret_after_its_option_is_not_shown(suite):
    suite.file("cases.txt", "test_a.py --hf-token sesame -q")
    output = run_job(suite, *CASES, "--dry-run").output
    assert ("test_a.py --hf-token *** -q" in output, "sesame" in output) == (True, False)

"""Suites that cannot have workers still get plain pytest's verdicts."""

import subprocess
import sys

import pytest

from support.suite import IN_ONE_PROCESS

pytestmark = pytest.mark.forked_runs

TAKES_A_LOCK = """
    import fcntl
    def take(flags):
        pytest.lock = open(ROOT / "lock", "w")
        fcntl.flock(pytest.lock, fcntl.LOCK_EX | flags)
"""
TESTS = """
    def test_passes(): assert not pytest.lock.closed
    def test_fails(): assert False
    @pytest.mark.timeout(0.5)
    def test_hangs(): time.sleep(60)
"""
VERDICTS = {"test_passes": "passed", "test_fails": "failure", "test_hangs": "failure"}


@pytest.mark.parametrize(
    ("conftest", "module"),
    [("def pytest_sessionstart(): take(fcntl.LOCK_NB)", ""), ("", "take(fcntl.LOCK_NB)")],
    ids=["in a hook", "at import"],
)
@pytest.mark.parametrize("mode", ["preload", "spawn"])
def test_a_start_that_fails_the_second_time(suite, conftest, module, mode):
    suite.install(library="")
    suite.write(locks=TAKES_A_LOCK, conftest=f"from locks import *\nimport library\n{conftest}")
    suite.write(test_it=f"    from locks import *\n    {module}{TESTS}")
    result = suite.run(f"--muster-start={mode}")
    assert (result.code, result.verdicts) == (1, VERDICTS)
    for text in "BlockingIOError", IN_ONE_PROCESS, "hint: a suite whose start takes a fixed port":
        assert text in result.output
    assert "Timeout: still running after 0.5 s" in result.text("test_hangs")
    assert "2 failed, 1 passed" in suite.muster("report").stdout


@pytest.mark.slow
def test_a_start_that_hangs_the_second_time(suite):
    conftest = "from locks import *\ndef pytest_sessionstart(): print('waiting'); take(0)"
    conftest += "\nfrom pytest_muster.controller import loading\nloading._LEAST_TO_LOAD = 8"
    suite.write(locks=TAKES_A_LOCK, conftest=conftest, test_it=TESTS)
    result = suite.run("-k", "passes")
    assert (result.code, result.verdicts) == (0, {"test_passes": "passed"})
    assert "hung while starting" in result.output
    assert "in take" in result.output
    assert result.output.count("waiting") == 2


def test_one_false_start_costs_nothing(suite):
    suite.write(
        conftest="os.getenv('PYTEST_XDIST_WORKER') and first_time('died') and os.abort()",
        test_it="def test_it(worker_id): assert worker_id == 'gw0'",
    )
    result = suite.run_in_workers()
    assert (result.code, result.summary) == (0, "1 passed")
    assert "while starting; starting another" in result.output


def main(suite, plugin, test, *args):
    call = f"pytest.main(['-pmuster', '--muster', *{args}], plugins=[Plugin()])"
    suite.write(test_it=test, main=f"class Plugin:\n    {plugin}\nsys.exit({call})")
    command = [sys.executable, "main.py"]
    return subprocess.run(command, cwd=suite.root, env=suite.env, capture_output=True, text=True)


@pytest.mark.parametrize(
    "plugin",
    [
        "def pytest_runtest_logreport(self, report): report.when == 'call' and note(report.outcome)",
        "@staticmethod\n    def pytest_configure(config): note('passed'); print('##teamcity[start]')",
        "def pytest_collection_modifyitems(self, items): note('passed'); del items[1:]",
    ],
    ids=["reports", "configure", "selects"],
)
def test_a_plugin_object_that_only_watches_stays_in_the_controller(suite, plugin):
    dropped = "\ndef test_dropped(): assert False" * ("items" in plugin)
    result = main(suite, plugin, f"def test_it(worker_id): assert worker_id == 'gw0'{dropped}")
    assert (result.returncode, suite.notes()) == (0, [("passed",)])


@pytest.mark.parametrize(
    ("plugin", "test", "reason"),
    [
        ("@pytest.fixture\n    def given(self): return 1", "def test_it(given): pass", "has fixtures"),
        ("def pytest_runtest_setup(self): pytest.skip()", "def test_it(): assert False", "implements pytest_runtest_setup"),
        ("def pytest_configure(self, config): config.given = 1", "def test_it(pytestconfig): pytestconfig.given", "changes what tests see in pytest_configure"),
        ("def pytest_sessionstart(self): os.environ['GIVEN'] = '1'", "def test_it(): os.environ['GIVEN']", "changes what tests see in pytest_sessionstart"),
        ("def pytest_collection_modifyitems(self, items): items[0].add_marker('xfail')", "def test_it(): assert False", "changes what tests see in pytest_collection_modifyitems"),
    ],
    ids=["fixture", "hook", "configure", "variable", "marker"],
)  # fmt: skip
def test_a_plugin_object_that_shapes_tests_has_them_run_in_its_process(suite, plugin, test, reason):
    result = main(suite, plugin, test)
    assert result.returncode == 0, result.stdout
    assert f"{IN_ONE_PROCESS}, because the plugin object Plugin {reason}" in result.stdout


def test_forked_workers_have_every_plugin_object(suite):
    plugin = "def pytest_runtest_call(self): assert False"
    result = main(suite, plugin, "def test_it(): pass", "--muster-start=fork")
    assert result.returncode == 1
    assert IN_ONE_PROCESS not in result.stdout


def test_ranks_are_never_run_in_one_process(suite):
    test = "@pytest.mark.ranks(2, backend='env')\ndef test_it(rank): note(rank)"
    result = main(suite, "def pytest_configure(self, config): config.given = 1", test)
    assert (result.returncode, sorted(suite.notes())) == (0, [(0,), (1,)])
    result = main(suite, "def pytest_runtest_call(self): pass", test)
    assert result.returncode == 1
    assert "cannot reach this test's own processes" in result.stdout


@pytest.mark.slow
def test_an_early_worker_gives_up_a_lock_that_the_controller_waits_for(suite):
    suite.write(locks=TAKES_A_LOCK, test_it="def test_it(): pass")
    suite.run()
    suite.write(
        test_it="""
        from locks import *
        if is_early := os.getenv("PYTEST_XDIST_WORKER") and first_time("started"):
            take(0), touch("taken")
        elif not os.getenv("PYTEST_XDIST_WORKER"):
            wait_for("taken"), take(0)
        def test_it(): assert not is_early
    """
    )
    assert suite.run_in_workers().summary == "1 passed"

"""Plugins that were written for one process give plain pytest's result."""

import json

import pytest

pytestmark = pytest.mark.forked_runs

EVENTUALLY = """
    TRIES = []
    @pytest.fixture(scope="module", autouse=True)
    def wide(): yield
    @{}
    @pytest.mark.parametrize("needed", [1, 3, 4])
    def test_it(needed):
        TRIES.append(needed)
        assert TRIES.count(needed) >= needed
    @pytest.mark.ranks(2, backend="env")
    def test_ranks(): pass
"""


@pytest.mark.parametrize("xdist", [[], ["xdist"]])
@pytest.mark.parametrize(
    ("plugin", "marker"),
    [("pytest-retry", "pytest.mark.flaky(retries=2)"), ("flaky", "pytest.mark.flaky(max_runs=3)")],
)
def test_plugins_that_retry(suite, plugin, marker, xdist):
    suite.plugins += [plugin, *xdist]
    suite.write(test_it=EVENTUALLY.format(marker))
    plain, ours = suite.pytest(), suite.run_in_workers()
    assert "1 failed, 3 passed" in plain.summary
    assert ours.summary == plain.summary
    assert "FAILED test_it.py::test_it[4]" in ours.output


def test_flaky_in_a_forked_session(suite):
    suite.plugins += ["flaky"]
    suite.write(test_it="def test_it(): pass")
    assert suite.run("--muster-start=fork").summary == "1 passed"


PIPELINE = """
    @pytest.mark.dependency()
    {}
    def test_train(): time.sleep(0.3)
    def test_between(): {}
    @pytest.mark.dependency()
    def test_broken(): assert False
    @pytest.mark.dependency(depends=["test_broken"])
    def test_after_broken(): pass
    @pytest.mark.dependency(depends=["test_train"])
    def test_export(): assert False
"""


@pytest.mark.parametrize(
    ("marker", "between", "args"),
    [
        ("", "pass", ()),
        ("", "os.abort()", ()),
        ("@pytest.mark.needs(cpus=2)", "pass", ()),
        ("", "pass", ("--muster-retries=1",)),
    ],
    ids=["plain", "a crash between", "another kind of process", "a retry"],
)
def test_a_dependency_counts_wherever_it_ran(suite, marker, between, args):
    suite.plugins.append("dependency")
    suite.write(test_it=PIPELINE.format(marker, between))
    verdicts = suite.run_in_workers(*args).verdicts
    assert (verdicts["test_export"], verdicts["test_after_broken"]) == ("failure", "skipped")


def test_a_dependency_that_is_named_at_run_time(suite):
    suite.plugins.append("dependency")
    suite.write(
        test_a="@pytest.mark.dependency(name='train')\ndef test_train(): time.sleep(0.3)",
        test_b="""
        from pytest_dependency import depends
        def test_export(request): depends(request, ['train'], scope='session'); assert False
    """,
    )
    assert suite.run_in_workers().summary == "1 failed, 1 passed"


def test_a_dependency_in_another_file(suite):
    suite.plugins.append("dependency")
    suite.write(
        test_a="@pytest.mark.dependency(name='train')\ndef test_train(): time.sleep(0.3)",
        test_b="@pytest.mark.dependency(depends=['train'], scope='session')\ndef test_export(): pass",
    )
    assert suite.run_in_workers().summary == "2 passed"


@pytest.mark.parametrize(
    "marker", ["order(0)", "order(before=['test_a.py::test_uses', 'test_b.py::test_uses'])"]
)
def test_an_order_holds_across_files(suite, marker):
    suite.plugins.append("pytest_order")
    uses = "import state\ndef test_uses(): assert state.READY"
    prepares = f"import state\n@pytest.mark.{marker}\ndef test_first(): state.READY = True"
    suite.write(state="READY = False", test_a=uses, test_b=uses, test_c=prepares)
    assert suite.run_in_workers().summary == "3 passed"


def test_benchmarks_are_timed_alone_and_are_saved_and_compared(suite):
    suite.plugins += "benchmark", "xdist"
    suite.write(
        test_it="""
        @pytest.mark.parametrize("name", "ab")
        def test_speed(benchmark, name):
            note(os.getpid(), "begins")
            benchmark.extra_info["name"] = name
            benchmark.pedantic(time.sleep, args=(float(os.environ["DELAY"]),), rounds=2)
            note(os.getpid(), "ends")
        @pytest.mark.parametrize("number", range(4))
        def test_other(number): note(os.getpid(), "other"); time.sleep(0.05)
    """
    )
    suite.env["DELAY"] = "0.001"
    assert suite.run_in_workers("--benchmark-autosave", "--benchmark-cprofile=tottime").code == 0
    assert len(list(suite.root.glob(".benchmarks/*/*.json"))) == 1
    suite.env["DELAY"] = "0.2"
    compare = "--benchmark-compare", "--benchmark-compare-fail=min:0.1", "--benchmark-json=out.json"
    result = suite.run_in_workers(*compare)
    assert result.code == 1
    assert "Performance has regressed" in result.output
    measured = json.loads((suite.root / "out.json").read_text())["benchmarks"]
    assert [(each["extra_info"]["name"], each["stats"]["rounds"]) for each in measured] == [("a", 2), ("b", 2)]  # fmt: skip
    events = [event for _, event in suite.notes()]
    assert all(events[at + 1] == "ends" for at, event in enumerate(events) if event == "begins")


def test_a_late_worker_keeps_allures_earlier_results(suite):
    suite.plugins.append("allure_pytest")
    suite.write(test_it="@pytest.mark.parametrize('number', range(3))\ndef test_it(number): pass")
    suite.file("allure/old-result.json", "{}")
    args = "--muster-workers=1", "--muster-isolate=test", "--alluredir=allure", "--clean-alluredir"
    assert suite.run_in_workers(*args).code == 0
    results = [json.loads(path.read_text()) for path in suite.root.glob("allure/*-result.json")]
    assert [each["status"] for each in results] == ["passed"] * 3


@pytest.mark.parametrize("runner", [("--muster",), ()])
def test_ranks_draw_the_same_examples(suite, runner):
    suite.plugins.append("hypothesispytest")
    suite.write(
        test_it="""
        from hypothesis import HealthCheck, given, settings, strategies
        @pytest.mark.ranks(2, backend="env")
        @settings(deadline=None, max_examples=20, suppress_health_check=list(HealthCheck), derandomize=False)
        @given(strategies.integers())
        def test_it(value): note(os.environ["RANK"], value)
    """
    )
    assert suite.pytest(*runner).code == 0
    assert suite.notes("0") == suite.notes("1")
    assert len(set(suite.notes("0"))) > 10


def test_an_editor_hears_each_verdict_once_with_its_path(suite):
    suite.write(
        editor="""
        PATHS = {}
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol(item):
            PATHS[item.nodeid] = item.path.name
            return (yield)
        @pytest.hookimpl(wrapper=True)
        def pytest_report_teststatus(report):
            if report.when == "call" and first_time(f"{os.getpid()}{report.head_line}"):
                note(PATHS[report.nodeid], report.head_line, report.outcome)
            return (yield)
        def pytest_exception_interact(node, call): note(node.name, call.excinfo.typename)
    """,
        test_it="""
        def test_flaky(): assert not first_time("failed")
        def test_fails(): assert 1 == 2
        def test_crashes(): os.abort()
    """,
    )
    assert suite.run_in_workers("-peditor", "--muster-retries=1").summary == "2 failed, 1 passed"
    assert sorted(suite.notes()) == [
        ("test_crashes", "RuntimeError"), ("test_fails", "AssertionError"),
        ("test_it.py", "test_crashes", "failed"), ("test_it.py", "test_fails", "failed"),
        ("test_it.py", "test_flaky", "passed"),
    ]  # fmt: skip


@pytest.mark.parametrize("capture", ["fd", "no"])
def test_teamcity_announces_each_test_once(suite, capture):
    suite.plugins.append("pytest-teamcity")
    suite.write(test_it="def test_a(): print('its own', 'words')\ndef test_b(): assert False")
    output = suite.run_in_workers("--teamcity", f"--capture={capture}").output
    assert (output.count("testStarted"), output.count("testFailed")) == (2, 1)
    assert "its own words" in output

"""`--muster-html` and `muster report --html`, on real runs."""

import json
import signal

import pytest

from pytest_muster.history.location import DEFAULT
from support.jobs import wait_until_asleep
from support.page import content, statuses
from support.recording import stored_runs
from support.simulated_gpu import Machine
from support.suite import wait_until

pytestmark = pytest.mark.forked_runs

PAGE = "--muster-html=out/page.html"
EVENTFUL = """
    def test_passes(record_metric):
        record_metric("speed", 7, "1/s")

    def test_leaks():
        threading.Thread(target=time.sleep, args=[600], name="straggler", daemon=True).start()

    def test_flaky():
        print("said the first time")
        assert not first_time("flaky")

    def test_crashes():
        segfault()

    @pytest.fixture
    def greeting(rank):  # reported before the test begins, so even a rank that is killed has it
        print(f"hello from {rank}")

    @pytest.mark.ranks(3, backend="env")
    def test_gang(rank, greeting, gang_tmp_path):
        touch(gang_tmp_path / str(rank))
        if rank == 1:
            wait_for(gang_tmp_path / "0"), wait_for(gang_tmp_path / "2")
        assert rank != 1
"""
MANY_ERRORS = """
    @pytest.fixture
    def broken():
        yield
        raise KeyError("in teardown")

    @pytest.fixture
    def careless():
        yield
        threading.Thread(target=time.sleep, args=[600], name="late", daemon=True).start()

    def test_twice(broken):
        raise ValueError("in the call")

    @pytest.mark.parametrize("n", range(2))
    def test_prints(careless, n):
        print("hello")

    def test_subtests(subtests):
        for n in range(12):
            with subtests.test(n=n):
                print("said", n)
                raise ValueError(f"part {n}.")

    def test_crashes_later(subtests):
        with subtests.test("first"):
            raise ValueError("early")
        segfault()

    @pytest.mark.ranks(2, backend="env")
    def test_gang(rank, subtests, broken):
        for part in "ab":
            with subtests.test(part):
                raise ValueError(f"{rank}{part}")
        touch(f"rank {rank}"), wait_for(f"rank {1 - rank}")
"""
SLEEPER = """
    def test_quick(): pass
    def test_sleeper():
        if first_time("asleep"):
            time.sleep(120)
    def test_waiting(): pass
"""


@pytest.fixture
def page(suite):
    return suite.root / "out/page.html"


def run_eventfully(suite, *arguments):
    suite.write(test_it=EVENTFUL)
    suite.ini("muster_leak_grace = 0")
    suite.file("waives.txt", "test_it.py::test_gone SKIP (old)")
    options = ["--muster-leaks=report", "--muster-retries=1", "--muster-waives=waives.txt"]
    return suite.pytest(PAGE, "--muster-workers=3", *options, *arguments)


@pytest.mark.slow
def test_all_that_happened_reaches_the_page(suite, page, browser):
    assert f"report page: {page}" in run_eventfully(suite).output
    browser.open(page)
    assert browser.texts("#verdict") == ["Failed"]
    crash, gang = browser.texts("#failures .entry")
    assert "Attempt 2 of 2 failed crashed" in crash
    assert "in segfault" in crash
    for rank in range(3):
        assert gang.count(f"Captured stdout setup (rank {rank})hello from {rank}") == 2
    assert "straggler" in browser.texts("#leaks .entry")[0]
    assert browser.texts("#stale-waives .name") == ["waives.txt:1: test_it.py::test_gone"]
    assert browser.texts("#metrics strong") == ["7 1/s"]
    browser.find("#flaky summary").click()
    assert wait_until(lambda: browser.texts("#flaky pre"))
    assert browser.texts("#flaky pre")[-1] == "said the first time"


@pytest.mark.slow
def test_no_error_is_hidden_and_no_test_is_blamed_for_a_fixture(suite, page, browser):
    suite.write(test_it=MANY_ERRORS)
    suite.ini("muster_leak_grace = 0")
    suite.pytest(PAGE, "--muster-workers=2", "--muster-leaks=report")

    def dialog(test, selector=".reason, .further li"):
        browser.run("location.hash = arguments[0]", f"test=test_it.py::{test}")
        assert wait_until(lambda: browser.texts("#dialog h2") == [f"test_it.py::{test}"])
        return browser.texts(f"#dialog :is({selector})")

    browser.open(page)
    assert browser.texts("#leaks .entry") == [
        "the function fixture 'careless' left thread 'late' · 2 times"
    ]
    assert browser.texts("#filters .leaking") == []
    in_teardown = "failure of teardown: KeyError: 'in teardown'"
    assert dialog("test_twice") == ["ValueError: in the call", in_teardown]
    assert "Output is kept only for attempts that failed" in dialog("test_prints[0]", "p")[0]
    blocks = dialog("test_subtests", "pre")
    assert all(f"ValueError: part {n}." in "".join(blocks) for n in range(12))
    assert blocks[1:4:2] == ["said 0", "said 1"]
    crash, subtest = dialog("test_crashes_later")
    assert "SIGSEGV" in crash
    assert subtest == "failure of subtest [first]: ValueError: early"
    of_gang = dialog("test_gang")
    assert in_teardown in of_gang
    assert all(f"{rank}{part}" in "".join(of_gang) for rank in "01" for part in "ab")


@pytest.mark.parametrize("mode", ["fork", "preload"])
def test_the_page_needs_no_history(suite, page, mode):
    run_eventfully(suite, "--muster-history=off", f"--muster-start={mode}", "-k", "passes or flaky")
    assert statuses(page) == {"test_passes": "passed", "test_flaky": "flaky"}
    assert [len(content(page)[name]) for name in ("trends", "findings")] == [1, 1]
    assert not (suite.root / DEFAULT).exists()


def test_an_interrupted_run_and_its_resumption(suite, page):
    suite.write(test_it=SLEEPER)
    process = suite.start(PAGE, "--muster-workers=1")
    wait_until_asleep(suite)
    process.send_signal(signal.SIGINT)
    assert suite.finish(process).code == 2
    assert list(statuses(page).values()) == ["passed", "error", "not run"]
    assert suite.pytest(PAGE, "--muster-resume").code == 0
    assert list(statuses(page).values()) == ["passed"] * 3
    first, second = content(page)["parts"]
    assert first[2] == second[0]
    suite.muster("report", "--html=again.html")
    assert content(suite.root / "again.html") == content(page)


@pytest.mark.slow
def test_a_killed_run_leaves_no_old_page_and_can_be_reported(suite, page, browser):
    suite.write(test_it=SLEEPER)
    suite.pytest(PAGE, "-k", "quick")
    process = suite.start(PAGE, "--muster-workers=1")
    wait_until_asleep(suite)
    process.kill()
    suite.finish(process)
    assert browser.open(page).texts("h1") == ["This run is still going, or was killed"]
    assert suite.muster("report", f"--html={page}", "--trace=trace.json").returncode == 0
    assert browser.open(page).texts("#verdict, #failures .message") == [
        "Killed", "this test was running, and the run was cut off",
    ]  # fmt: skip
    events = json.loads((suite.root / "trace.json").read_text())["traceEvents"]
    assert "test_it.py::test_quick" in [event["name"] for event in events]


@pytest.mark.slow
def test_a_run_that_fails_in_collection(suite, page, browser):
    suite.write(test_it="import no_such_module")
    assert suite.pytest(PAGE).code == 2
    assert browser.open(page).texts("#verdict, #errors .name") == ["Failed", "test_it.py"]
    assert "no_such_module" in browser.texts("#errors pre")[0]


@pytest.mark.parametrize(
    ("deed", "code"), [("terminalreporter._session.exitstatus = 7", 7), ("1 / 0", 1)]
)
def test_a_plugin_that_fails_the_run_at_the_last_moment(suite, page, deed, code):
    hook = f"def pytest_terminal_summary(terminalreporter): {deed}"
    suite.write(test_it="def test_it(): pass", conftest=hook)
    assert suite.pytest(PAGE).code == code
    assert content(page)["run"]["exitCode"] == code
    assert stored_runs(suite.root / DEFAULT)[0].exit_code == code


@pytest.mark.slow
def test_tests_that_queue_for_a_gpu_are_seen_to(suite, page, tmp_path, request):
    suite.env = Machine(tmp_path, ["10GiB"], context="1GiB").environ(suite.env)
    suite.write(
        conftest="""
        from pytest_muster.history.recorder import History
        def record_usage(history, reading, usual=History.record_usage):
            usual(history, reading)
            touch("read")
        History.record_usage = record_usage
        """,
        test_it="""
        @pytest.mark.parametrize("n", range(3))
        @pytest.mark.needs(gpu_memory="7GiB")
        def test_it(n):
            import simcuda
            with simcuda.allocate(5 << 30, 0):
                for _ in range(3):  # the first may have been taken before the allocation
                    (ROOT / "read").unlink(missing_ok=True)
                    wait_for("read")
        """,
    )
    assert suite.pytest(PAGE, "--muster-workers=4").code == 0
    shown = content(page)
    # What else takes time, and how much, depends on the machine.
    (advice,) = (
        each for each in shown["advice"] if each["use"] in ("gpu-memory", "memory", "lock")
    )
    assert advice["use"] == "gpu-memory"
    assert "reached 6 GiB of 10 GiB" in advice["fact"]
    assert [size for _, size in advice["tests"]] == ["6 GiB"] * 3
    gpu, _ = shown["nodes"][0]["charts"]
    assert (max(used for *_, used in gpu["points"]) >> 30, gpu["limit"] >> 30) == (6, 10)
    browser = request.getfixturevalue("browser")  # What is above needs no browser.
    assert browser.open(page).texts(".chart .label div")[:2] == ["GPU 0", "6 GiB of 10 GiB"]


def test_waived_tests_that_pass_again_and_late_leaks_are_kept(suite, page):
    suite.write(
        test_it="""
        @pytest.fixture(scope="session")
        def wide():
            threading.Thread(target=time.sleep, args=[600], name="late", daemon=True).start()
        def test_mended(wide): pass
        """
    )
    suite.file("waives.txt", "test_it.py::test_mended SKIP (old)")
    options = ["--muster-waives=waives.txt", "--muster-waives-check", "--muster-leaks=report"]
    assert "left thread 'late'" in suite.run(PAGE, *options, "-o", "muster_leak_grace=0").output
    shown = content(page)
    assert shown["findings"][0] == {
        "kind": "passing-waive", "title": "test_it.py::test_mended", "details": "waives.txt:1, old",
    }  # fmt: skip
    assert "left thread 'late'" in json.dumps([shown["findings"], shown["texts"]])


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        (".", "this is a folder"),
        ("test_it.py", "Python's"),
        ("pytest.ini/page.html", "a part of its path is a file"),
        ("x" * 300, "too long"),
        (DEFAULT, "this is the history"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_path_is_refused_before_collection(suite, path, reason):
    suite.write(test_it="touch('collected')")
    result = suite.pytest(f"--muster-html={path}")
    assert (result.code, reason in result.output) == (4, True)
    assert not (suite.root / "collected").exists()


def test_a_page_that_cannot_be_written_at_the_end_changes_no_verdict(suite, page):
    suite.write(test_it="def test_it(): os.remove('out/page.html'); os.mkdir('out/page.html')")
    result = suite.pytest(PAGE)
    assert (result.code, f"cannot write {page}" in result.output) == (0, True)


def test_a_run_without_workers_says_that_it_writes_no_page(suite, page):
    suite.write(test_it="def test_it(): pass")
    assert "no report page is written" in suite.pytest(PAGE, "-pxdist", "-n0").output


def test_the_command_overwrites_neither_its_input_nor_its_other_output(suite):
    suite.write(test_it="def test_it(): pass")
    suite.run()
    assert "also an input" in suite.muster("report", f"--html={DEFAULT}").stderr
    assert "a file of its own" in suite.muster("report", "--html=a", "--trace=./a").stderr
    assert "cannot write" in suite.muster("report", "--trace=pytest.ini/a").stderr


@pytest.mark.slow
def test_a_job_lists_a_page_for_each_case(suite, page, browser):
    suite.write(test_a="def test_a(): pass", test_b="def test_b(): assert 0")
    suite.muster("run", PAGE, "test_a.py")
    assert statuses(page) == {"test_a": "passed"}
    suite.file("cases.txt", "test_a.py\ntest_b.py -W 'ignore:<b>'\n")
    assert suite.muster("run", "--cases=cases.txt", PAGE, "--muster-history=off").returncode == 1
    assert browser.open(page).texts("li") == [
        "test_a.py 1 passed", "test_b.py -W 'ignore:<b>' 1 failed, exit code 1",
    ]  # fmt: skip
    browser.find("li:last-child a").click()
    assert wait_until(lambda: browser.texts("#failures .name"))
    assert browser.texts("#failures .name") == ["test_b.py::test_b"]

from support.page import content
from support.recording import as_typed

READER = """
    from pytest_muster import keys
    from pytest_muster.history.records import UsageSample

    def pytest_sessionstart(session):
        global history
        history = session.config.stash[keys.HISTORY]

    def pytest_runtest_logfinish():
        history.record_usage(UsageSample(time.time(), "a", 2, 1, (5, 9), {"GPU 0": (3, 4)}, "lock"))
"""


def test_the_command_gives_the_page_of_the_option_even_after_later_runs(suite, place):
    suite.write(
        conftest=READER,
        test_it="""
        def test_a(record_metric): record_metric("speed", time.time())
        def test_b(): assert not first_time("b"), "\\0\\udc80"
        """,
    )
    history = as_typed(place)
    for name in "first", "second":
        suite.run(f"--muster-history={history}", "--muster-retries=1", f"--muster-html={name}.html")
    suite.muster("report", f"--history={history}", "--run=1", "--html=again.html")
    first, second, again = (suite.root / f"{name}.html" for name in ("first", "second", "again"))
    assert content(again) == content(first)
    assert again.read_bytes() == first.read_bytes()
    assert [len(content(page)["trends"][0]["points"]) for page in (first, second)] == [1, 2]
    (node,) = (node for node in content(first)["nodes"] if node["name"] == "a")
    assert [chart["name"] for chart in node["charts"]] == ["GPU 0", "RAM"]

import socket
import time

import pytest

from pytest_muster.cli.main import main
from pytest_muster.history.records import Metric
from support.page import content
from support.recording import as_typed, begin, failed, folder_of, open_history

pytestmark = pytest.mark.forked_runs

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


@pytest.mark.slow
def test_a_link_opens_a_failure_from_a_servers_history(server, browser, tmp_path):
    for names in ["dropped", "speed"], ["speed"]:
        history, host = open_history(server), socket.gethostname()
        begin(history, ["t.py::a"], folder_of(server))
        history.record(failed("t.py::a", message="bad \0", started=time.time(), duration=0.001))
        values = [Metric(name, 7, "", {}, time.time(), host, "t.py::a") for name in names]
        history.record_metrics(values, tmp_path)
        history.end_run(1, True)
    assert main(["report", f"--history={server.url}", f"--html={tmp_path}/page.html"]) == 0
    browser.open(tmp_path / "page.html", "#test=t.py::a")
    assert browser.texts("#dialog .reason") == [r"bad \x00"]
    assert browser.texts(".trend.old .name") == ["dropped (t.py::a)"]
    assert browser.texts(".trend strong") == ["7"]

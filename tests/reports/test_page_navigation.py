"""Finding things on the page, and linking to them. Each test in both browsers costs seconds."""

from dataclasses import replace

import pytest
from selenium.webdriver import Keys

from pytest_muster.history.records import NODE, Metric, UsagePeriod
from pytest_muster.reports.page.document import write_page
from support.recording import EPOCH, GIB, made_up_run, ran

pytestmark = pytest.mark.slow

AWKWARD = "t.py::test[a&test=b #c+d%41 <img src=x> é]"
PASTE = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
TRACEBACK = "    a line of source\n" * 200 + "E   ValueError: the cause\n\nt.py:9: ValueError"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """The page of a run on two nodes, each with a GPU."""

    def on(node):
        return {"properties": ((NODE, node),)}

    attempts = [
        ran(AWKWARD, 0, 4, "gw0", "failed", message="the cause", details=TRACEBACK, **on("east")),
        ran("t.py::slow", 0, 3, "gw1", "failed", cause="timeout", message="late", **on("west")),
        ran("t.py::gang", 4, 2, "gw2", ranks=2, **on("east, west")),
        *(ran(f"t.py::quick{n}", 6 + n / 10, 0.1, "gw0", **on("east")) for n in range(60)),
    ]
    usage = [
        UsagePeriod(
            node, EPOCH, EPOCH + 12, 9, {}, (GIB, 4 * GIB), {"GPU 0": (used * GIB, 8 * GIB)}
        )
        for node, used in (("east", 3), ("west", 7))
    ]
    run = replace(made_up_run(attempts, usage=usage, exit_code=1), labels={"branch": "nightly"})
    path = tmp_path_factory.mktemp("page") / "page.html"
    write_page(run, [Metric("speed", 3, "1/s", {"model": "tiny"}, EPOCH, "ci")], path)
    return path


def state(page):
    search = page.run("return document.getElementById('search').value")
    return search, *page.texts("[aria-pressed=true], #matches, #dialog h2")


def test_a_link_a_reload_and_back_by_keyboard(each_browser, path):
    page = each_browser.open(path)
    page.press("/", "cause", Keys.TAB, Keys.SPACE)
    page.press("/", Keys.ENTER, Keys.TAB, Keys.ENTER)
    opened = ("cause", "2 failed", "1 of 63 tests", AWKWARD)
    assert state(page) == opened
    link = page.fragment
    page.press(Keys.ESCAPE)
    assert state(page) == opened[:3]
    assert page.run("return document.activeElement.textContent") == AWKWARD
    for expected in opened, opened[:3], ("cause", "1 of 63 tests"), ("", ""):
        page.travel(-1)
        assert state(page) == expected
    page.travel(3)
    page.reload()
    assert (state(page), page.fragment) == (opened, link)
    assert page.run("return document.images.length") == 0


def test_a_phone_in_the_dark_shows_charts_results_and_errors(each_browser, path):
    page = each_browser.open(path, width=360, height=640)
    page.find("#theme").click()
    assert page.texts(".node summary, .chart .label .quiet") == [
        "east 2 lanes", "3 GiB of 8 GiB", "1 GiB of 4 GiB",
        "west 1 lane", "7 GiB of 8 GiB", "1 GiB of 4 GiB",
    ]  # fmt: skip
    is_painted = "return [...document.querySelectorAll('.chart canvas')].map((canvas) =>"
    is_painted += " canvas.getContext('2d').getImageData(9, 34, 1, 1).data.slice(0, 3).join())"
    gpu, ram, *others = page.run(is_painted)
    assert gpu != ram
    assert others == [gpu, ram]
    assert page.run("return document.documentElement.scrollWidth") <= 360
    page.press("/", "cause")
    assert page.is_in_view("#search")
    assert page.is_in_view("#failures .message")
    page.find("#failures a.name").click()
    for selector in "#dialog .reason", "#dialog mark", "#close":
        assert page.is_in_view(selector), selector
    assert page.run("return getComputedStyle(document.body).color") == "rgb(228, 232, 238)"


def test_results_come_into_view_from_anywhere(browser, path):
    page = browser.open(path, height=600)
    page.run("scrollTo(0, 1e6)")
    page.press("/", "gang")
    assert page.is_in_view("#tests a.name")
    page.press("x")
    assert page.is_in_view("#tests > p")
    page.press(Keys.ESCAPE)
    assert state(page) == ("", "")


def test_labels_are_searched(browser, path):
    page = browser.open(path)
    for words, found in [
        ("timed out", ["t.py::slow"]), ("west", ["t.py::slow", "t.py::gang"]),
        ("gw1", ["t.py::slow"]), ("failed east", [AWKWARD]), ("multi-rank", ["t.py::gang"]),
        ("model=tiny", ["speed model=tiny"]), ("branch=nightly", ["branch nightly"]),
    ]:  # fmt: skip
        page.run(PASTE, page.find("#search"), words)
        assert page.texts("#tests a.name, .trend .name, #about .entry") == found, words


def test_the_order_the_section_and_the_theme_survive_a_reload(browser, path):
    page = browser.open(path)
    page.find("#theme").click()
    page.find("#contents a:nth-last-child(2)").click()
    page.find("#tests th.wide button").click()
    assert page.fragment == "#sort=name&section=tests"
    page.reload()
    assert page.texts("#tests a.name")[0] == "t.py::gang"
    assert page.is_in_view("#tests h2")
    assert page.texts("#theme") == ["Light"]
    page.find("#tests .more").send_keys(Keys.ENTER)
    assert page.run("return document.activeElement.matches('#tests a.name')")


def test_an_address_from_another_run_or_a_damaged_one(browser, path):
    page = browser.open(path, "#only=flaky,constructor&sort=x&section=data&test=<b>%E0%")
    assert page.texts("#matches, #dialog p") == ["", "This run has no test of that name."]
    assert page.texts("#dialog h2")[0].startswith("<b>")
    page.find("#close").click()
    assert len(page.texts("#tests a.name")) == 50

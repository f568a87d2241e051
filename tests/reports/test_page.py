"""The page in a browser."""

import re
from dataclasses import replace

import pytest
from selenium.webdriver import ActionChains, Keys

from pytest_muster.history.records import LEAK, NODE, Metric, RunNote, UsagePeriod
from pytest_muster.reports.page import content, trends
from pytest_muster.reports.page.document import write_page
from support.recording import EPOCH, GIB, made_up_run, ran

pytestmark = pytest.mark.slow

HOSTILE = (
    "</script><script>window.ran=1</script><!--<script><img src=x onerror='window.ran=1'>"
    "$data `${ran}`&amp;\0\udc80\u202e\x1b[2J"
)
SHOWN = HOSTILE.partition("\0")[0] + r"\x00\udc80\u202e\x1b[2J"
LANES = ".lanes canvas"
# The colour at a share of a canvas's width and height.
PIXEL = """
const [canvas, x, y] = [document.querySelector(arguments[0]), arguments[1], arguments[2]];
const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
copy.drawImage(canvas, 0, 0);
return [...copy.getImageData(x * canvas.width, y * canvas.height, 1, 1).data.slice(0, 3)];
"""


def usual_run():
    gpus = [{"GPU 0": (used * GIB, 80 * GIB)} for used in (8, 72)]
    attempts = [
        ran("t.py::alpha", 0, 4, properties=((LEAK, "t.py::alpha left a thread"),)),
        ran("t.py::beta", 0, 2, "gw1", "failed", final=False, message="first try", details="E   Flaked"),
        ran("t.py::gamma", 2, 1, "gw1", "skipped", message="no bfloat16"),
        ran("t.py::gang", 4, 3, "gw0", "failed", ranks=2, message="boom", output="A Needle here"),
        ran("t.py::beta", 7, 3, number=2),
    ]  # fmt: skip
    loads = [
        UsagePeriod("", EPOCH + 5 * n, EPOCH + 5 * n + 5, 10, {}, (GIB, 4 * GIB), gpus[n])
        for n in (0, 1)
    ]
    findings = [RunNote("stale-waive", "w.txt:3: t.py::gone")]
    return made_up_run(attempts, usage=loads, notes=findings, exit_code=1)


@pytest.fixture
def show(browser, tmp_path):
    def show(run=None, metrics=(), **window):
        write_page(run or usual_run(), metrics, tmp_path / "page.html")
        return browser.open(tmp_path / "page.html", **window)

    return show


def listed(page):
    return sorted(name.removeprefix("t.py::") for name in page.texts("#tests a.name"))


def point_at(page, x, y):
    canvas = page.find(LANES)
    offsets = round((x - 0.5) * canvas.size["width"]), round((y - 0.5) * canvas.size["height"])
    return ActionChains(page.driver, duration=0).move_to_element_with_offset(canvas, *offsets)


def test_whatever_users_wrote_stays_text_and_nothing_is_requested(show, tmp_path):
    texts = {"message": HOSTILE, "details": HOSTILE, "output": f"\x1b[31mred\x1b[0m\r\n{HOSTILE}"}
    properties = ((LEAK, HOSTILE), (HOSTILE, HOSTILE), (NODE, HOSTILE))
    run = made_up_run(
        [ran(HOSTILE, 0, 1, HOSTILE, "failed", properties=properties, **texts)],
        usage=[UsagePeriod(HOSTILE, EPOCH, EPOCH + 1, 1, {}, (1, 2), {HOSTILE: (1, 2)})],
        notes=[RunNote(kind, HOSTILE, HOSTILE) for kind in ("error", "stale-waive")],
        labels={HOSTILE: HOSTILE},
    )
    run = replace(run, settings=replace(run.settings, arguments=[HOSTILE], root=HOSTILE))
    page = show(run, [Metric(HOSTILE, 1, HOSTILE, {}, EPOCH, HOSTILE, commit=HOSTILE)])
    point_at(page, 0.5, 0.5).perform()
    for place in (
        "#tests .name", "#failures .message", "#errors pre", "#stale-waives .name", "#tip .name",
        "#metrics .name", ".lanes .label",
    ):  # fmt: skip
        assert page.texts(place) == [SHOWN], place
    assert page.texts("#failures pre") == [SHOWN, f"red\n{SHOWN}", SHOWN, f"{SHOWN}: {SHOWN}"]
    assert page.run("return [window.ran, document.images.length, document.scripts.length]") == [
        None,
        0,
        2,
    ]
    assert [url for url in page.requests() if url != "data:,"] == [
        (tmp_path / "page.html").as_uri()
    ]


def test_search_and_filters(show):
    page = show()
    assert page.texts("#filters button") == [
        "1 failed", "1 flaky", "1 passed", "1 skipped", "1 multi-rank", "1 leaking",
    ]  # fmt: skip
    search = page.find("#search")
    for words, found in [
        ("GA", ["gamma", "gang"]), ("needle", ["gang"]), ("flaked t.py", ["beta"]),
        ("thread", ["alpha"]), ("bfloat16 alpha", []), (".*", []), ("gone", []),
    ]:  # fmt: skip
        search.send_keys(Keys.CONTROL, "a", Keys.NULL, words)
        assert listed(page) == found, words
    assert page.texts("#contents a") == ["Timeline", "Stale waives", "Tests"]
    search.send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE)
    before = page.run(PIXEL, LANES, 0.33, 0.2)
    for chip, found in [
        ("failed", ["gang"]), ("flaky", ["beta", "gang"]), ("multi-rank", ["gang"]), ("failed", []),
    ]:  # fmt: skip
        page.find(f"#filters .{chip}").click()
        assert listed(page) == found, chip
    assert page.texts("#matches") == ["0 of 4 tests"]
    assert page.run(PIXEL, LANES, 0.33, 0.2) != before


def test_the_timeline_shows_gangs_across_lanes_and_memory(show):
    page = show()
    red, green = [220, 52, 62], [124, 199, 160]
    assert [page.run(PIXEL, LANES, 0.65, y) for y in (0.2, 0.48, 0.8)] == [red] * 3
    assert page.run(PIXEL, LANES, 0.33, 0.2) == green
    assert page.texts(".chart .label div") == ["GPU 0", "72 GiB of 80 GiB", "RAM", "1 GiB of 4 GiB"]
    low, high = (page.run(PIXEL, ".chart canvas", x, 0.5) for x in (0.23, 0.73))
    assert low[2] - low[0] < 10 < high[2] - high[0]  # only the second is blue

    point_at(page, 0.65, 0.8).click().perform()
    assert page.texts("#dialog h2, #dialog pre") == ["t.py::gang", "A Needle here"]
    page.find("#close").click()
    point_at(page, 0.45, 0.5).click_and_hold().perform()
    point_at(page, 0.65, 0.5).release().perform()
    assert page.run(PIXEL, LANES, 0.97, 0.8) == red
    page.find("#zoom-all").click()
    assert page.run(PIXEL, LANES, 0.97, 0.2) == green


def test_lanes_and_charts_are_grouped_by_node(show):
    attempts = [
        ran("gang", 0, 1, "gw0", ranks=2, properties=((NODE, "n10, n2"),)),
        ran("one", 1, 1, "gw1", properties=((NODE, "n2"),)),
    ]
    page = show(
        made_up_run(attempts, usage=[UsagePeriod("n2", EPOCH, EPOCH + 2, 2, {}, (1, 2), {})])
    )
    assert page.texts(".node summary, .label > :first-child") == [
        "n2 1 lane", "gw1", "RAM", "n10 1 lane", "gw0",
    ]  # fmt: skip


def test_a_folded_node_is_drawn_when_it_is_opened(show):
    attempts = [ran(f"t{n}", 0, 1, f"gw{n}", properties=((NODE, f"n{n}"),)) for n in range(5)]
    page = show(made_up_run(attempts))
    assert "gw4" not in page.texts(".lanes .label")
    page.find(".node:last-of-type summary").send_keys(Keys.ENTER)
    page.wait_for_paint()
    assert page.run(PIXEL, f".node:last-of-type {LANES}", 0.55, 0.3) == [124, 199, 160]


def test_the_keyboard_reaches_everything(show):
    page = show()
    page.press("/", "beta")
    assert listed(page) == ["beta"]
    page.press(*[Keys.BACKSPACE] * 4, Keys.TAB, Keys.SPACE)
    assert listed(page) == ["gang"]
    page.press(Keys.SPACE)
    for _ in range(40):
        if page.run("return document.activeElement.matches(arguments[0])", LANES):
            break
        page.press(Keys.TAB)
    page.press(Keys.RIGHT, Keys.RIGHT, Keys.DOWN, Keys.LEFT, Keys.LEFT)
    assert page.texts("#chosen")[0].startswith("t.py::beta: failed, 2.0 s in gw1")
    page.press(Keys.ENTER)
    assert page.texts("#dialog h3") == ["Attempt 1 of 2 failed", "Attempt 2 of 2 passed"]
    page.press(Keys.ESCAPE, "+")
    assert page.texts("#dialog") == []
    assert page.find("#zoom-all").is_enabled()


def luminance(colour):
    numbers = [float(each) for each in re.findall(r"[\d.]+", colour)[:3]]
    parts = [each / (1 if colour.startswith("color") else 255) for each in numbers]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_contrast_and_the_switch_repaints(show, scheme):
    page = show(scheme=scheme)
    pairs = page.run("""
        const behind = (e) => {
          const colour = getComputedStyle(e).backgroundColor;
          return colour === "rgba(0, 0, 0, 0)" ? behind(e.parentElement) : colour;
        };
        return [...document.querySelectorAll("body *")]
          .filter((e) => e.checkVisibility() && [...e.childNodes].some((n) => n.data?.trim()))
          .map((e) => [getComputedStyle(e).color, behind(e)]);
    """)
    assert len(pairs) > 50
    for pair in set(map(tuple, pairs)):
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair

    def is_dark():
        body = page.run("return getComputedStyle(document.body).backgroundColor")
        return luminance(body) < 0.1, sum(page.run(PIXEL, LANES, 0.93, 0.8)) < 200

    assert is_dark() == (scheme == "dark",) * 2
    page.find("#theme").click()
    assert is_dark() == (scheme == "light",) * 2


def test_a_narrow_window_never_scrolls_sideways(show):
    run = usual_run()
    long = ran("x" * 300, 10, 50, outcome="failed", message="y" * 300, details="z" * 900)
    page = show(made_up_run([*run.attempts, long], usage=run.usage), width=340)
    assert page.run("return document.documentElement.scrollWidth") == 340
    assert page.find(LANES).size["width"] > 200


def test_long_lists_come_in_portions_and_can_be_sorted(show):
    page = show(made_up_run([ran(f"t{n:03}", n, n / 1000) for n in range(320)]))
    assert page.texts("#tests .name")[::49] == ["t319", "t270"]
    page.find("#tests .more").click()
    assert page.texts("#tests .more") == ["Show more (20 left)"]
    page.find("#tests th.wide button").send_keys(Keys.ENTER)
    assert page.texts("#tests .name")[0] == "t000"
    assert "no readings of memory" in page.find("#timeline").text


def test_failures_past_the_pages_room_keep_their_message(show, monkeypatch):
    monkeypatch.setattr(content, "MOST_TEXT", 50)
    attempts = [ran(t, 0, 1, t, "failed", message=f"bad {t}", details=t * 60) for t in "ab"]
    page = show(made_up_run(attempts))
    assert page.texts("#failures .message") == ["bad a", "bad b"]
    assert [text[:20] for text in page.texts("#failures pre")] == ["a" * 20, "The page has no room"]


def test_trends(show):
    series = [("import_peak_memory", "bytes", {"statement": "import a"}), ("speed", "1/s", {})]
    metrics = [
        Metric(name, value * 1024, unit, labels, EPOCH + value, "ci")
        for name, unit, labels in series
        for value in (2, 2, 3)
    ]
    page = show(metrics=metrics)
    assert page.texts("#imports strong, #metrics strong") == ["3 KiB", "3,072 1/s"]
    assert "+50.0% from the median" in page.find("#metrics").text
    assert len(page.texts("#metrics circle")) == 3


def test_cards_tell_old_values_from_new_and_close_values_apart(show):
    def metric(name, value, at, unit="", host="ci", test="t.py::alpha"):
        return Metric(name, value, unit, {}, EPOCH + at, host, test)

    metrics = [
        metric("a old", 5, -100), metric("loss", 0.912341, -100), metric("loss", 0.912349, 1),
        metric("loss", 3, 2, host="another job's"), metric("other", 0.9123492, 1),
        metric("of a shard", 7, 1, test="t.py::elsewhere"), metric("steps", 1234567, 1),
        metric("ram", GIB, -100, "bytes"), metric("ram", GIB + 2**19, 1, "bytes"),
    ]  # fmt: skip
    page = show(metrics=metrics)
    assert page.texts("#metrics strong") == ["0.912349", "0.9123492", "1.0005 GiB", "1,234,567"]
    assert page.texts("#metrics summary")[0] == "2 values, from 0.912341 to 0.912349"
    assert "+0.0009% from the median" in page.texts(".trend")[0]
    old = page.texts(".trend.old")
    assert ["Not from this run. It was 5 on" in old[0], "It was 7 on" in old[1]] == [True, True]
    page.find("#metrics summary").send_keys(Keys.ENTER)
    assert [text[:8] for text in page.texts("#metrics details div")] == ["0.912349", "0.912341"]


def test_the_page_says_how_many_series_it_has_no_room_for(show, monkeypatch):
    monkeypatch.setattr(trends, "MOST_CARDS", 1)
    page = show(metrics=[Metric(name, 1, "", {}, EPOCH, "ci") for name in "abc"])
    assert "no room for 2 more series" in page.texts("#metrics p")[0]

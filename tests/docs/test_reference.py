"""The reference names what there is, and the pages' links and options lead somewhere."""

import re

import pytest

from pytest_muster import hookspecs, options
from pytest_muster.cli.commands import COMMANDS

from .manual import FENCE, PAGES, ROOT

REFERENCE = (ROOT / "docs/reference.md").read_text()
NAMES = options._SINGLE | options._REPEATED | options._SWITCHES
FLAGS = set(map(options._flag, NAMES))
KEYS = set(map(options._key, NAMES | options._INI_ONLY))
USER_PAGES = [
    page for page in PAGES if page.stem not in ("architecture", "benchmarks", "CONTRIBUTING")
]


def column(title):
    """The names in a column of the reference's second table, each with the page of its row."""
    lines = REFERENCE.partition("## The rest")[2].splitlines()
    header, _, *rows = ([*map(str.strip, line.split("|"))] for line in lines if line[:1] == "|")
    return {
        name: re.search(r"\((.*)\)", row[1])[1]
        for row in rows
        for name in re.findall("`(.*?)`", row[header.index(title)])
    }


def test_it_names_every_option_key_hook_and_command():
    assert set(re.findall(r"^\| \[`(--muster[a-z-]*)", REFERENCE, re.M)) == FLAGS
    assert column("Ini keys").keys() == set(map(options._key, options._INI_ONLY))
    assert column("Hooks").keys() == {name for name in dir(hookspecs) if name.startswith("pytest_")}
    commands = {name.partition(" --")[0] for name in column("Commands")}
    assert commands == {f"muster {command}" for command in COMMANDS}


@pytest.mark.slow
def test_it_names_every_marker_and_fixture(suite):
    def added(flag, pattern):
        with_muster = suite.run(flag).output
        without = suite.pytest(flag, "-pno:muster").output
        return set(re.findall(pattern, with_muster, re.M)) - set(re.findall(pattern, without, re.M))

    assert column("Markers").keys() == added("--markers", r"^@pytest\.mark\.(\w+)")
    assert column("Fixtures").keys() == added("--fixtures", r"^(\w+)(?: \[\w+ scope\])? -- ")


@pytest.mark.parametrize("title", ["Ini keys", "Markers", "Fixtures", "Hooks", "Commands"])
def test_each_name_is_on_the_page_of_its_row(title):
    pages = column(title).items()
    assert [name for name, page in pages if name not in (ROOT / "docs" / page).read_text()] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_a_page_names_no_unknown_option_or_key(path):
    text = path.read_text()
    assert set(re.findall(r"--muster[a-z-]*", text)) <= FLAGS
    stored = {"muster_leak", "muster_migrations"}  # a JUnit property, and a table
    assert set(re.findall(r"\bmuster_\w+", text)) <= KEYS | stored


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    return re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", prose(path))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(path):
    def works(file, anchor):
        target = path.parent / (file or path.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(path) if not works(*link)] == []


@pytest.mark.parametrize("path", USER_PAGES, ids=lambda path: path.stem)
def test_a_page_opens_with_an_example_and_uses_no_internal_word(path):
    assert FENCE.search(path.read_text().partition("\n## ")[0])
    words = re.findall(r"(?i)\b(gangs?|leas(?:e|es|ed|ing)|controller|reaper)\b", prose(path))
    assert set(words) <= ({"gang"} if "called a *gang*" in prose(path) else set())


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert set(pages) <= {ROOT / file for file, _ in links(readme)}

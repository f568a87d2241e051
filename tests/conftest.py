import signal

import pytest

from pytest_muster.sharing.place import USERS_FOLDER
from support import core
from support.suite import Suite

# A shell ignores SIGINT in a background job, and the programs that tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)

STARTS_A_PROGRAM = {"suite", "place", "postgres", "browser", "each_browser"}


def pytest_addoption(parser):
    parser.addoption("--no-forks", action="store_true", help="ignore the marker forked_runs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the core tests and the quick subset.

    The quick subset is every unit test, and a few real runs from each file. Those are the tests
    that a file marks as `representative`, or else its first one. Each of them gives only its first
    case, and no `slow` test is among them.
    """
    real_runs = {}
    for item in items:
        if item.get_closest_marker("slow"):
            continue
        if marker := core.marker_for(item):
            item.add_marker(marker)
        if STARTS_A_PROGRAM.isdisjoint(item.fixturenames):
            item.add_marker("quick")
        else:
            real_runs.setdefault(item.path, {}).setdefault(item.originalname, item)
    for tests in real_runs.values():
        first_cases = list(tests.values())
        chosen = [item for item in first_cases if item.get_closest_marker("representative")]
        for item in chosen or first_cases[:1]:
            item.add_marker("quick")


@pytest.fixture(scope="session", autouse=True)
def own_budget(tmp_path_factory):
    """The runs that these tests start share nothing with the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(USERS_FOLDER, str(tmp_path_factory.mktemp("budgets") / "share"))
        yield


@pytest.fixture
def suite(tmp_path, request):
    """A small test suite in its own folder, run by a real pytest process."""
    forks = request.node.get_closest_marker("forked_runs") and not request.config.option.no_forks
    suite = Suite(tmp_path / "suite", bool(forks))
    yield suite
    assert suite.kill_survivors() == [], "the run left processes behind"


@pytest.fixture(params=["preload", "fork", "spawn"])
def start(request):
    """The option for each start mode in turn. The default is first, so the quick subset has it."""
    return f"--muster-start={request.param}"


def _started(kind):
    from support import browser  # The core tests run without Selenium.

    try:
        with getattr(browser, kind)() as started:
            yield started
    except browser.NoBrowser as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def _chromium():
    yield from _started("chromium")


@pytest.fixture(scope="session")
def _firefox():
    yield from _started("firefox")


@pytest.fixture
def browser(_chromium):
    yield _chromium
    assert _chromium.complaints() == []


@pytest.fixture(params=["chromium", "firefox"])
def each_browser(request):
    started = request.getfixturevalue(f"_{request.param}")
    yield started
    assert started.complaints() == []

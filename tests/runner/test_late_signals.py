"""Signals that arrive when only the reports are left to write."""

import os
import signal
import time

import pytest

from pytest_muster.controller import signals
from pytest_muster.history.location import DEFAULT
from support.page import statuses
from support.recording import stored_runs

pytestmark = pytest.mark.forked_runs


def test_further_signals_lose_no_report(suite):
    suite.write(
        conftest="""
        def pytest_sessionstart(session):
            if not hasattr(session.config, "workerinput"):
                (ROOT / "pid").write_text(str(os.getpid()))
        @pytest.hookimpl(tryfirst=True)
        def pytest_sessionfinish(session):
            if not hasattr(session.config, "workerinput"):
                for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
                    signal.raise_signal(number)
        """,
        test_it="""
        def test_passes(): pass
        def test_is_stopped():
            os.kill(int((ROOT / "pid").read_text()), signal.SIGTERM)
            time.sleep(60)
        """,
    )
    result = suite.run("--muster-workers=1", "--muster-html=page.html")
    assert result.verdicts == {"test_passes": "passed", "test_is_stopped": "failure"}
    assert (result.code, result.summary) == (2, "1 failed, 1 passed")
    assert statuses(suite.root / "page.html")["test_passes"] == "passed"
    assert stored_runs(suite.root / DEFAULT)[-1].exit_code == 2


@pytest.fixture
def held():
    """SIGTERM is held, and its usual handler raises KeyboardInterrupt."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    ending = signals.EndingSignals([])
    ending.hold_for_reports()
    yield
    ending.release()
    assert signal.signal(signal.SIGTERM, before) is signal.default_int_handler


def test_a_plugin_that_hangs_gets_the_signal_in_the_end(held, monkeypatch):
    monkeypatch.setattr(signals, "_SECONDS_TO_REPORT", 0.05)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        signal.raise_signal(signal.SIGTERM)
        time.sleep(30)


def test_a_plugin_can_still_end_its_own_forks(held, monkeypatch):
    other = os.getpid() + 1
    with monkeypatch.context() as patch:
        patch.setattr(signals.os, "getpid", lambda: other)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)

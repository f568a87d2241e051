"""A signal that waits for the reports can be insisted on."""

import signal

import pytest

from pytest_muster.controller import signals


@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGINT, 2), (signal.SIGTERM, 30)])
def test_a_later_signal_acts_even_if_no_thread_can_start(monkeypatch, request, number, seconds):
    def refuse(timer):
        raise RuntimeError("can't start new thread")

    clock, acted = [0], []
    monkeypatch.setattr(signals, "monotonic", lambda: clock[0])
    monkeypatch.setattr(signals.threading.Timer, "start", refuse)
    before = signal.signal(number, lambda *_: acted.append(clock[0]))
    request.addfinalizer(lambda: signal.signal(number, before))
    ending = signals.EndingSignals([])
    request.addfinalizer(ending.release)
    ending.hold_for_reports()
    for moment in 0, seconds - 1, seconds:
        clock[0] = moment
        signal.raise_signal(number)
    assert acted == [seconds]

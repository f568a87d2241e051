"""A worker collects garbage after a test only when that could free much."""

import mmap

from pytest_muster.worker import monitor

MIB = 1 << 20


def test_slow_growth_is_reported_at_once_and_collected_rarely(monkeypatch):
    collections, kept, reported = [], [], []
    monkeypatch.setattr(monitor, "collect_garbage", lambda: collections.append(len(kept)))
    meter = monitor.Meter(None)
    for _ in range(4):
        kept.append(mmap.mmap(-1, 100 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        reported.append(round(meter.end_test()[1].memory / (100 * MIB)))
    assert (collections, reported[:2]) == ([3], [1, 2])

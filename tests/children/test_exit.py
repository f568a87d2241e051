"""A warm process ends sooner than a cold one, which must not cut torch's threads short."""

import threading

from pytest_muster.frameworks import runtimes
from pytest_muster.processes import tree


def test_the_exit_waits_until_torchs_threads_are_idle(monkeypatch):
    named, done = threading.Event(), threading.Event()

    def group_thread():
        tree.rename("pt_gloo_runloop")
        named.set()
        done.wait()

    thread = threading.Thread(target=group_thread)
    thread.start()
    named.wait()
    try:
        assert runtimes._states_of_torch_threads()
    finally:
        done.set()
        thread.join()

    states = iter([{b"R"}] * 5 + [{b"S"}, None])
    monkeypatch.setattr(runtimes, "_states_of_torch_threads", lambda: next(states))
    runtimes.let_process_groups_settle()
    assert list(states) == [None]

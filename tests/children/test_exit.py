"""A warm process ends sooner than a cold one, which must not cut torch's threads short."""

import hashlib
import threading

from pytest_muster.frameworks import runtimes
from pytest_muster.processes import tree


def test_the_exit_waits_until_torchs_threads_are_idle(monkeypatch):
    monkeypatch.setattr(runtimes, "_TO_SETTLE", 600)
    named, may_end, results = threading.Event(), threading.Event(), []

    def group_thread():
        tree.rename("pt_gloo_runloop")
        named.set()
        # Like a collective, this works without the GIL, and needs it at the end.
        results.append(hashlib.pbkdf2_hmac("sha256", b"", b"", 300_000))
        may_end.wait()

    thread = threading.Thread(target=group_thread)
    thread.start()
    named.wait()
    try:
        runtimes.let_process_groups_settle()
        assert results
    finally:
        may_end.set()
        thread.join()

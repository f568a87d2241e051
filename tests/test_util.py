"""Small functions that several packages share."""

import os
import subprocess

from pytest_muster.processes.tree import is_alive
from pytest_muster.util.digest import short_digest
from pytest_muster.util.text import file_of


def test_the_file_ends_at_the_first_separator():
    assert file_of("a/test_b.py::TestC::test_d[x::y]") == file_of("a/test_b.py") == "a/test_b.py"


def test_digests_in_stored_histories_still_match():
    assert short_digest([]) == "4f53cda18c2baa0c"


def test_a_process_is_dead_before_it_is_reaped():
    assert is_alive(os.getpid())
    with subprocess.Popen(["true"]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert not is_alive(process.pid)
    assert not is_alive(process.pid)

import sys
from pathlib import Path

import pytest

from support.simulated_gpu import Machine

pytestmark = pytest.mark.forked_runs

FORK = "--muster-start=fork"


def test_one_test_gets_one_worker(suite):
    suite.write(
        test_light="""
        @pytest.mark.parametrize("number", range(20))
        def test_light(number): pass
    """,
        conftest="def pytest_sessionfinish(): note('finish')",
    )
    for _ in range(2):
        result = suite.run()
        assert "workers start by preload" in result.output
        assert result.summary == "20 passed"
    for _ in range(2):
        suite.forget_notes()
        assert suite.run("-k", "19").summary == "1 passed, 19 deselected"
        assert len(suite.notes("finish")) == 2  # the controller's and one worker's


@pytest.mark.parametrize("mode", ["preload", "spawn"])
def test_a_file_in_the_current_folder_hides_no_standard_module(suite, mode):
    suite.file("json.py", "raise SystemExit('not the standard one')")
    suite.file("tests/test_it.py", "def test_it(): pass")
    # The script, since `python -m pytest` would itself import that file.
    script = Path(sys.executable).with_name("pytest")
    suite.command = lambda *args: [script, "-pmuster", "--junitxml=junit.xml", *args]
    assert suite.run(f"--muster-start={mode}").summary == "1 passed"


@pytest.mark.representative
def test_workers_start_when_warnings_are_errors(suite, start):
    suite.write(test_it="def test_it(): pass")
    assert suite.run(start, "-W", "error", "--", "test_it.py").summary == "1 passed"


def test_cuda_in_a_skipif_is_harmless_even_if_fork_is_asked_for(suite, tmp_path):
    suite.env = Machine(tmp_path).environ(suite.env)
    uses_gpu = "import simcuda\n{}\ndef test_{}(): simcuda.allocate('1GiB')"
    skip = "@pytest.mark.skipif(simcuda.capability() < (8, 0), reason='old')"
    suite.write(test_a=uses_gpu.format("", "a"), test_b=uses_gpu.format(skip, "b"))
    suite.write(test_c=uses_gpu.format("", "c"))
    for _ in "first run", "with history":
        assert suite.run().summary == "3 passed"
    result = suite.run(FORK)
    assert result.summary == "3 passed"
    assert "loads the suite for itself, because test_b.py starts CUDA" in result.output
    assert "start by fork\n" in suite.run(FORK, "test_a.py").output


@pytest.mark.representative
def test_fork_loads_the_suite_once(suite):
    suite.write(test_it="note('import')\ndef test_a(): pass\ndef test_b(): pass")
    assert (suite.run(FORK).summary, suite.notes()) == ("2 passed", [("import",)])


def test_fork_names_a_native_thread(suite):
    suite.write(
        test_native="""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
        def test_it(): pass
    """
    )
    assert "although test_native.py starts a thread" in suite.run(FORK).output


def test_fork_does_not_name_a_thread_that_is_about_to_end(suite):
    suite.write(
        test_native="""
        import hashlib
        from pytest_muster.startup import fork_safety
        fork_safety._TO_END = 60  # however busy the machine is
        threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha1", b"", b"", 10**6)).start()
        def test_it(): pass
    """
    )
    assert "workers start by fork\n" in suite.run(FORK).output


@pytest.mark.slow
def test_openmp_started_at_import_does_not_hang_a_fork(suite):
    suite.env["OMP_NUM_THREADS"] = "2"
    suite.write(
        test_torch="""
        import torch
        torch.ones(4_000_000).exp()
        def test_it():
            assert torch.get_num_threads() == 2
            torch.ones(4_000_000).exp()
    """
    )
    result = suite.run(FORK, "--muster-timeout=60")
    assert result.code == 0
    assert "start by fork\n" in result.output


def test_forked_workers_share_neither_files_nor_exit_handlers(suite):
    suite.write(
        test_state="""
        import atexit, random
        SOURCE = open(__file__, "rb", buffering=0)
        atexit.register(note, "exit")
        random.seed(7)
        @pytest.mark.parametrize("number", range(3))
        def test_it(number):
            assert SOURCE.read(6) == b"import"
            assert random.random() == random.Random(7).random()
    """
    )
    result = suite.run(FORK, "--muster-isolate=test")
    assert (result.summary, suite.notes()) == ("3 passed", [("exit",)])


def test_a_test_that_only_one_side_collects_fails_the_run(suite):
    suite.write(
        test_it="""
        if os.getenv("PYTEST_XDIST_WORKER"):
            def test_in_workers(): pass
        else:
            def test_in_controller(): pass
    """
    )
    result = suite.run()
    assert result.code == 1
    assert "was not collected in its worker" in result.text("test_in_controller")
    assert "test_it.py::test_in_workers" in result.output


def test_thread_and_cuda_variables_precede_conftest_files_and_yield_to_the_user(suite):
    names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"
    suite.write(
        conftest=f"note(*map(os.getenv, {(*names, 'PYTORCH_NVML_BASED_CUDA_CHECK')}))",
        test_it="def test_it(): pass",
    )
    suite.run("--muster-workers=512")
    assert suite.notes() == [("1", "1", "1", "1")] * 2
    suite.forget_notes()
    suite.env |= {"OMP_NUM_THREADS": "3", "PYTORCH_NVML_BASED_CUDA_CHECK": "0"}
    suite.run("--muster-workers=512")
    assert set(suite.notes()) == {("3", None, "1", "0")}

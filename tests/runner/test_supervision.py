import os
import signal

import pytest

from support.suite import wait_until
from support.time_limits import clock_starts_after

pytestmark = pytest.mark.forked_runs

SLEEPER = """
    @pytest.fixture
    def resource():
        yield
        note("torn down")
    @pytest.mark.parametrize("number", range(3))
    def test_quick(number): pass
    def test_sleeper(resource):
        subprocess.Popen(["sleep", "120"], start_new_session=True)
        touch("asleep")
        time.sleep(120)
    @pytest.mark.parametrize("number", range(2))
    def test_waiting(number): note("ran")
"""


@pytest.mark.representative
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_with_a_whole_report(suite, number):
    suite.write(test_run=SLEEPER)
    process = suite.start("--muster", "--muster-workers=1")
    suite.wait_for("asleep")
    process.send_signal(number)
    result = suite.finish(process)
    assert result.code == 2
    assert list(result.verdicts.values()) == ["passed"] * 3 + ["failure"] + ["skipped"] * 2
    assert number.name in result.text("test_sleeper")
    assert "not run" in result.text("test_waiting[0]")
    assert "2 not run" in result.output
    assert suite.notes() == [("torn down",)]


@pytest.mark.representative
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_a_killed_controller(suite, start, kill):
    suite.write(test_run=SLEEPER)
    process = suite.start("--muster", "--muster-workers=1", start)
    suite.wait_for("asleep")
    kill(process.pid, signal.SIGKILL)
    process.wait()
    assert wait_until(lambda: not suite.processes())
    assert list(suite.root.parent.glob("muster-*")) == []


@pytest.mark.representative
def test_a_timeout_interrupts_from_inside_so_fixtures_are_torn_down(suite):
    suite.write(
        conftest=clock_starts_after("test_reads_for_ever", "reading"),
        test_slow="""
        @pytest.fixture(scope="session")
        def resource():
            yield
            note("torn down")
        @pytest.fixture
        def endless(): time.sleep(60)
        def test_setup_counts(endless): pass
        @pytest.mark.timeout(func_only=True)
        def test_reads_for_ever(resource): touch("reading"), os.read(os.pipe()[0], 1)
        @pytest.mark.timeout(60)
        def test_marker_wins(): time.sleep(0.8)
        @pytest.mark.timeout(0)
        def test_no_limit(): time.sleep(0.8)
        @pytest.mark.timeout(func_only=True)
        def test_swallows_it():
            try: time.sleep(60)
            except BaseException: pass
        @pytest.mark.timeout(func_only=True)
        def test_stops_itself(): os.kill(os.getpid(), signal.SIGSTOP); time.sleep(60)
    """,
    )
    result = suite.run("--muster-timeout=0.5", "--muster-workers=6")
    assert result.verdicts == {
        "test_reads_for_ever": "failure", "test_marker_wins": "passed", "test_no_limit": "passed",
        "test_swallows_it": "failure", "test_stops_itself": "failure", "test_setup_counts": "error",
    }  # fmt: skip
    assert suite.notes() == [("torn down",)]
    assert "SLOW" in result.output


def test_there_is_no_cap_on_restarts(suite):
    suite.write(
        test_crashes="""
        @pytest.mark.parametrize("number", range(40))
        def test_crash(number): os.abort()
        def test_last(): pass
    """
    )
    assert suite.run().summary == "40 failed, 1 passed"


@pytest.mark.parametrize("mode", ["preload", "spawn"])
def test_workers_that_can_never_start_leave_the_tests_to_the_controller(suite, mode):
    suite.write(
        test_one="def test_one(): pass",
        conftest="""
        if "PYTEST_XDIST_WORKER" in os.environ:
            raise ImportError("no licence " + "for workers")
    """,
    )
    result = suite.run(f"--muster-start={mode}")
    assert (result.code, result.verdicts) == (0, {"test_one": "passed"})
    assert "no licence for workers" in result.output


def test_a_worker_that_dies_between_tests_fails_the_run(suite):
    suite.write(
        test_two="""
        def test_first():
            import pytest_muster.worker.loop as loop
            loop.Loop._begin_test = lambda *_: os._exit(9)
        def test_second(): pass
    """
    )
    result = suite.run("--muster-workers=1")
    assert (result.code, result.summary) == (1, "2 passed, 1 error")
    assert "exited with status 9 between tests, after test_two.py::test_first" in result.output


@pytest.mark.slow
def test_a_thread_or_exit_handler_that_never_ends_is_named(suite):
    suite.write(
        test_leaks="""
        import atexit
        def never_returns(): time.sleep(120)
        def test_thread(): threading.Thread(target=never_returns, name="pump").start()
        def test_handler(): atexit.register(never_returns)
    """,
        # tests/controller checks the real limit, on a fake clock.
        conftest="""
        from functools import partialmethod
        from pytest_muster.controller.gang import TimeLimits
        TimeLimits.__init__ = partialmethod(TimeLimits.__init__, exit_handlers=6)
    """,
    )
    result = suite.run("--muster-isolate=test")
    assert (result.code, result.summary) == (0, "2 passed")
    assert "the thread 'pump', started by test_leaks.py::test_thread" in result.output
    assert "an exit handler" in result.output
    assert "in never_returns" in result.output


@pytest.mark.parametrize(
    ("mischief", "verdict"),
    [
        ("os.closerange(3, 1024)", "failure"),
        ("os.killpg(0, signal.SIGKILL)", "failure"),
        ("os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)", "failure"),
        ("os.killpg(0, signal.SIGTERM)", "failure"),
        ("os.close(1); os.close(2)", "passed"),
        ("os.chdir(tmp_path); os.rmdir(tmp_path)", "passed"),
        ("pid = os.fork(); pid and os.waitpid(pid, 0)", "passed"),
        ("os.setsid()", "passed"),
        ("import socket; socket.setdefaulttimeout(1e-6)", "passed"),
        ("request.node.user_properties.append(('lock', threading.Lock()))", "passed"),
        ("time.monotonic = time.process_time = lambda: 0; os.getcwd = os.getcwd", "passed"),
    ],
)
def test_mischief_harms_no_other_test(suite, mischief, verdict):
    suite.write(
        test_mischief=f"""
        def test_culprit(tmp_path, request):
            subprocess.Popen(["sleep", "120"], start_new_session=True)
            {mischief}
        def test_innocent():
            print(os.getcwd())
            note("ran")
    """
    )
    result = suite.run("--muster-workers=1")
    assert result.verdicts == {"test_culprit": verdict, "test_innocent": "passed"}
    assert suite.notes() == [("ran",)]


def test_tests_can_start_processes_of_their_own(suite, start):
    suite.forks = False  # A warm child depends on the variables that the interpreter was given.
    suite.write(
        test_pools="""
        import multiprocessing
        @pytest.mark.parametrize("method", ["fork", "spawn"])
        def test_pool(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.map(abs, [-1]) == [1]
    """
    )
    assert suite.run(start).code == 0


def test_a_hook_can_report_a_device_fault(suite):
    suite.write(
        test_device="""
        def test_breaks(): os.environ["BROKEN"] = "1"
        def test_next(): pass
    """,
        conftest="""
        def pytest_muster_device_fault():
            return os.environ.get("BROKEN") and "the accelerator is on fire"
    """,
    )
    result = suite.run("--muster-workers=1")
    assert result.verdicts == {"test_breaks": "failure", "test_next": "passed"}
    assert "the accelerator is on fire" in result.text("test_breaks")


def test_many_workers_fit_under_a_low_limit_on_open_files(suite):
    suite.write(
        conftest="""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    """,
        test_it="""
        @pytest.mark.parametrize("number", range(24))
        def test_it(number): pass
    """,
    )
    assert suite.run("--muster-workers=24").summary == "24 passed"


def test_a_suites_mocks_do_not_reach_the_runner(suite, start):
    suite.write(
        conftest="""
        import socket
        def refuse(*args, **kwargs): raise RuntimeError("no network")
        socket.socket.sendall = socket.socket.recv = socket.socketpair = refuse
        # As freezegun does it: under every name that the function has.
        real = time.monotonic
        for module in list(sys.modules.values()):
            if module.__name__.startswith(("time", "pytest_muster")) and vars(module).get("monotonic") is real:
                module.monotonic = lambda: 0.0
    """,
        test_it="""
        import io, types
        @pytest.mark.timeout(0.3, func_only=True)
        def test_hangs(): time.sleep(60)
        def test_mocks(monkeypatch):
            monkeypatch.setattr(io, "BytesIO", None)
            torch = types.ModuleType("torch")
            torch.cuda = types.SimpleNamespace(is_initialized=lambda: pytest.fail("not now"))
            monkeypatch.setitem(sys.modules, "torch", torch)
    """,
    )
    assert suite.run(start).verdicts == {"test_hangs": "failure", "test_mocks": "passed"}


@pytest.mark.slow
def test_a_mocked_cuda_error_is_not_a_sticky_one(suite):
    suite.write(
        test_it="""
        import torch
        def test_handles_it(monkeypatch):
            def fail(): raise RuntimeError("CUDA error: device-side assert triggered")
            monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
            monkeypatch.setattr(torch.cuda, "synchronize", fail)
    """
    )
    assert suite.run().summary == "1 passed"


def test_a_test_that_outlasts_its_limit_fails_though_it_takes_the_signal_for_itself(suite):
    suite.write(
        conftest=clock_starts_after("test_deaf", "deaf"),
        test_it="""
        @pytest.mark.timeout(0.2, func_only=True)
        def test_deaf():
            signal.signal(signal.SIGRTMIN + 6, lambda *_: touch("signalled"))
            touch("deaf")
            wait_for("signalled")

        def test_next(): ...
        """,
    )
    result = suite.run("--muster-workers=1")
    assert result.verdicts == {"test_deaf": "failure", "test_next": "passed"}
    assert "Timeout: still running after 0.2 s" in result.text("test_deaf")

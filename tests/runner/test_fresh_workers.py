"""A worker runs the user's code anew, and begins and ends as an interpreter does."""

import gzip
import json
import subprocess
import sys

import pytest

ISOLATED = "--muster-isolate=test"
THREE = "@pytest.mark.parametrize('number', range(3))\n"

MADE_WHILE_LOADING = """
    import multiprocessing, socket, subprocess, tempfile, uuid, atexit
    from concurrent.futures import ThreadPoolExecutor
    PID, NAME, EVENT = os.getpid(), uuid.uuid4().hex, multiprocessing.Event()
    WORKER, FOLDER = os.getenv("PYTEST_XDIST_WORKER"), tempfile.TemporaryDirectory()
    POOL, PAIR = ThreadPoolExecutor(1), socket.socketpair()
    POOL.submit(int).result()
    SERVER = subprocess.Popen(["sleep", "120"])
    atexit.register(SERVER.kill)
"""
USES_IT = """
    import made
    @pytest.mark.parametrize("number", range(3))
    def test_it(number, worker_id, request):
        assert (made.PID, made.WORKER) == (os.getpid(), worker_id)
        assert request.config.configured_in == os.getpid()
        assert not made.EVENT.is_set()
        made.EVENT.set()
        made.PAIR[0].send(b"%d" % number)
        assert made.PAIR[1].recv(9, 2) == b"%d" % number
        assert made.POOL.submit(int).result(30) == 0
        assert made.SERVER.poll() is None and os.path.isdir(made.FOLDER.name)
        note(made.NAME)
"""


@pytest.mark.forked_runs
def test_nothing_that_the_suite_makes_as_it_loads_is_shared(suite):
    configure = "def pytest_configure(config): config.configured_in = os.getpid()"
    suite.write(made=MADE_WHILE_LOADING, test_it=USES_IT, conftest=configure)
    for _ in "first run", "with history":
        assert suite.run_in_workers(ISOLATED).summary == "3 passed"
    assert len(set(suite.notes())) == 6


@pytest.mark.forked_runs
def test_a_plugin_of_the_project_is_loaded_anew(suite):
    suite.write(
        own_plugin="PID = os.getpid()",
        test_it="import own_plugin\ndef test_it(): assert own_plugin.PID == os.getpid()",
    )
    for _ in "first run", "with history":
        assert suite.run_in_workers("-pown_plugin").summary == "1 passed"


@pytest.mark.forked_runs
def test_an_installed_plugin_sees_the_workers_name_as_it_is_imported(suite):
    suite.install(nosy="import os\nWORKER = os.getenv('PYTEST_XDIST_WORKER')")
    suite.write(test_it="import nosy\ndef test_it(): assert nosy.WORKER == 'gw0'")
    assert suite.run_in_workers("-pnosy").summary == "1 passed"


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("import jax.numpy as jnp\nONES = jnp.ones(2)\ndef test_it(): assert (ONES + ONES).sum() == 4", id="JAX"),
        pytest.param("from mpi4py import MPI\ndef test_it(): assert MPI.COMM_WORLD.allreduce(1) == 1", id="MPI"),
    ],
)  # fmt: skip
@pytest.mark.slow
def test_a_runtime_that_is_started_at_import_works(suite, source):
    suite.write(test_it=source)
    for _ in "first run", "with history":
        assert suite.run_in_workers("--muster-timeout=60").summary == "1 passed"


def test_generators_of_libraries_diverge_unless_they_were_seeded(suite):
    suite.install(
        draws="""
        import random, numpy as np
        FREE = random.Random().random, np.random.default_rng().random, np.random.RandomState().rand, np.random.rand, random.random
        SEEDED = random.Random(1).random, np.random.default_rng(1).random, np.random.RandomState(1).rand
    """
    )
    suite.write(
        test_it=f"""import draws
{THREE}def test_it(number):
    for draw in draws.FREE: note("free", draw())
    note("seeded", *(draw() for draw in draws.SEEDED))
"""
    )
    assert suite.run_in_workers(ISOLATED).code == 0
    assert (len(set(suite.notes("free"))), len(set(suite.notes("seeded")))) == (15, 1)


def test_a_library_that_seeds_the_random_module_does_so_in_each_worker(suite):
    suite.install(seeds="import random; random.seed(5)")
    check = "assert random.random() == random.Random(5).random()"
    suite.write(test_it=f"import random, seeds\ndef test_it(): {check}")
    assert suite.run_in_workers().code == 0


@pytest.mark.parametrize("how", [(), ("--muster-start=spawn",), ("-pkit",)])
def test_the_interpreter_looks_as_under_plain_pytest(suite, how):
    suite.install(library="")
    suite.write(
        test_it="""
        import __main__, gc, library, traceback
        AT_IMPORT, MADE_AT_IMPORT = (gc.isenabled(), gc.get_threshold()), []
        def test_it():
            is_seen = any(each is MADE_AT_IMPORT for each in gc.get_objects())
            note("state", AT_IMPORT, is_seen, __main__.__file__, os.getenv("PYTHONHASHSEED"), hasattr(sys, "last_type"))
            note("frames", len(traceback.extract_stack()))
    """
    )
    suite.pytest()
    for _ in "first run", "with history":
        assert suite.run_in_workers(*how).code == 0
    plain, *ours = suite.notes("state")
    assert ours == [plain] * 2
    plain, *ours = suite.notes("frames")
    assert max(ours)[0] <= plain[0] + 2


SAVES_AT_THE_END = """
    import atexit, ctypes, gzip, os
    PENDING, PLAIN = [], open("plain.txt", "a")
    def save(kind):
        with open(f"{kind}.txt", "a") as file: file.writelines(PENDING)
    atexit.register(save, "atexit")
    def track(number):
        PENDING.append(f"{number}\\n")
        print(number, file=PLAIN)
"""


@pytest.mark.parametrize("marker", ["", "@pytest.mark.ranks(1, backend='env')"])
def test_what_is_saved_as_a_process_ends_is_not_lost(suite, marker):
    suite.install(tracker=SAVES_AT_THE_END)
    suite.write(
        conftest="import tracker\ndef pytest_unconfigure(): tracker.save('unconfigure')",
        test_it=f"""import gzip, tracker
class Saver:
    def __del__(self, save=tracker.PENDING, write=os.write, file=os.open("del.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)):
        write(file, "".join(save).encode())
SAVER, PACKED = Saver(), gzip.open(f"{{os.getpid()}}.gz", "wt")
{marker}
{THREE}def test_it(number):
    tracker.track(number)
    print(number, file=PACKED)
""",
    )
    for _ in "first run", "with history":
        assert suite.run_in_workers().code == 0
    for kind in "atexit", "plain", "unconfigure", "del":
        assert sorted((suite.root / f"{kind}.txt").read_text().split()) == [*"001122"], kind
    packed = b"".join(gzip.decompress(path.read_bytes()) for path in suite.root.glob("*.gz"))
    assert sorted(packed.decode().split()) == [*"001122"]


def test_a_native_exit_handler_of_the_suite_runs(suite):
    suite.write(
        test_it="""
        import ctypes
        def test_it():
            libc = ctypes.CDLL(None)
            libc.strdup.restype = ctypes.c_void_p
            touch("left")
            libc["__cxa_atexit"](libc.unlink, ctypes.c_void_p(libc.strdup(b"left")), None)
    """
    )
    assert suite.run_in_workers().code == 0
    assert not (suite.root / "left").exists()


@pytest.mark.slow
@pytest.mark.forked_runs
def test_a_slow_exit_handler_is_waited_for(suite):
    handler = "lambda: (time.sleep(4), note('saved'))"
    suite.write(test_it=f"import atexit\ndef test_it(): atexit.register({handler})")
    assert (suite.run_in_workers().code, suite.notes()) == (0, [("saved",)])


@pytest.mark.parametrize(
    "hook",
    [
        "def pytest_unconfigure(): SEEN and sys.exit('leaks found')",
        "def pytest_unconfigure(): assert not SEEN",
        "def pytest_sessionfinish(): assert not SEEN",
        "def pytest_sessionfinish(session): session.exitstatus = len(SEEN)",
        "def pytest_sessionfinish(): SEEN and pytest.exit('leaks found', 7)",
        "def pytest_runtest_logfinish(): SEEN and setattr(SEEN[0], 'testsfailed', 1)",
        "import atexit; atexit.register(lambda: SEEN and os._exit(3))",
    ],
)
@pytest.mark.forked_runs
def test_a_session_that_ends_in_failure_fails_the_run(suite, hook):
    fixture = "@pytest.fixture\ndef seen(request): SEEN.append(request.session)"
    suite.write(conftest=f"SEEN = []\n{fixture}\n{hook}", test_it="def test_it(seen): pass")
    assert suite.run_in_workers().summary == "1 passed, 1 error"


@pytest.mark.forked_runs
def test_xfail_excuses_only_the_teardown_that_it_would_under_plain_pytest(suite):
    suite.write(
        test_it="""
        @pytest.fixture(scope="module")
        def server():
            yield
            raise RuntimeError("wide")
        @pytest.fixture
        def client():
            yield
            raise RuntimeError("narrow")
        @pytest.mark.xfail
        def test_wide(server): assert False
        @pytest.mark.xfail
        def test_narrow(client): pass
        def test_last(): pass
    """
    )
    result = suite.run_in_workers(ISOLATED)
    assert "1 error" in result.summary
    assert "ERROR test_it.py::test_wide - RuntimeError: wide" in result.output


@pytest.mark.forked_runs
def test_odd_properties_and_warnings_reach_the_report(suite):
    suite.write(
        test_it="""
        import enum, warnings
        from unittest import mock
        class Mute:
            def __str__(self): raise SystemExit
        class Both(KeyError, UserWarning): pass
        class Wordless(UserWarning):
            def __init__(self, needs, two): pass
        def test_it(record_property):
            class Local: pass
            colour = enum.Enum("Colour", "RED")
            for value in Local, colour, colour.RED, Mute(), mock.Mock(spec=dict), lambda: 0, os, {Local: [Local()]}:
                record_property("odd", value)
            warnings.warn("first", Both)
            warnings.warn(Wordless(1, 2))
    """
    )
    result = suite.run_in_workers("-ojunit_family=xunit1")
    assert result.summary == "1 passed, 2 warnings"
    assert len(result.cases[0].findall("properties/property")) == 8


MOCKED = [
    "select.poll", "select.select", "os.getpid", "os.getppid", "os.read", "os.open", "os.truncate",
    "os.listdir", "pickle.loads", "pickle.Pickler", "socket.socket", "socket.recv_fds", "time.sleep",
    "time.monotonic", "time.clock_gettime", "threading.active_count", "threading.enumerate",
    "signal.signal", "signal.siginterrupt", "resource.getrusage", "gc.collect", "ctypes.CDLL",
]  # fmt: skip


@pytest.mark.forked_runs
def test_a_suites_mocks_do_not_reach_muster(suite):
    suite.write(
        test_it=f"""
        import contextlib
        from unittest import mock
        @pytest.fixture(scope="module", autouse=True)
        def mocks():
            with contextlib.ExitStack() as stack:
                made = [stack.enter_context(mock.patch(name)) for name in {MOCKED}]
                yield
            assert [each for each in made if each.called] == []
        @pytest.mark.parametrize("number", range(4))
        def test_alone(number): mocks.kept = b"x" * 50_000_000 * number
        @pytest.mark.ranks(2, backend="env")
        def test_ranks(): pass
    """
    )
    assert suite.run_in_workers("--muster-timeout=30").summary == "5 passed"


@pytest.mark.forked_runs
def test_no_file_appears_in_the_tree_while_a_test_runs(suite):
    suite.write(
        test_it="""
        def files(): return {path for path in ROOT.rglob("*") if "__pycache__" not in path.parts}
        def test_watches():
            before, end = files(), time.monotonic() + 1.5
            while time.monotonic() < end:
                assert files() <= before
        @pytest.mark.parametrize("number", range(60))
        def test_other(number): time.sleep(0.02)
    """
    )
    assert suite.run_in_workers().summary == "61 passed"


@pytest.mark.parametrize("marker", ["", "@pytest.mark.ranks(1, backend='env')"])
def test_coverage_run_measures_workers_without_any_setting(suite, marker):
    suite.file("measured.py", "".join(f"def f{n}():\n    return {n}\n" for n in range(4)))
    test = f"{marker}\n{THREE}def test_it(number): getattr(measured, f'f{{number}}')()"
    suite.write(test_it=f"import measured\n{test}")
    tool = [sys.executable, "-m", "coverage"]
    usual = suite.command
    suite.command = lambda *args: [*tool, "run", "--include=measured.py", *usual(*args)[1:]]
    assert (suite.pytest() if marker else suite.run_in_workers()).summary == "3 passed"
    report = subprocess.check_output([*tool, "json", "-qo", "-"], cwd=suite.root)
    assert json.loads(report)["files"]["measured.py"]["missing_lines"] == [8]

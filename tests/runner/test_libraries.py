"""Libraries are imported ahead, and a suite cannot tell."""

import sqlite3

import pytest

from support.simulated_gpu import Machine

pytestmark = pytest.mark.forked_runs

ISOLATED = "--muster-isolate=test"
BOTH_RUNS = "first run", "with history"
COUNTED = """import json, os, sys
with open("notes", "a") as notes:
    print(json.dumps([__name__]), file=notes)
"""
READS = COUNTED + "SETTING = os.environ.get('SETTING')\n"


def four_tests(imports, check="pass"):
    marker = "@pytest.mark.parametrize('number', range(4))"
    return f"import {imports}\n{marker}\ndef test_it(number, worker_id): {check}"


def imports_of(suite, module, *args):
    """How often a run that passes imports this module."""
    suite.forget_notes()
    assert suite.run_in_workers(*args).code == 0
    return len(suite.notes(module))


@pytest.mark.parametrize("args", [(), (ISOLATED,)])
def test_with_a_history_a_library_is_imported_once_for_all(suite, args):
    suite.install(library=READS)
    suite.write(
        conftest="os.environ['SETTING'] = 'from the conftest file'",
        test_it=four_tests("library", "assert library.SETTING == os.environ['SETTING']"),
    )
    assert [imports_of(suite, "library", *args) for _ in range(3)] == [2, 1, 1]


def test_with_a_history_workers_collect_while_the_controller_does(suite):
    suite.write(
        test_it="""
        if name := os.getenv("PYTEST_XDIST_WORKER"):
            touch(name)
        elif os.getenv("MEET"):
            wait_for("gw0"), wait_for("gw1")
        def test_a(): assert os.environ["MUSTER_CPUS"]
        def test_b(): pass
    """
    )
    assert suite.run_in_workers().code == 0
    for name in "gw0", "gw1":
        (suite.root / name).unlink()
    suite.env["MEET"] = "1"
    assert suite.run_in_workers().summary == "2 passed"


@pytest.mark.parametrize(
    ("tests", "summary"),
    [
        ("def test_a(): pass", "1 passed"),
        ("", "no tests ran"),
        ("def test_a(:", "1 error"),
        ("@pytest.mark.needs(cpus=2)\ndef test_a(): assert os.environ['OMP_NUM_THREADS'] == '2'", "1 passed"),
    ],
)  # fmt: skip
def test_workers_that_were_started_in_vain_end_their_sessions(suite, tests, summary):
    suite.write(
        conftest="def pytest_sessionstart(): note('start')\ndef pytest_sessionfinish(): note('end')",
        test_it=four_tests("json"),
    )
    suite.run()
    suite.write(test_it=tests)
    result = suite.run()
    assert result.summary == summary
    assert result.output.count(f"= {summary} in ") == 1
    assert ("muster: starting over" in result.output) == ("error" in summary)
    assert len(suite.notes("start")) == len(suite.notes("end"))


def test_a_worker_that_wins_a_race_for_a_lock_does_not_fail_the_collection(suite):
    suite.write(test_it=four_tests("json"))
    suite.run()
    takes_lock = """
        import fcntl
        if not os.getenv("PYTEST_XDIST_WORKER") and first_time("raced"): wait_for("taken")
        LOCK = open("lock", "w")
        fcntl.flock(LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB)
        touch("taken")
        def test_it(): pass
    """
    suite.write(test_it=takes_lock)
    assert suite.run().summary == "1 passed"


EDITS = {
    "a variable is set first": ("os.environ['SETTING'] = 'new'\nimport library", "library.SETTING == 'new'"),
    "a variable is set afterwards": ("import library\nos.environ['SETTING'] = 'new'", "library.SETTING is None"),
    "a file is written first": ("(ROOT / 'settings.cfg').write_text('new')\nimport library", "library.FILE == 'new'"),
    "the import is gone": ("", "'library' not in sys.modules and not hasattr(os, 'patched')"),
    "a dependency is a stub": ("sys.modules['dependency'] = sys\nimport library", "library.dependency is sys"),
    "an optional module is a stub": ("sys.modules['optional'] = sys\nimport library", "library.optional is sys"),
    "the suite has a namesake": ("sys.path.insert(0, str(ROOT / 'own'))\nimport library", "library.IS_OWN"),
    "a submodule is no longer imported": ("import library", "not hasattr(library, 'extra')"),
}  # fmt: skip


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_never_meets_a_library_from_before_it(suite, edit):
    library = """
import dependency
os.patched = True
FILE = open("settings.cfg").read()
try: import optional
except ImportError: optional = None
"""
    suite.install(**{"library/__init__": READS + library, "library/extra": "", "dependency": ""})
    suite.file("own/library.py", "IS_OWN = True")
    suite.file("settings.cfg", "old")
    suite.write(test_it=four_tests("library.extra"))
    assert suite.run_in_workers().code == 0
    loading, check = EDITS[edit]
    # The id shows what the controller has seen.
    test = f"@pytest.mark.parametrize('is_right', [{check}])\ndef test_it(is_right): assert {check}"
    is_seen_at_once = "hasattr(os" not in check
    suite.write(
        test_it=f"{loading}\n{test if is_seen_at_once else f'def test_it(): assert {check}'}"
    )
    for _ in range(2):
        result = suite.run_in_workers()
        assert result.verdicts == {"test_it[True]" if is_seen_at_once else "test_it": "passed"}
        assert result.output.count("1 passed") == 1
        suite.file("settings.cfg", "old")


def test_a_library_is_absent_until_the_suite_imports_it(suite):
    suite.install(first="import os; os.environ['SET_BY_FIRST'] = '1'", second="")
    suite.write(
        test_it="""
        assert "first" not in sys.modules and "SET_BY_FIRST" not in os.environ
        import first
        assert "second" not in sys.modules and os.environ["SET_BY_FIRST"]
        import second
        def test_it(): assert sys.modules["second"] is second and second.__spec__.origin
    """
    )
    for _ in BOTH_RUNS:
        assert suite.run_in_workers().summary == "1 passed"


def test_a_librarys_warning_is_shown_filtered_or_raised_as_usual(suite):
    suite.install(library="import warnings; warnings.warn('old', DeprecationWarning)")
    suite.write(test_it="import library\ndef test_it(): pass")
    for _ in BOTH_RUNS:
        assert suite.run().summary == "1 passed, 1 warning"
    assert suite.run("-Werror", "-Wignore:::library").summary == "1 passed"
    assert suite.run("-Werror").summary == "1 error"


UNSAFE = {
    "starts CUDA": "import simcuda; simcuda.init()",
    "starts a thread": "import ctypes; c = ctypes.CDLL(None); c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)",
    "starts a process": "import atexit, subprocess; atexit.register(subprocess.Popen(['sleep', '99']).kill)",
    "keeps a socket, a pipe or a writable file open": "PIPE = os.pipe()",
    "maps shared memory": "import mmap; SHARED = mmap.mmap(-1, 4096)",
    "makes a temporary file or folder": "import tempfile; FOLDER = tempfile.TemporaryDirectory()",
    "ends the process": "'kit' in sys.modules or os._exit(1)",
    "imports kit": "import kit",
    "reads PYTEST_XDIST_WORKER": "os.getenv('PYTEST_XDIST_WORKER')",
}


@pytest.mark.parametrize("deed", UNSAFE)
def test_an_unsafe_library_is_left_out_and_the_others_stay_warm(suite, tmp_path, deed):
    suite.env = Machine(tmp_path).environ(suite.env) if "CUDA" in deed else suite.env
    eager = f"import os, sys, dependency\nPID = os.getpid()\n{UNSAFE[deed]}"
    suite.install(before=COUNTED, eager=eager, dependency=COUNTED, after=COUNTED)
    suite.write(test_it=four_tests("before, eager, after", "assert eager.PID == os.getpid()"))
    result = suite.run_in_workers(ISOLATED)
    assert result.summary == "4 passed"
    assert f"each process imports eager for itself, because importing it {deed}" in result.output
    assert imports_of(suite, "before", ISOLATED) == len(suite.notes("after")) == 1
    assert len(suite.notes("dependency")) == (5 if deed.startswith("reads") else 1)


def test_a_library_that_has_become_unsafe_is_not_forked_from_the_controller(suite):
    suite.install(library="")
    suite.write(test_it=four_tests("library"))
    suite.run()
    pool = "from concurrent.futures import ThreadPoolExecutor as T\nPOOL = T(1)\nPOOL.submit(int).result()"
    suite.install(library=pool)
    suite.write(test_it=four_tests("library", "library.POOL.submit(int).result(20)"))
    assert suite.run_in_workers().summary == "4 passed"


@pytest.mark.parametrize(
    ("library", "is_warm"),
    [("os.getenv('OTHER')", True), ("os.getenv('SETTING')", False), ("import ctypes; ctypes.CDLL('libm.so.6')", False)],
    ids=["another variable", "this variable", "native code"],
)  # fmt: skip
def test_a_variable_of_each_worker_counts_unless_it_is_known_to_be_unread(suite, library, is_warm):
    suite.install(library=f"{COUNTED}PID = os.getpid()\n{library}")
    suite.write(
        conftest="os.environ['SETTING'] = os.getenv('PYTEST_XDIST_WORKER', '')",
        test_it=four_tests("library", f"assert (library.PID != os.getpid()) == {is_warm}"),
    )
    for _ in BOTH_RUNS:
        assert suite.run_in_workers().summary == "4 passed"


@pytest.mark.parametrize("runner", [("--muster",), ()])
def test_a_library_that_reads_the_rank_stays_warm_for_other_tests(suite, runner):
    suite.install(library="import os\nPID, RANK = os.getpid(), os.getenv('RANK')")
    suite.write(
        test_it=f"""
        import library
        def test_alone(): assert (library.PID != os.getpid()) == {bool(runner)}
        @pytest.mark.ranks(2, backend="env")
        def test_ranks(rank): assert library.RANK == str(rank)
    """
    )
    for _ in BOTH_RUNS:
        assert suite.pytest(*runner).summary == "2 passed"


def test_without_a_controller_ranks_still_get_warm_libraries(suite):
    suite.install(library=f"{READS}PID = os.getpid()")
    suite.write(
        test_it="""
        import library
        os.environ["SETTING"] = "too late"
        @pytest.mark.ranks(2, backend="env")
        def test_ranks(): assert library.SETTING is None and library.PID != os.getpid()
    """
    )
    assert suite.pytest().summary == "1 passed"


@pytest.mark.parametrize("where", ["installed beside its source", "holds the tests"])
def test_an_installed_project_is_not_preloaded(suite, where):
    project = "import os, dependency\nPID = os.getpid()"
    suite.install(**{"product/__init__": project, "dependency": COUNTED})
    test = "import os, product\ndef test_it(): assert product.PID == os.getpid()"
    args = []
    if where == "holds the tests":
        suite.install(**{"product/test_inside": test})
        args = ["--pyargs", "product"]
    else:
        suite.file("src/product/__init__.py", "")
        suite.file("test_it.py", test)
    assert [imports_of(suite, "dependency", *args) for _ in BOTH_RUNS] == [2, 1]


def test_the_history_keeps_no_variable_that_might_be_a_secret(suite):
    suite.install(library=READS)
    suite.env["LOGIN"] = "swordfish-of-the-shell"
    suite.write(
        conftest="os.environ.update(SETTING=os.environ['LOGIN'])",
        test_it=four_tests("library", "assert library.SETTING == os.environ['LOGIN']"),
    )
    assert [imports_of(suite, "library") for _ in BOTH_RUNS] == [2, 2]
    with sqlite3.connect(suite.root / ".muster/history.sqlite3") as db:
        assert "swordfish" not in "".join(db.iterdump())


@pytest.mark.parametrize(
    ("before", "library", "check"),
    [
        ("os.chdir('..')", "import os\nSEEN = os.getcwd()", "os.getcwd()"),
        ("touch(os.getenv('RUN'))", "import os\nSEEN = os.path.exists('mark')", "os.path.exists('mark')"),
        ("import numpy.random; numpy.random.rand()", "import numpy; SEEN = 0; numpy.random.seed(5)", "DRAWN - numpy.random.RandomState(5).rand()"),
    ],
    ids=["the working folder", "a missing file", "a seed"],
)  # fmt: skip
def test_what_an_import_looks_at_or_seeds_is_as_at_its_proper_time(suite, before, library, check):
    suite.install(library=library)
    draw = "DRAWN = numpy.random.rand()" if "numpy" in before else ""
    suite.write(
        test_it=f"{before}\nimport library\n{draw}\ndef test_it(): assert library.SEEN == {check}"
    )
    for suite.env["RUN"] in "other", "other", "mark":
        assert suite.run_in_workers().summary == "1 passed"


REGISTRY = {
    "registry": "NAMES = ['own']",
    "extension": "import registry\nregistry.NAMES += ['added']",
}
FOR_EACH_NAME = "@pytest.mark.parametrize('name', list(registry.NAMES))\ndef test_it(name): pass"


def test_a_later_import_adds_no_test_before_its_time(suite):
    suite.install(**REGISTRY)
    suite.write(test_a=f"import registry\n{FOR_EACH_NAME}", test_b="import extension")
    for run in BOTH_RUNS:
        result = suite.run()
        assert (result.code, result.verdicts) == (0, {"test_it[own]": "passed"}), run


def test_an_import_that_was_removed_leaves_no_test_behind(suite):
    suite.install(**REGISTRY)
    suite.write(test_it=f"import registry, extension\n{FOR_EACH_NAME}")
    assert suite.run_in_workers().summary == "2 passed"
    suite.write(test_it=f"import registry\n{FOR_EACH_NAME}")
    assert suite.run_in_workers().verdicts == {"test_it[own]": "passed"}


@pytest.mark.parametrize("how", ["a template that is a new interpreter", "no --muster", "why"])
def test_a_native_library_stays_warm_wherever_its_template_comes_from(suite, how):
    suite.install(library=COUNTED + "import numpy")
    marker = "@pytest.mark.ranks(2, backend='env')" if how == "no --muster" else ""
    suite.write(plugin="", test_it=f"import library\n{marker}\ndef test_it(): pass")
    if how == "why":
        suite.muster("why", "test_it.py::test_it", "--runs=3", "-pmuster")
    else:
        assert suite.pytest(*() if marker else ("--muster", "-pplugin")).code == 0
    # It is imported as the suite first loads, and in the template. `why` ends with 3 cold runs.
    assert len(suite.notes("library")) == (5 if how == "why" else 2)

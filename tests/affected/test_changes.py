"""Each kind of change runs the tests that it breaks, and where possible no others."""

import sys

import pytest

pytestmark = pytest.mark.forked_runs

LIBRARY = """
    import functools
    CONSTANT = 1
    def at_import(): return 2
    COMPUTED = at_import()
    def for_subprocess(): return 3
    def for_spawn(): return 4
    def for_fixture(): return 5
    def behind_cache(): return 6
    @functools.cache
    def cached(): return behind_cache()
    def for_thread(): return 7
    def for_rank(): return 8
    def for_fork(): return 9
    def for_pool(): return 10
    def unrelated(): return 0
"""


def failing(*names):
    return dict.fromkeys((f"test_{name}" for name in names), "failure")


@pytest.mark.representative
def test_functions_files_and_variables_reach_their_own_tests(project):
    suite = project.suite
    suite.env["FLAVOUR"] = "a-secret-value"
    suite.file("data.txt", "good")
    suite.write(
        lib=LIBRARY,
        test_a="""
        import lib
        @pytest.fixture(scope="session")
        def wide(): return lib.for_fixture()
        def test_fixture_first(wide): assert wide == 5
        def test_fixture_second(wide): assert wide == 5
        def test_fixture_by_name(request): assert request.getfixturevalue("wide") == 5
        def test_data(): assert open("data.txt").read() == "good"
        def test_variable(): assert os.getenv("FLAVOUR") == "a-secret-value"
        def test_thread():
            found = []
            thread = threading.Thread(target=lambda: found.append(lib.for_thread()))
            thread.start(), thread.join()
            assert found == [7]
        @pytest.mark.ranks(2, backend="env")
        def test_rank(rank): assert rank == 0 or lib.for_rank() == 8
        def test_unrelated(): assert lib.unrelated() == 0
        def test_cache_first(): assert lib.cached() == 6
        def test_cache_second(): assert lib.cached() == 6
        """,
    )
    project.record("--muster-workers=2", "-k", "rank")
    project.record("-k", "not rank")
    project.edit("lib.py", "import functools", "# A comment.\n\nimport functools")
    assert (project.run(), project.result.code) == ({}, 0)
    assert project.result.summary == "10 deselected"
    stored = b"".join(file.read_bytes() for file in suite.root.glob(".muster/*"))
    assert b"a-secret-value" not in stored

    for number in 5, 6, 7, 8:
        project.edit("lib.py", f"return {number}\n", f"return -{number}\n")
    project.edit("data.txt", "good", "bad")
    suite.env["FLAVOUR"] = "other"
    assert project.run("--muster-workers=2") == failing(
        "fixture_first", "fixture_second", "fixture_by_name", "data", "variable", "thread",
        "rank", "cache_first", "cache_second",
    )  # fmt: skip
    assert project.reasons["test_cache_second"] == "behind_cache in lib.py has changed"
    assert project.reasons["test_variable"] == "the variable FLAVOUR has changed"


@pytest.mark.parametrize("mode", ["preload", "fork"])
def test_code_that_runs_at_import(project, mode):
    project.suite.write(
        lib=LIBRARY,
        test_a="""
        from lib import COMPUTED, CONSTANT
        def test_constant(): assert CONSTANT == 1
        def test_computed(): assert COMPUTED == 2
        """,
    )
    start = f"--muster-start={mode}"
    project.record(start)
    project.edit("lib.py", "return 0", "return -0")
    assert project.run(start) == {}
    project.edit("lib.py", "return 2", "return -2")
    assert project.run(start) == {"test_constant": "passed", "test_computed": "failure"}
    project.edit("lib.py", "CONSTANT = 1", "CONSTANT = -1")
    assert project.run(start) == failing("constant", "computed")


def test_children_are_credited_to_their_test(project):
    project.suite.write(
        lib=LIBRARY,
        test_a="""
        import lib, multiprocessing
        def check(name, value): assert getattr(lib, name)() == value
        def run(method, *arguments):
            child = multiprocessing.get_context(method).Process(target=check, args=arguments)
            child.start(), child.join()
            assert child.exitcode == 0
        def test_subprocess():
            script = "import sys; assert 'inspect' not in sys.modules; import lib, os; "
            script += "assert lib.for_subprocess() == 3 and 'muster' not in ' '.join(sys.modules)"
            subprocess.run([sys.executable, "-c", script], check=True)
        def test_spawn(): run("spawn", "for_spawn", 4)
        def test_spawn_again(): run("spawn", "for_spawn", 4)
        def test_fork(): run("fork", "for_fork", 9)
        def test_unrelated(): assert lib.unrelated() == 0
        def test_shell(): assert os.system("true") == 0
        def test_killed():
            script = "import os; os.kill(os.getpid(), 9)"
            assert subprocess.run([sys.executable, "-c", script]).returncode == -9
        """,
    )
    always = {"test_shell": "passed", "test_killed": "passed"}
    project.record()
    project.edit("lib.py", "return 5", "return -5")
    assert project.run() == always
    assert project.reasons["test_shell"] == "it starts a process that leaves no record"
    for number in 3, 4, 9:
        project.edit("lib.py", f"return {number}\n", f"return -{number}\n")
    assert project.run() == always | failing("subprocess", "spawn", "spawn_again", "fork")


def test_what_an_earlier_test_has_left_behind(project):
    project.suite.file("data.txt", "good")
    project.suite.write(
        lib="""
        import functools
        def for_property(): return 1
        def for_attribute(): return 2
        class Model:
            @functools.cached_property
            def size(self): return for_property()
        def memo():
            if not hasattr(memo, "value"): memo.value = for_attribute()
            return memo.value
        class Holder:
            table = {"inner": []}
        def text():
            if not Holder.table["inner"]: Holder.table["inner"].append(open("data.txt").read())
            return Holder.table["inner"][0]
        """,
        test_a="""
        import lib
        @pytest.fixture(scope="module")
        def model(): return lib.Model()
        @pytest.mark.parametrize("turn", [1, 2])
        def test_property(model, turn): assert model.size == 1
        def test_unrelated(): pass
        @pytest.mark.parametrize("turn", [1, 2])
        def test_attribute(turn): assert lib.memo() == 2
        @pytest.mark.parametrize("turn", [1, 2])
        def test_text(turn): assert lib.text() == "good"
        """,
    )
    project.record()
    project.edit("lib.py", "return 1", "return -1")
    project.edit("data.txt", "good", "bad")
    both = [f"{name}[{turn}]" for name in ("property", "text") for turn in (1, 2)]
    assert project.run() == failing(*both)
    project.edit("lib.py", "return 2", "return -2")
    assert project.run() == failing(*both, "attribute[1]", "attribute[2]")


def test_a_teardown_and_a_cache_on_disk(project):
    project.suite.write(
        lib=LIBRARY,
        test_a="""
        import lib
        @pytest.fixture(scope="session")
        def server():
            yield
            assert lib.for_fixture() == 5
        def built(factory):
            if not (file := factory.getbasetemp() / "built").exists():
                file.write_text(str(lib.behind_cache()))
            return file.read_text()
        def test_user(server): pass
        def test_builds(tmp_path_factory): built(tmp_path_factory)
        def test_reads(tmp_path_factory): assert built(tmp_path_factory) == "6"
        def test_last(): pass
        """,
    )
    project.record()
    project.edit("lib.py", "return 6", "return -6")
    assert project.run() == {"test_builds": "passed", "test_reads": "failure"}
    project.edit("lib.py", "return 5", "return -5")
    for _ in range(2):
        assert "test_user" in project.run("-k", "user or last")
        assert project.result.code == 1


@pytest.mark.parametrize("at_import", [False, True])
def test_a_pool_that_serves_later_tests(project, at_import):
    project.suite.write(
        lib=LIBRARY,
        test_a=f"""
        import lib, multiprocessing
        early = {at_import} and multiprocessing.get_context("spawn").Pool(1)
        @pytest.fixture(scope="module")
        def pool():
            with early or multiprocessing.get_context("fork").Pool(1) as pool:
                yield pool
        def test_first(pool): pass
        def test_second(pool): assert pool.apply(lib.for_pool) == 10
        def test_last(pool): pass
        """,
    )
    project.record()
    project.edit("lib.py", "return 10", "return -10")
    assert project.run()["test_second"] == "failure"


def test_a_change_without_an_explanation_runs_everything(project):
    suite = project.suite
    suite.file("shared.bin", "good")
    suite.write(
        test_a="""
        def test_python(): assert open("shared.bin").read()
        def test_native():
            libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(4)
            libc.read(libc.open(b"shared.bin", 0), text, 4)
            assert text.raw == b"good"
        def test_other(): pass
        """
    )
    suite.install(library="")
    project.record()

    def reason(*arguments):
        assert len(project.run(*arguments)) == 3
        return project.reasons["test_other"]

    project.edit("shared.bin", "good", "poor")
    assert reason() == "shared.bin has changed, and it is not known what reads it"
    assert project.result.verdicts["test_native"] == "failure"
    suite.file("sub/new.json", "")
    assert reason() == "sub/new.json is new"
    suite.env["READ_BY_NATIVE_CODE"] = "1"
    assert reason() == "the variable READ_BY_NATIVE_CODE has changed"
    suite.file("../site-packages/library-2.0.dist-info/METADATA", "")
    assert reason() == "the installed packages have changed"
    assert reason("-Werror::UserWarning") == "the options have changed"


def test_code_and_data_outside_the_root(project):
    suite = project.suite
    suite.file("../elsewhere/lib.py", LIBRARY)
    suite.file("../elsewhere/data.txt", "good")
    suite.write(
        test_a="""
        sys.path.append("../elsewhere")
        import lib
        def test_code(): assert lib.for_thread() == 7
        def test_data(): assert (ROOT / "../elsewhere/data.txt").read_text() == "good"
        def test_scratch(tmp_path):
            (tmp_path / "a").write_text("a"), (tmp_path / "a").read_text(), note("output")
        """
    )
    project.record()
    project.edit("../elsewhere/lib.py", "return 7", "return -7")
    project.edit("../elsewhere/data.txt", "good", "bad")
    assert project.run() == failing("code", "data")


def test_a_profiler_or_a_tool_of_the_suites_own(project):
    project.suite.write(
        lib=LIBRARY,
        test_a="""
        import cProfile, lib
        def test_profiled():
            with cProfile.Profile(): assert lib.for_thread() == 7
        def test_later(): assert lib.for_rank() == 8
        def test_unrelated(): pass
        """,
    )
    project.suite.plugins.append("pytest_cov")
    project.record("--cov=.")
    assert project.result.output.count("100%") >= 1
    for number in 7, 8:
        project.edit("lib.py", f"return {number}\n", f"return -{number}\n")
    assert project.run("--cov=.") == failing("profiled", "later")
    refused = project.suite.run("--muster-affected=only", "--cov=.", "--cov-fail-under=50")
    assert refused.code == 4
    assert "a coverage threshold needs a whole run" in refused.output


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="torch.compile needs an older Python")
def test_a_function_that_torch_compile_has_inlined(project):
    pytest.importorskip("torch")
    project.suite.write(
        lib="""
        import torch
        def inlined(x): return x + 1
        @torch.compile(fullgraph=True, backend="eager")
        def model(x): return inlined(x) * int(os.environ.get("FACTOR", "2"))
        """,
        test_a="""
        import lib, torch
        def test_unrelated(): pass
        def test_eager(): assert lib.inlined(1) == 2
        def test_first(): assert lib.model(torch.ones(1)) == 4
        def test_second(): assert lib.model(torch.ones(1)) == 4
        """,
    )
    project.record()
    project.edit("lib.py", "x + 1", "x + 10")
    assert project.run() == failing("eager", "first", "second")

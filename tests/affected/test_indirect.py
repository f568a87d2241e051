"""Changes that reach a test although it has neither called the function nor opened the file."""

import os
import shutil
import subprocess
import time

import pytest

pytestmark = pytest.mark.forked_runs


@pytest.mark.parametrize("mode", ["preload", "fork"])
def test_a_pass_from_a_run_that_loaded_fewer_files(project, mode):
    project.suite.write(
        lib="SETTINGS = {'size': 1}\ndef configure(): SETTINGS['size'] = 1",
        test_a="import lib\ndef test_size(): assert lib.SETTINGS['size'] == 1",
        test_b="import lib\nlib.configure()\ndef test_other(): pass",
    )
    start = f"--muster-start={mode}"
    project.record(start, "test_a.py::test_size")
    project.edit("lib.py", "] = 1", "] = 22")
    assert project.run(start) == {"test_size": "failure", "test_other": "passed"}
    assert project.reasons["test_size"] == "test_b.py was not loaded when it passed"
    assert project.run(start, "test_b.py") == {}


def test_what_runs_in_the_controller_alone(project):
    project.suite.env["FLAVOUR"] = "good"
    project.suite.write(
        lib="def size(): return 1\ndef unrelated(): return 0",
        conftest="""
        import lib
        @pytest.hookimpl(optionalhook=True)
        def pytest_configure_node(node):
            node.workerinput["made"] = lib.size(), os.environ["FLAVOUR"]
        """,
        test_a="""
        def test_made(pytestconfig): assert [*pytestconfig.workerinput["made"]] == [1, "good"]
        def test_flavour(): assert os.environ["FLAVOUR"]
        """,
    )
    project.record()
    project.edit("lib.py", "return 0", "return -0")
    assert project.run() == {}
    project.edit("lib.py", "return 1", "return 22")
    assert project.run("-k", "made") == {"test_made": "failure"}
    project.edit("lib.py", "return 22", "return 1")
    project.record()
    project.suite.env["FLAVOUR"] = "bad"
    assert project.run()["test_made"] == "failure"


def test_sizes_permissions_and_logs(project):
    suite = project.suite
    for name in "sized.txt", "tool.sh", "samples/one.log", "native.log":
        suite.file(name, "good")
    suite.write(
        test_a="""
        def test_reads(): assert open("sized.txt").read() and open("tool.sh").read()
        def test_size(): assert os.path.getsize("sized.txt") == 4
        def test_listing(): assert len(os.listdir("samples")) == 1
        def test_mode(): assert not os.access("tool.sh", os.X_OK)
        def test_native():
            libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(4)
            libc.read(libc.open(b"native.log", 0), text, 4)
            assert text.raw == b"good"
        """
    )
    project.record()
    suite.file("sized.txt", "longer")
    suite.file("samples/two.log", "")
    assert project.run() == {
        "test_reads": "passed", "test_size": "failure", "test_listing": "failure",
        "test_mode": "passed",
    }  # fmt: skip
    (suite.root / "tool.sh").chmod(0o755)
    assert project.run("-k", "mode") == {"test_mode": "failure"}
    (suite.root / "tool.sh").chmod((suite.root / "sized.txt").stat().st_mode)
    suite.file("native.log", "poor")
    assert project.run("-k", "native") == {"test_native": "failure"}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_variable_that_a_librarys_native_code_reads_too(project):
    suite = project.suite
    source = suite.file(
        "../site-packages/fast.c",
        '#include <stdlib.h>\nint level(void) { return atoi(getenv("FAST_LEVEL")); }',
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", source.with_suffix(".so"), source], check=True)
    suite.env["FAST_LEVEL"] = "1"
    suite.write(
        test_a="""
        def test_native(): assert ctypes.CDLL("../site-packages/fast.so").level() == 1
        def test_python(): assert os.environ["FAST_LEVEL"]
        """
    )
    project.record()
    suite.env["FAST_LEVEL"] = "2"
    assert project.run() == {"test_native": "failure", "test_python": "passed"}


def test_overrides_closures_and_values_that_pytest_holds(project):
    project.suite.install(registry="HOOKS = []")
    project.suite.write(
        lib="""
        import registry
        def for_attribute(): return 1
        def for_stash(): return 2
        def register(): registry.HOOKS.append(lambda: 3)
        """,
        base="class Base:\n    def test_inherited(self): pass",
        test_middle="import base\nclass Middle(base.Base):\n    size = 1",
        test_a="""
        import lib, registry, test_middle
        KEY = pytest.StashKey()
        class TestLeaf(test_middle.Middle): pass
        def test_registers(): lib.register()
        def test_closure(): assert registry.HOOKS[0]() == 3
        @pytest.mark.parametrize("turn", [1, 2])
        def test_attribute(pytestconfig, turn):
            if not hasattr(pytestconfig, "kept"): pytestconfig.kept = lib.for_attribute()
            assert pytestconfig.kept == 1
        @pytest.mark.parametrize("turn", [1, 2])
        def test_stash(request, turn):
            stash = request.session.stash
            if KEY not in stash: stash[KEY] = lib.for_stash()
            assert stash[KEY] == 2
        """,
    )
    project.record()
    project.edit("test_middle.py", "size = 1", "size = 1\n    def test_inherited(self): assert 0")
    for old in "return 1", "return 2", "lambda: 3":
        project.edit("lib.py", old, f"{old} + 1")
    broken = "inherited", "closure", "attribute[1]", "attribute[2]", "stash[1]", "stash[2]"
    expected = {f"test_{name}": "failure" for name in broken}
    assert project.run() == expected | {"test_registers": "passed"}


def test_bytecode_that_names_another_file(project):
    """pytest's cached bytecode keeps the old paths when a project is moved."""
    suite = project.suite
    suite.env.pop("PYTHONDONTWRITEBYTECODE", None)
    suite.write(test_a="def test_one(): assert 1")
    suite.pytest()
    for file in suite.root.glob("__pycache__/*"):  # muster removes those that are barely newer.
        os.utime(file, (time.time() + 60,) * 2)
    suite.root = suite.board = suite.root.rename(suite.root.with_name("moved"))
    project.record()
    project.edit("test_a.py", "assert 1", "assert not 1")
    assert project.run() == {"test_one": "failure"}


def test_a_cached_value_in_a_project_that_is_slow_to_look_through(project):
    project.suite.write(
        lib="""
        import functools
        TABLE = list(range(200_000))
        @functools.cache
        def size(): return 1
        """,
        test_a="""
        import lib
        def test_before(): pass
        @pytest.mark.parametrize("seconds", [0, 0, 0.3, 0])
        def test_size(seconds):
            time.sleep(seconds)
            assert lib.size() == 1
        """,
    )
    project.record()
    project.edit("lib.py", "return 1", "return 22")
    assert list(project.run().values()) == ["failure"] * 4

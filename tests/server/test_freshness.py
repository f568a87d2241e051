"""A served run is warm, and yet gives what a new pytest would."""

import os

import pytest

USES_HEAVY = "import heavy\ndef test_it(): note('value', heavy.VALUE)"


def test_each_edit_is_seen_without_a_new_import(suite, served):
    def edit(value):
        """Python would trust its .pyc files, as sizes and times stay the same."""
        sources = {
            "project": f"import heavy\nVALUE = {value}",
            "plugin": f"VALUE = {value}",
            "conftest": f"VALUE = {value}",
            "test_it": "import conftest, plugin, project\n"
            f"def test_it(): note('saw', {value}, conftest.VALUE, plugin.VALUE, project.VALUE)",
        }
        suite.write(**sources)
        for name in sources:
            os.utime(suite.root / f"{name}.py", (1e9, 1e9))

    suite.ini("pythonpath = .\naddopts = -p plugin")
    edit(1)
    pid = served.warm_up()
    for value in 2, 3:
        edit(value)
        assert served.run_warm().code == 0
        assert suite.notes("saw") == [(value,) * 4]
    suite.file("test_it.py", "def test_it(:")
    assert served.run().code == 2
    edit(4)
    suite.write(test_new=USES_HEAVY)
    assert served.run_warm("test_new.py").summary == "1 passed"
    assert served.run_warm().summary == "2 passed"
    status = served.status()
    assert (status["pid"], status["imports"]) == (pid, ["heavy"])


def test_whatever_a_library_has_read_is_checked(suite, served):
    data = suite.file("../site-packages/data.txt", "a")
    served.install(
        heavy=f"""
import sys
try:
    import optional
except ImportError:
    optional = None
VALUE = [
    open({str(data)!r}).read(), open("settings.txt").read(), os.environ.get("LEVEL"),
    os.environ.get("RANK"), bool(optional), "-ra" in sys.argv, os.umask(0o22),
]"""
    )
    suite.file("settings.txt", "b")
    suite.write(test_it=USES_HEAVY)
    expected, arguments, options = ["a", "b", None, None, False, False, 0o22], [], {"umask": 0o22}
    served.run(**options)
    changes = [
        ("A", lambda: data.write_text("A")),
        ("B", lambda: suite.file("settings.txt", "B")),
        ("1", lambda: suite.env.update(LEVEL="1")),
        ("2", lambda: suite.env.update(RANK="2")),
        (True, lambda: suite.file("../site-packages/optional.py", "")),
        (True, lambda: arguments.append("-ra")),
        (0o77, lambda: options.update(umask=0o77)),
    ]
    for place, (value, change) in enumerate(changes):
        assert served.status()["imports"] == ["heavy"]
        change()
        expected[place] = value
        served.run(*arguments, **options)
        assert suite.notes("value") == [(expected,)]


def test_an_upgraded_or_shadowed_library_is_seen(suite, served):
    suite.env["PYTHONPATH"] = f"{suite.root / 'src'}:{suite.env['PYTHONPATH']}"
    suite.write(test_it=USES_HEAVY)
    pid = served.warm_up()
    suite.env |= {"OLDPWD": "/", "SHLVL": "7"}
    suite.file("src/new.py", "")
    suite.write(conftest="import new")
    assert served.run_warm().code == 0
    suite.file("../site-packages/heavy.py", "VALUE = 22")
    served.run()
    assert suite.notes("value") == [(22,)]
    suite.file("src/heavy.py", "VALUE = 3")
    served.run()
    assert suite.notes("value") == [(3,)]
    assert served.status()["pid"] == pid


@pytest.mark.parametrize("indent", ["", "    "], ids=["at the top", "in the test"])
def test_a_library_that_is_no_longer_imported_makes_nothing_pass(suite, served, indent):
    def write(line):
        top, inside = ("", line) if indent else (line, "pass")
        suite.write(test_it=f"import heavy\n{top}\ndef test_it():\n    {inside}\n    PATCHED")

    served.install(patcher="import builtins; builtins.PATCHED = True")
    write("import patcher")
    served.warm_up()
    assert served.run_warm().summary == "1 passed"
    write("pass")
    assert served.run().summary == "1 failed"
    assert suite.notes("imported") == []


def test_a_run_without_workers_has_no_library_that_it_does_not_import(suite, served):
    served.install(patcher="import builtins; builtins.PATCHED = True")
    suite.write(test_a="import patcher\ndef test_a(): pass", test_b="def test_b(): PATCHED")
    served.warm_up("test_a.py")
    assert served.run("test_b.py", "-pxdist", "-n0").summary == "1 failed"


def test_the_suites_variables_and_an_unfit_library_are_respected(suite, served):
    served.install(
        heavy="VALUE = os.environ.get('LEVEL')",
        threaded="import threading, time\n"
        "thread = threading.Thread(target=time.sleep, args=[99], daemon=True); thread.start()",
    )
    suite.write(
        conftest="os.environ['LEVEL'] = '1'",
        test_it=f"{USES_HEAVY}\nimport threaded\ndef test_thread(): assert threaded.thread.is_alive()",
    )
    served.warm_up()
    assert served.run().summary == "2 passed"
    assert {name for name, _ in suite.notes("imported")} == {"threaded"}
    suite.write(conftest="os.environ['LEVEL'] = '2'")
    assert served.run().summary == "2 passed"
    assert suite.notes("value") == [("2",)]


def test_installed_plugins_are_warm_unless_they_are_switched_off(suite, served):
    served.install(plug="import builtins; builtins.PLUGGED = True\ndef check(): assert 1 + 1 == 3")
    suite.write(test_it="def test_it(): PLUGGED; sys.modules['plug'].check()")
    served.warm_up("-pplug", "-Werror")
    assert "assert (1 + 1) == 3" in served.run_warm("-pplug", "-Werror").output
    assert "NameError" in served.run().output


def test_each_run_has_its_own_random_state(suite, served):
    served.install(heavy="import random\nGENERATOR = random.Random()")
    suite.write(
        test_it="""
        import heavy, random
        note("drawn", heavy.GENERATOR.random(), random.random())
        def test_it(): pass
        """
    )
    served.warm_up()
    drawn = [each for _ in range(2) if served.run_warm() for each in suite.notes("drawn")]
    assert len({number for pair in drawn for number in pair}) == 8


@pytest.mark.slow
def test_ranks_come_from_the_server(suite, served):
    pytest.importorskip("torch")
    suite.write(
        test_it="""
        import torch, torch.distributed as dist
        @pytest.mark.ranks(2)
        def test_it():
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total == 2
        """
    )
    served.warm_up("--muster-workers=2")
    assert "torch" in served.status()["imports"]
    assert served.run_warm("--muster-workers=2").summary == "1 passed"

"""How a failure reads in the terminal, and that its command reruns it."""

import re
import shlex
import subprocess

import pytest

pytestmark = pytest.mark.forked_runs
GANGS = """
    @pytest.mark.ranks(2)
    def test_both(rank):
        # The slower rank is usually stopped before it fails.
        print(f"early {rank}\\nlate {rank}")
        touch(f"ready{rank}"), wait_for(f"ready{1 - rank}")
        raise ValueError(f"wrong {rank}")

    @pytest.mark.timeout(1, func_only=True)
    @pytest.mark.ranks(2)
    def test_hang(rank):
        if rank == 0:
            time.sleep(100)
        time.sleep(101)

    def test_crash():
        os.abort()
"""


def failures(output):
    """The lines of each failure in the summary."""
    _, *parts = re.split(r"^_{3,} (.*) _{3,}\n", output, flags=re.MULTILINE)
    return {name: text.splitlines() for name, text in zip(parts[::2], parts[1::2], strict=True)}


def test_what_where_and_the_command_come_first_and_other_ranks_take_a_line(suite):
    suite.write(test_it=GANGS)
    result = suite.run()
    shown = failures(result.output)
    what, where, command, *rest = shown["test_both"]
    lead = int(re.fullmatch(r"rank (\d) of 2 failed first .*: ValueError: wrong \1", what)[1])
    other = 1 - lead
    assert where == "at test_it.py:9"
    assert re.fullmatch(r"rerun: .*pytest --muster test_it.py::test_both .*", command)
    assert f"Captured stdout call (rank {other}): [1 line, then] late {other}" in rest
    assert f"early {lead}" in rest
    assert f"early {other}" not in rest
    assert f"E       ValueError: wrong {other}" not in rest

    assert shown["test_hang"][1] == "at test_it.py:15"
    assert "stacks of rank 1: at test_it.py:16" in shown["test_hang"]
    assert "line 16 in test_hang" not in result.output
    assert "line 16 in test_hang" in result.text("test_hang")
    assert "SIGABRT" in shown["test_crash"][0]
    assert shown["test_crash"][1] == "at test_it.py:19"

    for name in "ready0", "ready1":
        (suite.root / name).unlink()
    verbose = suite.run("-v", "-k", "both").output
    assert "-v shows all" not in verbose
    assert {"early 0", "early 1"} <= set(verbose.splitlines())


def test_the_command_reruns_just_that_test_from_a_shell(suite):
    suite.file("conftest.py", "def pytest_addoption(parser): parser.addoption('--size')")
    suite.ini("pythonpath = .")
    suite.file("my tests/pytest.ini", "[pytest]\naddopts = --no-such-option")
    suite.write(**{"my tests/test_it": """
        @pytest.mark.parametrize("text", ["it's $HOME::a b", "fine"])
        def test_it(text, pytestconfig):
            note(text, pytestconfig.option.size)
            assert text == "fine"
    """})  # fmt: skip
    result = suite.run("--size", "a b", "--muster-prefix=cpu", "--muster-shard", "1/1", ".")
    (command,) = re.findall(r"^rerun: (.*)", result.output, re.MULTILINE)
    assert "--size '***'" in command  # It might be a secret, and the output is no terminal.
    command = command.replace("***", "a b")
    assert "junit" not in command
    assert "shard" not in command
    suite.forget_notes()
    again = subprocess.run(["bash", "-c", command], cwd=suite.root, env=suite.env, timeout=180)
    assert (again.returncode, suite.notes()) == (1, [("it's $HOME::a b", "a b")])


def test_the_command_reruns_one_size_that_a_hook_or_a_parameter_has_given(suite):
    suite.write(
        conftest="""
        def pytest_collection_modifyitems(items):
            for item in items:
                if "hook" in item.name:
                    item.add_marker(pytest.mark.ranks(1, 2, backend="env"))
        """,
        test_it="""
        def check(name):
            note(name, os.environ["WORLD_SIZE"])
            assert os.environ["WORLD_SIZE"] == "2"

        def test_hook(): check("hook")

        SIZED = pytest.param("a b", marks=pytest.mark.ranks(1, 2, backend="env"))
        @pytest.mark.parametrize("word", [SIZED])
        def test_parameter(word): check("parameter")
        """,
    )
    commands = re.findall(r"^rerun: (.*)", suite.run("--muster-prefix=cpu").output, re.MULTILINE)
    suite.forget_notes()
    for command in commands:
        again = suite.run(*shlex.split(command.partition(" --muster ")[2]))
        assert re.findall(r"^rerun: .*", again.output, re.MULTILINE)[0].count("--deselect") == 1
    assert sorted(suite.notes()) == [("hook", "1"), ("parameter", "1")]


def test_later_failures_take_a_line_each(suite):
    suite.write(
        test_it="""
        @pytest.fixture
        def fails_last():
            yield
            raise OSError("in teardown")

        @pytest.mark.ranks(2, backend="env")
        def test_it(fails_last):
            if os.environ["RANK"] == "1":
                # Rank 0 would be stopped if it had not reached its teardown.
                wait_for("done"), time.sleep(0.5)
                raise ValueError
            touch("done")
        """
    )
    shown = failures(suite.run().output)["test_it"]
    assert shown[0].startswith("rank 1 of 2 failed first")
    own = shown.index("Then, in teardown: OSError: in teardown")
    assert shown[own + 1] == "failure of rank 0: test_it.py:7: OSError: in teardown"
    assert not any(re.match("E +OSError", line) for line in shown)


@pytest.mark.parametrize(("style", "commands"), [("native", 1), ("line", 0), ("no", 0)])
def test_styles_of_traceback_hold_and_no_secret_is_shown(suite, style, commands):
    suite.write(
        conftest="def pytest_addoption(parser): parser.addoption('--api-key'), parser.addoption('--as')",
        test_it="def test_it(): assert 1 == 2",
    )
    suite.env["HUB_TOKEN"] = "opensesame"
    result = suite.run(f"--tb={style}", "--api-key", "hunter2", "--as=opensesame")
    assert result.summary == "1 failed"
    assert result.output.count("rerun: ") == commands
    assert not re.search("hunter2|opensesame", result.output)


def test_the_command_lifts_a_shard_that_the_settings_would_apply(suite):
    suite.ini("muster_shard = 2/2")
    suite.write(test_it="def test_it(): assert False")
    result = suite.run("--muster-shard=1/2")
    (command,) = re.findall(r"^rerun: (.*)", result.output, re.MULTILINE)
    assert re.findall(r"--muster-shard=(\S+)", command) == ["1/1"]

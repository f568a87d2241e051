"""Tests that use one fixed port."""

import socket

import pytest

from pytest_muster.frameworks import fixed_ports

pytestmark = pytest.mark.forked_runs

IMPORT = "\n        import socket\n        from helpers import *\n"


@pytest.fixture
def port():
    """It stays reserved, and sockets with SO_REUSEADDR can listen there, one at a time."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize(
    ("source", "ports"),
    [
        ('os.environ["MASTER_PORT"] = "12355"', {12355}),
        ('def test_it(m): m.setenv("MASTER_PORT", str(12355))', {12355}),
        ('def test_it(): run(env=dict(MASTER_PORT="12355"))', {12355}),
        ('def test_it(): spawn(rank)\ndef rank(): init("tcp://127.0.0.1:23456")', {23456}),
        ('PORT = 23456\ndef test_it(): init(f"tcp://{host}:{PORT}")', {23456}),
        ('def up(port=1234): env["MASTER_PORT"] = str(port)\ndef test_it(): up()', {1234}),
        ('class B:\n def _init(s): init("tcp://h:1234")\nclass TestIt(B): pass', {1234}),
        ('def test_it(): run(["torchrun", "--master-port", "1234"])', {1234}),
        ('def test_it(): run([python, "-m", "torch.distributed.run", "x.py"])', {29500}),
        ('def test_it(): run("torchrun --standalone x.py")', set()),
        ('"""torchrun x.py"""\n# MASTER_PORT=1234\ndef test_it(): pass', set()),
        ('def test_other(): init("tcp://h:1234")\ndef test_it(): pass', set()),
        ('def test_it(): env["MASTER_PORT"] = str(free_port())', set()),
        ('def test_it(): env["MASTER_PORT"] = str(29500 + worker)', set()),
        ('def test_it(): init("tcp://localhost:0")', set()),
    ],
)
def test_ports_are_found_in_the_code_that_a_test_reaches(source, ports, monkeypatch):
    monkeypatch.setattr(fixed_ports, "_ports_of_torchrun", lambda: ("29500",))
    assert fixed_ports._Module(source.encode()).ports({"test_it", "TestIt"}) == ports


def test_a_port_in_the_module_keeps_tests_apart_in_the_first_run(suite, most_at_once):
    source = """
        def rank(): return "tcp://127.0.0.1:23456"
        @pytest.mark.parametrize("number", range(2))
        def test_port(number, request):
            with busy("port"): rank(), time.sleep(0.15)
    """
    suite.write(test_a=IMPORT + source, test_b=IMPORT + source)
    assert suite.run("--muster-workers=4").summary == "4 passed"
    assert most_at_once() == 1


@pytest.mark.parametrize("file", ["conftest", "shared"])
def test_a_port_in_another_file_keeps_apart_only_tests_with_ranks(suite, most_at_once, file):
    suite.write(shared="")
    suite.write(
        **{file: "os.environ['MASTER_PORT'] = '23456'"},
        test_it=IMPORT
        + """
        import shared
        def spawn(): time.sleep(0.15)
        @pytest.mark.parametrize("number", range(3))
        def test_ranks(number):
            with busy("port"): spawn()
        @pytest.mark.parametrize("number", range(2))
        def test_plain(number): meet("plain", 2)
    """,
    )
    assert suite.run("--muster-workers=4").summary == "5 passed"
    assert most_at_once() == 1


@pytest.mark.representative
def test_a_collision_is_run_again_and_avoided_from_then_on(suite, most_at_once, port):
    suite.write(
        test_holder=IMPORT
        + f"""
        def test_holder():
            with busy("holder"), socket.create_server(("127.0.0.1", {port})):
                touch("held"), wait_for("tried")
    """,
        test_others=IMPORT
        + f"""
        LISTEN = "import socket; socket.create_server(('127.0.0.1', {port})).close()"
        @pytest.fixture(autouse=True)
        def turn():
            wait_for("held")
            with busy("other"): yield

        def test_raises(): exec(LISTEN)
        def test_child(): subprocess.run([sys.executable, "-Sc", LISTEN], check=True)
        def test_only_quotes_it():
            touch("tried")
            words = "Address already in use"
            assert not first_time("flaky")
    """,
    )
    first = suite.run("--muster-group=file")
    assert first.summary == "1 failed, 3 passed"
    assert first.verdicts["test_only_quotes_it"] == "failure"
    assert "2 found a port in use beside others and passed alone" in first.output
    assert "out of memory" not in first.output
    suite.forget_notes()
    second = suite.run("--muster-workers=4", "-k", "not quotes")
    assert (second.summary, most_at_once()) == ("3 passed, 1 deselected", 1)
    assert "port in use" not in second.output


def test_a_port_that_is_in_use_alone_too_is_a_failure(suite, port):
    suite.write(
        test_it=IMPORT
        + f"""
        def test_company(): meet("both", 2), wait_for("tried")
        def test_it():
            if first_time("met"): meet("both", 2)
            touch("tried"), socket.create_server(("127.0.0.1", {port}))
    """
    )
    with socket.create_server(("127.0.0.1", port)):
        result = suite.run()
    assert result.verdicts == {"test_company": "passed", "test_it": "failure"}
    assert "passed alone" not in result.output


def test_after_two_collisions_the_rest_of_a_file_takes_turns(suite, most_at_once):
    suite.write(
        test_it=IMPORT
        + """
        @pytest.mark.parametrize("number", range(16))
        def test_it(number):
            if first_time(str(os.getpid())) and not (ROOT / f"failed{number}").exists():
                touch(f"failed{number}"), meet("both", 2), time.sleep(0.2)
                raise OSError("Address already in use")
            if number % 8 == 1: meet("next", 2)
            with busy("late" if number % 8 > 2 else "early"): time.sleep(0.04)
    """
    )
    assert suite.run().summary == "16 passed"
    assert most_at_once("late") == 1

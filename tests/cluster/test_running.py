"""A healthy cluster of two nodes."""

import importlib.util
import json
import signal

import pytest

from support.terminal import NOT_IN_CI, PseudoTerminal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pair")]

# Each test waits until four run at once, so both nodes must take part.
EVERYWHERE = """
    def everywhere(name):
        touch(f"here{name}")
        for other in range(4):
            wait_for(f"here{other}", 120)
"""


def nodes_of(result):
    return {
        case.get("name"): case.find("properties/property[@name='muster.node']").get("value")
        for case in result.cases
    }


def test_results_from_all_nodes_make_one_report_and_one_history(suite, pair):
    suite.write(
        meeting=EVERYWHERE,
        test_it="""
        import warnings
        from meeting import everywhere

        @pytest.mark.parametrize("n", range(4))
        def test_spread(n, tmp_path):
            everywhere(n)
            note("ran", f"test_spread[{n}]", os.environ["NODE"], __file__)
            open("litter", "w").close()

        def test_fails():
            print("said on a node")
            assert 1 == 2

        def test_crashes():
            print("last words")
            segfault()

        @pytest.mark.timeout(0.5)
        def test_hangs():
            stuck_in_c()

        def test_skips():
            warnings.warn("from afar")
            pytest.skip("not here")
        """,
    )
    result = suite.pytest("-v")
    assert result.summary == "3 failed, 4 passed, 1 skipped, 1 warning"
    assert "2 nodes with 4 slots" in result.output
    ran, nodes = suite.notes("ran"), nodes_of(result)
    assert all(nodes[name] == node and str(suite.root) not in file for name, node, file in ran)
    assert {node for _, node, _ in ran} == {"a", "b"}
    assert not (suite.root / "litter").exists()
    assert f"test_it.py::test_fails on {nodes['test_fails']}" in result.output
    assert "said on a node" in result.output
    crash, hang = result.text("test_crashes"), result.text("test_hangs")
    assert f"on {nodes['test_crashes']} was killed by SIGSEGV" in crash
    assert "last words" in crash
    assert f'File "{suite.root}/test_it.py", line 23 in test_hangs' in hang
    assert f"{suite.root}/test_it.py:27" in result.text("test_skips")
    assert f"{suite.root}/test_it.py:26: UserWarning: from afar" in result.output

    suite.muster("report", "--junitxml", "again.xml").check_returncode()
    assert (suite.root / "again.xml").read_text().count('name="muster.node"') == 8
    pair.occupy(2)  # One node is enough, and starts sooner.
    assert suite.pytest("--last-failed", "-k", "fails").summary.startswith("1 failed")


@pytest.mark.usefixtures("one_node")
def test_tests_get_the_controllers_variables_and_import_path_but_the_nodes_identity(suite):
    suite.file("src/project/__init__.py", "")
    suite.env |= {"WANTED": "yes", "DATA": str(suite.root / "data.txt"), "HOME": "/nowhere"}
    suite.env["PYTHONPATH"] = f"{suite.root / 'src'}:{suite.env.get('PYTHONPATH', '')}"
    suite.file("data.txt", "shipped")
    suite.file(
        "sub/test_it.py",
        """
        import os, pathlib, project

        def test_it():
            copy = pathlib.Path(__file__).parents[1]
            assert (os.environ["WANTED"], os.getcwd()) == ("yes", str(copy))
            assert os.environ["DATA"] == str(copy / "data.txt")
            assert open(os.environ["DATA"]).read() == "shipped"
            assert project.__file__ == str(copy / "src/project/__init__.py")
            assert os.environ["HOME"] != "/nowhere" and "RAY_JOB_ID" not in os.environ
            assert os.environ["OMP_NUM_THREADS"] == "1"
            print("uncaptured")
        """,
    )
    result = suite.pytest(str(suite.root / "sub/test_it.py"), "-s", "--muster-start=spawn")
    assert (result.summary, "uncaptured" in result.output) == ("1 passed", True)


@pytest.mark.usefixtures("one_node")
def test_the_tree_may_be_reached_through_a_link_and_lists_may_lie_anywhere(suite):
    (link := suite.root.parent / "a link").symlink_to(suite.root)
    suite.env |= {"PWD": str(link), "DATA": str(link / "data.txt")}
    suite.file("../list.txt", "test_it.py::test_it\ntest_it.py::test_waived")
    suite.file("waives.txt", "test_it.py::test_waived SKIP (known)")
    suite.file(".gitignore", "waives.txt")
    suite.write(
        test_it="""
        def test_it(): assert os.environ["DATA"] == os.path.abspath("data.txt")
        def test_waived(): assert False
        def test_unlisted(): assert False
        """
    )
    result = suite.pytest("--muster-list=../list.txt", "--muster-waives=waives.txt")
    assert result.summary == "1 passed, 1 skipped, 1 deselected"


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        ("raise ImportError('no driver here')", "no driver here"),
        ("[(FOLDER.parent / str(n)).mkdir(exist_ok=True) for n in range(99)]", "node b is unfit"),
    ],
    ids=["conftest", "station"],
)
def test_a_broken_node_is_named_and_fails_no_test(suite, damage, expected):
    suite.write(
        conftest=f"""
        import pathlib

        if os.getenv("NODE") == "b":
            FOLDER = pathlib.Path(os.environ["MUSTER_FOLDER"])
            {damage}

        def pytest_collectreport(report):
            if report.failed:
                touch("refused")
        """,
        test_it="""
        @pytest.mark.ranks(1, backend="env")
        @pytest.mark.parametrize("n", range(3))
        def test_it(n):
            if os.environ["NODE"] == "a":
                wait_for("refused", 60)
        """,
    )
    result = suite.pytest("--muster-workers=1", "--muster-isolate=test")
    assert (result.summary, expected in result.output) == ("3 passed, 1 error", True)


@pytest.mark.parametrize("backend", ["gloo", "jax"])
def test_a_gang_spans_nodes_only_when_it_must(suite, backend):
    if not importlib.util.find_spec("torch" if backend == "gloo" else "jax"):
        pytest.skip("its framework is not installed")
    suite.write(
        test_it=f"""
        def total(number):
            if {backend!r} == "jax":
                from jax.experimental.multihost_utils import process_allgather
                return int(process_allgather(number).sum())
            import torch
            torch.distributed.all_reduce(summed := torch.tensor(number))
            return summed.item()

        @pytest.mark.ranks(2, 4, backend={backend!r})
        def test_sum(rank, world_size):
            assert total(rank) == sum(range(world_size))
            names = "NODE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_WORLD_SIZE"
            note(world_size, *map(os.getenv, names))
        """
    )
    result = suite.pytest()
    assert result.summary == "2 passed"
    small, large = (sorted(suite.notes(size), key=lambda note: note[1]) for size in (2, 4))
    assert small == [(small[0][0], str(rank), str(rank), "2", "0", "1") for rank in range(2)]
    order = nodes_of(result)["test_sum[4]"].split(", ")
    assert sorted(order) == ["a", "b"]
    assert large == [(order[r // 2], str(r), str(r % 2), "2", str(r // 2), "2") for r in range(4)]


def test_a_failure_or_a_death_on_one_node_stops_the_ranks_on_the_other(suite):
    suite.write(
        test_it="""
        pytestmark = pytest.mark.ranks(4, backend="env")

        def test_fails(rank):
            assert rank != 3, "on the second node"
            time.sleep(120)

        def test_dies(rank):
            print(f"words of rank {rank}")
            segfault() if rank == 2 else stuck_in_c()

        def test_passes(): ...

        def test_needs_one_folder(rank, gang_tmp_path):
            note("folder", os.environ["NODE"], str(gang_tmp_path))

        def test_asks_too_late(request):
            request.getfixturevalue("gang_tmp_path")
        """
    )
    result = suite.pytest()
    assert result.summary == "3 failed, 2 passed"
    assert "rank 3 of 4 failed" in result.text("test_fails")
    assert "rank 2 of 4 was killed by SIGSEGV" in result.text("test_dies")
    assert "words of rank 2" in result.text("test_dies")
    assert len(set(suite.notes("folder"))) == 1
    assert "share no folder" in result.text("test_asks_too_late")


def test_a_shared_tree_is_used_in_place_and_lets_ranks_on_two_nodes_share_files(suite):
    suite.write(
        test_it="""
        @pytest.mark.ranks(4, backend="env")
        def test_it(rank, gang_tmp_path):
            open(f"made{rank}", "w").close()
            note("folder", os.environ["NODE"], str(gang_tmp_path))
        """
    )
    assert suite.pytest("--muster-ray-tree=shared").summary == "1 passed"
    assert len(list(suite.root.glob("made*"))) == 4
    nodes, folders = map(set, zip(*suite.notes("folder"), strict=True))
    assert (nodes, len(folders)) == ({"a", "b"}, 1)
    assert not list(suite.root.glob(".muster/tmp-*"))


def test_coverage_comes_back_under_local_paths(suite):
    suite.plugins.append("pytest_cov")
    branches = "".join(f"    if n == {n}:\n        return {n}\n" for n in range(4))
    suite.file("measured.py", f"def pick(n):\n{branches}    return None\n")
    suite.write(
        meeting=EVERYWHERE,
        test_it="""
        import measured
        from meeting import everywhere

        @pytest.mark.parametrize("n", range(4))
        def test_it(n):
            everywhere(n)
            assert measured.pick(n) == n
        """,
    )
    assert suite.pytest("--cov=measured", "--cov-report=json").summary == "4 passed"
    files = json.loads((suite.root / "coverage.json").read_text())["files"]
    assert {name: file["missing_lines"] for name, file in files.items()} == {"measured.py": [10]}


@pytest.mark.usefixtures("one_node")
def test_snapshots_are_compared_on_nodes_and_never_lost(suite):
    suite.plugins.append("syrupy")
    suite.write(test_it="def test_it(snapshot): assert 1 == snapshot")
    refused = suite.pytest("--snapshot-update")
    assert (refused.code, "only the nodes' copies" in refused.output) == (4, True)
    assert suite.pytest("--snapshot-update", "--muster-ray-tree=shared").code == 0
    assert suite.pytest().code == 0


def test_other_jobs_keep_their_share_and_needs_beyond_any_node_are_told_at_once(suite, pair):
    pair.occupy(2)
    suite.write(
        test_it="""
        def test_it(): ...

        @pytest.mark.needs(gpus=1)
        def test_gpu(): ...

        @pytest.mark.needs(memory="1000TiB")
        def test_ram(): ...
        """
    )
    result = suite.pytest("--muster-workers=1")
    assert result.summary == "1 passed, 2 skipped"
    assert "1 node with 1 slot" in result.output
    assert "needs 1 GPU on one node; 0 visible" in result.text("test_gpu")
    assert "of RAM on one node; the limit is" in result.text("test_ram")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.usefixtures("one_node")
def test_the_end_of_the_controller_leaves_the_cluster_clean(suite, number):
    suite.write(
        test_it="""
        def test_it():
            subprocess.Popen(["sleep", "120"], start_new_session=True)
            touch("running")
            time.sleep(120)
        """
    )
    process = suite.start()
    suite.wait_for("running")
    process.send_signal(number)
    assert suite.finish(process).code == (2 if number == signal.SIGINT else -number)


@pytest.mark.usefixtures("one_node")
def test_secrets_stay_behind_and_reading_one_is_an_error(suite):
    suite.env |= {"HUB_TOKEN": "hush-hush-1", "DB": "pg://me:hush-hush-2@db", "SENT_KEY": "given"}
    suite.env["MUSTER_COPY"] = "also hush-hush-1"
    suite.write(
        test_it="""
        import contextlib, pathlib

        def test_nothing_has_arrived():
            assert os.environ["SENT_KEY"] == "given"
            secret = "-".join(["hush"] * 2)
            assert secret not in repr(dict(os.environ))
            # The node's agent keeps what it tells its workers in a file in memory.
            ancestors = __import__("psutil").Process().parents()[:3]
            links = [link for each in ancestors for link in pathlib.Path(f"/proc/{each.pid}/fd").iterdir()]
            told = [link.read_bytes() for link in links if "memfd:muster" in os.path.realpath(link)]
            assert any(b"SENT_KEY" in each for each in told)
            assert not any(secret.encode() in each for each in told)

        def test_replaces(monkeypatch):
            monkeypatch.setenv("HUB_TOKEN", "fake")
            assert os.environ["HUB_TOKEN"] == "fake"

        def test_catches():
            with contextlib.suppress(BaseException):
                os.getenv("HUB_TOKEN")

        @pytest.mark.xfail
        def test_asks(): assert "DB" in os.environ
        """
    )
    result = suite.pytest("--muster-ray-env=SENT_KEY", "--muster-workers=1")
    assert result.summary == "2 failed, 2 passed"
    assert "--muster-ray-env=HUB_TOKEN" in result.output
    assert "--muster-ray-env=DB" in result.output


@pytest.mark.usefixtures("one_node")
def test_reading_a_secret_at_import_fails_the_run(suite):
    suite.env["HUB_TOKEN"] = "hush-hush-1"
    suite.write(
        conftest="""
        try:
            os.environ.get("HUB_TOKEN")
        except Exception:
            pass
        """,
        test_it="def test_it(): pass",
    )
    result = suite.pytest("--muster-workers=1")
    assert "passed" not in result.summary
    assert "--muster-ray-env=HUB_TOKEN" in result.output


@pytest.mark.usefixtures("one_node")
def test_a_debugger_on_a_node_reaches_the_terminal(suite):
    suite.write(test_it="def test_it():\n value = 6\n breakpoint()\n assert value == 7")
    with PseudoTerminal(suite.command(), suite.root, suite.env | NOT_IN_CI) as terminal:
        terminal.expect(r"debugging test_it.py::test_it in .* on ", 180)
        for command in "!value += 1", "continue":
            terminal.expect(r"\(Pdb\) ")
            terminal.send(f"{command}\r")
        assert terminal.exit_code() == 0

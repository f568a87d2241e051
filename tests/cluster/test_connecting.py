import asyncio
import importlib.util
import multiprocessing
import os
import shutil
import socket
import tempfile
from multiprocessing.reduction import recv_handle
from unittest import mock

import pytest

from pytest_muster.cluster.ray_protocol import Sender
from pytest_muster.cluster.relay import Relay
from pytest_muster.cluster.tree import PathMap, working_tree
from support.network import confine, skip_unless_confined

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


@pytest.fixture
def alone(suite):
    skip_unless_confined()
    confine(suite)
    suite.env |= {"HOME": str(suite.root), "RAY_TMPDIR": str(suite.root)}
    suite.write(test_it="def test_it(): assert 'MUSTER_CPUS' in os.environ")


@needs_ray
@pytest.mark.slow
@pytest.mark.usefixtures("alone")
def test_a_local_cluster_is_started_and_ended_though_its_files_lie_in_the_tree(suite):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # or Ray's files would go elsewhere
        shutil.copytree(suite.root, short, dirs_exist_ok=True)
        suite.env["TMPDIR"] = short
        result = suite.pytest("--muster-ray=local", "--muster-workers=1", short)
    assert (result.summary, "1 node with 1 slot" in result.output) == ("1 passed", True)


@needs_ray
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("127.0.0.1:1", "no Ray cluster answers at 127.0.0.1:1"),
        ("auto", "--muster-ray: no Ray cluster"),  # Ray also sees those in other networks
    ],
)
def test_an_unreachable_cluster_is_an_error(suite, address, expected):
    result = suite.pytest(f"--muster-ray={address}")
    assert (result.code, expected in result.output) == (4, True)


@pytest.mark.slow
def test_auto_finds_the_cluster_and_waits_for_a_free_cpu(suite, cluster):
    suite.write(test_it="def test_it(): ...")
    result = suite.pytest("--muster-ray=auto", "--muster-ray-wait=0")
    assert (result.code, "no node of the cluster has a free CPU" in result.output) == (4, True)
    process = suite.start("--muster-ray=auto")
    cluster.add("late")
    assert suite.finish(process).summary == "1 passed"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--muster-ray=head"], "expected HOST:PORT, auto or local"),
        (["--muster-ray=head:99999"], "expected HOST:PORT, auto or local"),
        (["--muster-ray=ray://head:10001"], "Ray Client cannot be used"),
        (["--muster-ray=auto", "--muster-start=fork"], "cannot reach another machine"),
        (["--muster-ray=auto", "--muster-ray-tree=nfs"], "expected shipped or shared"),
        (["--muster-ray=auto", "--muster-ray-wait=soon"], "expected a number of seconds"),
    ],
)
def test_bad_options_name_their_cause(suite, arguments, expected):
    result = suite.pytest(*arguments)
    assert (result.code, expected in result.output) == (4, True)


def test_a_home_folder_is_not_shipped_for_being_the_current_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    root = home / "project/tests"
    trees = [working_tree(root, here) for here in (tmp_path, home, root.parent, root / "unit")]
    assert trees == [root, root, root.parent, root]


def test_a_node_that_misses_a_command_is_lost_though_it_still_speaks():
    ray, actor = mock.Mock(), mock.Mock()
    ray.exceptions.RayError = LookupError
    actor.write.remote = mock.AsyncMock(side_effect=LookupError)
    actor.read.remote = lambda: asyncio.sleep(0.01, b"news")
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(b"order")
        carrying = Relay(ray, None, None)._forward("node", actor, ours, b"news")
        asyncio.run(asyncio.wait_for(carrying, 30))
        assert ours.fileno() == -1


def test_only_whole_paths_are_moved():
    move = PathMap("/home/a", "/node/b")
    assert move(["/home/a", "--cov=/home/a/src", ("/home/a:/home/a/x",)]) == [
        "/node/b", "--cov=/node/b/src", ("/node/b:/node/b/x",),
    ]  # fmt: skip
    others = ["/home/ab", "/home/a.txt", "/home/a-2", "/mnt/home/a"]
    assert move(others) == others


def test_offers_that_nobody_reads_hold_up_no_sender_and_keep_their_order():
    ours, theirs = multiprocessing.Pipe()
    sender = Sender(theirs)
    for number in range(50):
        sender.send((number, bytes(100_000)), socket.socket(socket.AF_UNIX))
    for number in range(50):
        assert ours.recv()[0] == number
        os.close(recv_handle(ours))

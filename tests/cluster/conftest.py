import contextlib
import importlib.util

import pytest

from support.network import confined, skip_unless_confined
from support.ray_nodes import RayNodes
from support.suite import wait_until


def start_cluster():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    skip_unless_confined()
    return contextlib.closing(RayNodes(confined))


@contextlib.contextmanager
def joined(suite, cluster):
    """The suite's pytest runs on the cluster's head, and its tests note things in one place."""
    suite.board = suite.root.parent / "board"
    suite.board.mkdir()
    suite.env |= cluster.switches | {"KIT_BOARD": str(suite.board)}
    command = suite.command
    address = f"--muster-ray={cluster.address}"
    suite.command = lambda *args: cluster.inside(command(address, *args))
    yield cluster
    cluster.occupy(0)
    assert wait_until(cluster.is_clean), "the run left something on the cluster"


@pytest.fixture(scope="module")
def lasting_pair():
    with start_cluster() as cluster:
        cluster.add("a", cpus=2)
        cluster.add("b", cpus=2)
        yield cluster


@pytest.fixture
def pair(lasting_pair, suite):
    """The nodes a and b, of two CPUs each."""
    with joined(suite, lasting_pair):
        yield lasting_pair


@pytest.fixture
def one_node(pair):
    """Another job holds one of the pair, since a run starts several interpreters on each node."""
    pair.occupy(2)


@pytest.fixture
def cluster(suite):
    """A head that has no CPU."""
    with start_cluster() as cluster, joined(suite, cluster):
        yield cluster

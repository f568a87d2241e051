"""What becomes of tasks when nodes are lost, on a fake clock."""

from unittest import mock

from pytest_muster.controller.nodes import NodeTracker
from pytest_muster.node.host import Host
from pytest_muster.protocol.messages import NodeUsage
from pytest_muster.scheduling.model import Capacity, Demand, Shape, Task

ALONE = Demand(Shape(retry=True, exclusive=True))


def tracker(names):
    plan = mock.Mock(refit=lambda task: None, again=lambda test, alone: Task(test, ALONE))
    return NodeTracker([Host(Capacity(1, 1), 1, 1, (), name) for name in names], plan, wait=60)


def test_each_unplaceable_test_gets_the_whole_wait():
    nodes = tracker("")
    nodes.refit([Task(0)], now=0)
    assert (nodes.is_waiting(59), nodes.is_waiting(100)) == (True, False)
    nodes.refit([Task(1)], now=100)
    assert nodes.is_waiting(159)


def test_a_suspect_waits_until_every_other_node_has_outlived_the_loss():
    nodes, pool = tracker("abc"), mock.MagicMock()
    nodes.remove(0, now=10)
    assert nodes.suspect(Task(7)) is None
    for node, now in (1, 11), (2, 11), (1, 14):
        nodes.heard_from(NodeUsage(0, (), node), pool, now)
        assert nodes.release_held_back() == []
    nodes.heard_from(NodeUsage(0, (), 2), pool, now=14)
    assert [task.test for task in nodes.release_held_back()] == [7]


def test_a_test_is_blamed_for_its_third_node_or_when_one_node_is_left():
    for names, deaths in ("abcde", 3), ("abc", 2):
        nodes, reasons = tracker(names), []
        for node in range(deaths):
            nodes.remove(node, now=0)
            reasons.append(nodes.suspect(Task(7, ALONE if node else Demand())))
        assert reasons[:-1] == [None] * (deaths - 1)
        assert reasons[-1].startswith(f"{deaths} nodes died while they ran this test")

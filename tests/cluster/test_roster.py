from unittest import mock

from pytest_muster.controller import nodes as roster
from pytest_muster.scheduling.model import Task


def test_each_stranded_test_gets_the_whole_wait(monkeypatch):
    monkeypatch.setattr(roster, "monotonic", clock := mock.Mock(return_value=0))
    nodes = roster.Roster(mock.Mock(hosts=[]), mock.Mock(refit=lambda task: None), wait=60)
    nodes.refit([Task(0)])
    clock.return_value = 100
    assert not nodes.is_waiting
    nodes.refit([Task(1)])
    assert nodes.is_waiting

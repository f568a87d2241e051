"""What a debugger's prompt does to a gang's deadlines."""

from pytest_muster.controller.gang import RunInterrupted, State
from pytest_muster.protocol import messages
from support.gangs import FakeGang

ENTER, LEAVE = messages.WantsPrompt(is_post_mortem=False), messages.LeftPrompt("resumed")


def test_the_timeout_stands_still_until_the_last_rank_has_left_its_prompt():
    gang = FakeGang(2, timeout=10).in_call()
    gang.wait(4)
    gang.from_all(ENTER)
    assert gang.wait(100) == []
    gang.handle(LEAVE, 0)
    assert gang.wait(100) == []
    gang.handle(LEAVE, 1)
    assert gang.wait(5.9) == []
    gang.wait(0.2)
    assert gang.supervisor.test.interruption.kind == "timeout"


def test_a_stall_is_counted_from_the_end_of_the_prompt():
    gang, blocked = FakeGang(2).in_call(), messages.Blocked("barrier", 100, True, False)
    gang.handle(messages.AtTeardown(0), 0)
    gang.handle(ENTER, 1)
    gang.wait(100)
    assert gang.handle(blocked, 1) == []
    gang.handle(LEAVE, 1)
    assert gang.handle(blocked, 1) == []
    gang.wait(2)
    gang.handle(blocked, 1)
    assert gang.state is State.STOPPING


def test_a_rank_at_its_prompt_is_stopped_for_a_failure_only_afterwards():
    gang = FakeGang(2).in_call()
    gang.handle(ENTER, 0)
    assert gang.handle(messages.Raised(0, False, False), 1) + gang.wait(100) == []
    assert messages.SendSignal(0, messages.SIGNAL) in gang.handle(LEAVE, 0)


def test_neither_a_death_at_the_prompt_nor_a_signal_leaves_the_gang_without_a_deadline():
    for event in messages.RankExited(1), RunInterrupted("SIGTERM"):
        gang = FakeGang(2).in_call()
        gang.handle(ENTER, 0)
        gang.handle(event, 0)
        gang.wait(60)
        assert gang.state is State.KILLED

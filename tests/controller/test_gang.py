"""A gang's deadlines, stalls and blame, as sequences of events on a fake clock."""

import signal

import pytest

from pytest_muster.controller.gang import (
    AllExited,
    AttemptEnded,
    GangDown,
    NodeGone,
    RunInterrupted,
    Scheduled,
    State,
)
from pytest_muster.frameworks.backends.base import SyncState
from pytest_muster.protocol import messages as m
from pytest_muster.protocol.messages import FINISH, SIGNAL, NextAction, Reply, Send, SendSignal
from pytest_muster.scheduling.model import Finish, Give, NextWanted, Retained
from support.gangs import LIMITS, FakeGang, done, report

FINISHED = m.Finished({}, [], None, [])
KILLED = m.RankExited(-signal.SIGKILL)


def sigkill(rank):
    return SendSignal(rank, signal.SIGKILL)


def replies(outputs):
    return [out.message.value for out in outputs if isinstance(getattr(out, "message", 0), Reply)]


def fail(gang, rank, *, is_secondary=False, was_interrupted=False):
    gang.handle(m.Raised(gang.now, is_secondary, was_interrupted), rank)
    gang.handle(m.AtTeardown(0), rank)


def tear_down(gang, rank, outcome="passed", **fields):
    gang.handle(m.Phase(0, "teardown", [report("call", outcome)]), rank)
    return gang.handle(done(**fields), rank)


def block(gang, ranks, seconds, *, is_idle=True, spins=False):
    for step in range(1, int(seconds * 4) + 1):
        gang.wait(0.25)
        for rank in ranks:
            gang.handle(m.Blocked("all_reduce", step / 4, is_idle, spins), rank)


def test_the_states_of_a_worker_that_passes_a_test(request):
    gang, states = FakeGang(timeout=5), []
    for event in (
        Give(0, (0,)), m.Ready([]), m.Phase(0, "setup", []), m.AtTeardown(0), Finish(0), done(),
        FINISHED, m.RankExited(0), AllExited(),
    ):  # fmt: skip
        gang.handle(event)
        states.append(gang.state.name)
    assert list(dict.fromkeys(states)) == ["STARTING", "IDLE", "RUNNING", "FINISHING", "EXITED"]
    assert gang.times_of(NextWanted) == gang.times_of(GangDown) == [0]
    assert gang.verdict(request.node) == ("", None)
    assert gang.wait(1000) == []


def test_an_idle_worker_has_no_deadline_until_it_is_given_a_test():
    gang = FakeGang(timeout=5).in_call()
    gang.handle(done())
    assert gang.wait(1000) == []
    gang.handle(Give(0, (1,)))
    assert gang.wait(LIMITS.start + 1) == [SendSignal(0, SIGNAL), m.Kill()]
    assert gang.supervisor.overdue == "wait"


@pytest.mark.parametrize(("events", "seconds"), [([], 120), ([m.Loading()], 20)])
def test_a_start_that_hangs_gives_its_stacks_and_is_killed(events, seconds):
    gang = FakeGang()
    for event in events:
        gang.handle(event)
    gang.wait(1000)
    assert gang.log == [
        (seconds, SendSignal(0, SIGNAL)), (seconds + 0.5, m.Kill()), (seconds + 15.5, m.Abandon()),
    ]  # fmt: skip
    assert (gang.state, gang.supervisor.overdue) == (State.KILLED, "start")


@pytest.mark.parametrize(("threads", "seconds"), [([], 30), (["a thread"], 3)])
def test_exit_handlers_get_longer_than_threads(threads, seconds):
    gang = FakeGang().in_call()
    for event in Finish(0), done(), FINISHED._replace(threads=threads):
        gang.handle(event)
    gang.wait(100)
    assert (gang.times_of(m.Kill), gang.supervisor.overdue) == ([seconds + 0.5], "exit")


def test_a_timeout_interrupts_the_test_and_lets_it_clean_up(request):
    gang = FakeGang(timeout=5).in_call()
    assert gang.wait(4.9) == []
    reason = "Timeout: still running after 5 s"
    assert gang.wait(0.2) == [Send(0, m.Interrupt(0, reason)), SendSignal(0, SIGNAL)]
    gang.handle(m.InterruptAck())
    assert gang.wait(9) == []
    assert gang.handle(m.AtTeardown(0)) == [m.GiveTickets((FINISH,))]
    tear_down(gang, 0, "failed", interrupted=True, retires=True)
    assert gang.verdict(request.node) == ("timeout", f"{reason} (during call, in worker )")


def test_a_test_that_does_not_answer_its_timeout_is_killed(request):
    gang = FakeGang(timeout=5).in_call()
    gang.wait(8)
    assert gang.times_of(sigkill(0)) == [7]
    for event in m.ExitEvidence("the stacks"), KILLED, AllExited():
        gang.handle(event)
    assert gang.ended().test.ranks[0].stacks == "the stacks"
    assert gang.verdict(request.node)[0] == "timeout"


def test_a_test_that_ends_before_its_timeout_reaches_it_passes(request):
    gang = FakeGang(timeout=5).in_call()
    gang.wait(5)
    tear_down(gang, 0)
    assert (gang.verdict(request.node), gang.state) == (("", None), State.IDLE)
    assert gang.wait(1000) == []


def test_a_limit_on_the_call_leaves_setup_and_teardown_alone():
    gang = FakeGang(timeout=5, call_only=True)
    gang.handle(m.Ready([]))
    for phase, seconds in ("setup", 100), ("call", 4), ("teardown", 100), ("call", 4):
        gang.handle(m.Phase(0, phase, []))
        assert gang.wait(seconds) == []
    assert SendSignal(0, SIGNAL) in gang.wait(2)


def test_a_plugin_that_repeats_a_test_restarts_its_clock():
    gang = FakeGang(timeout=5).in_call()
    gang.wait(4)
    gang.handle(m.Phase(0, "setup", []))
    gang.wait(6)
    assert gang.times_of(SendSignal(0, SIGNAL)) == [9]


@pytest.mark.parametrize(("events", "action"), [([], "GO_ON"), ([Finish(0)], "RETIRE")])
def test_a_worker_that_has_grown_goes_on_only_once_the_scheduler_has_agreed(events, action):
    gang = FakeGang().in_call()
    assert replies(gang.handle(done(held=Retained(1 << 30)))) == []
    assert gang.ended().awaits_scheduler
    for event in events:
        gang.handle(event)
    assert replies(gang.handle(Scheduled(0))) == [NextAction[action]]


def test_ranks_start_their_teardown_together():
    gang = FakeGang(3).in_call()
    assert [gang.handle(m.AtTeardown(0), r) for r in (2, 0, 1)] == [[], [], [NextWanted(0, 0, 0)]]


@pytest.mark.parametrize(
    ("outcome", "count", "action"),
    [("passed", 1, "GO_ON"), ("failed", 1, "RETIRE"), ("passed", 2, "ABANDON")],
)
def test_a_gang_is_reused_only_after_a_pass_that_leaves_it_in_step(outcome, count, action):
    gang = FakeGang(2).in_call()
    tear_down(gang, 0, sync_state=SyncState(counts=(("group", 1),)))
    outputs = tear_down(gang, 1, outcome, sync_state=SyncState(counts=(("group", count),)))
    outputs += gang.handle(Scheduled(0)) if gang.ended().awaits_scheduler else []
    assert replies(outputs) == [NextAction[action]] * 2


def test_after_a_failure_a_waiting_rank_is_killed_at_once_and_a_busy_one_gets_time(request):
    for is_waiting, killed_at in (True, 0.25), (False, 2.0):
        gang = FakeGang(2).in_call()
        if is_waiting:
            gang.handle(m.Blocked("all_reduce", 0.25, True, False), 0)
        fail(gang, 1)
        gang.wait(3)
        assert (gang.times_of(sigkill(0)), gang.times_of(sigkill(1))) == ([killed_at], [])
        assert gang.handle(KILLED, 0) == [m.GiveTickets((FINISH,))]
        tear_down(gang, 1, "failed", sync_state=None)
        gang.handle(AllExited())
        assert gang.verdict(request.node) == ("", "rank 1 of 2 failed first (rank 0 stopped)")


def test_a_death_is_blamed_even_if_a_peers_lost_connection_is_heard_first(request):
    gang = FakeGang(2).in_call()
    fail(gang, 0, is_secondary=True)
    gang.handle(m.RankExited(-signal.SIGSEGV), 1)
    tear_down(gang, 0, "failed", sync_state=None)
    assert gang.times_of(AttemptEnded) == [], "its lease is held until its children are gone"
    gang.handle(AllExited())
    cause, headline = gang.verdict(request.node)
    assert (cause, headline.partition(" (")[0]) == ("crash", "rank 1 of 2 was killed by SIGSEGV")


@pytest.mark.parametrize(
    ("ranks", "is_idle", "spins", "stalls_at"),
    [(2, True, False, [1.5]), (2, False, True, [1.5]), (3, False, True, [9]), (2, False, False, [])],
    ids=["asleep", "one spins", "two spin", "at work"],
)  # fmt: skip
def test_ranks_that_wait_for_one_that_has_finished_are_stalled(ranks, is_idle, spins, stalls_at):
    gang = FakeGang(ranks).in_call()
    gang.handle(m.AtTeardown(0), 0)
    block(gang, range(1, ranks), 9.1, is_idle=is_idle, spins=spins)
    assert gang.times_of(SendSignal(1, SIGNAL)) == stalls_at
    assert gang.times_of(sigkill(1)) == [at + 0.25 for at in stalls_at if at < 9]


def test_ranks_that_wait_for_a_slow_one_are_not_stalled():
    gang = FakeGang(3).in_call()
    gang.handle(m.AtTeardown(0), 0)
    block(gang, [1], 60)
    assert gang.state is State.RUNNING


def test_a_timeout_names_the_rank_that_the_others_waited_for(request):
    gang = FakeGang(2, timeout=5).in_call()
    block(gang, [0], 5)
    gang.wait(3)
    gang.from_all(KILLED)
    gang.handle(AllExited())
    _, headline = gang.verdict(request.node)
    assert headline.endswith("rank 1 never reached that collective; rank 0 waited in all_reduce")


def test_a_rank_that_dies_between_tests_ends_its_gang_and_is_blamed_for_the_next(request):
    gang = FakeGang(2)
    gang.from_all(m.Ready([]))
    assert gang.handle(m.RankExited(7), 1) == [m.Kill()]
    for event in m.Phase(0, "setup", []), KILLED, AllExited():
        gang.handle(event, 0)
    headline = "rank 1 of 2 exited with status 7 during setup (rank 0 stopped)"
    assert gang.verdict(request.node) == ("crash", headline)


def test_a_signal_to_the_run_also_stops_a_test_that_was_just_taken_up():
    gang = FakeGang()
    for event in m.Ready([]), RunInterrupted("SIGTERM"), m.Phase(0, "setup", []):
        gang.handle(event)
    assert Send(0, m.Interrupt(0, "SIGTERM")) in gang.wait(0.25)
    gang.handle(done(interrupted=True))
    assert gang.ended().test.was_cut_short


@pytest.mark.parametrize(
    "events",
    [
        [RunInterrupted("SIGTERM"), m.Ready([]), m.Phase(0, "setup", [])],
        [m.Ready([]), m.Phase(0, "setup", []), m.StopRun("exit", "", in_test=True)],
        [m.Ready([]), m.StopRun("interrupt", "", in_test=True), m.Phase(0, "setup", [])],
        [m.Ready([]), m.Phase(0, "setup", []), NodeGone(), done()],
    ],
    ids=["killed as it started", "pytest.exit", "Ctrl-C between tests", "a lost node"],
)
def test_a_test_that_is_not_at_fault_gets_no_verdict(events):
    gang = FakeGang()
    for event in *events, KILLED, AllExited():
        gang.handle(event)
    assert (gang.times_of(AttemptEnded), gang.times_of(GangDown)) == ([], [0])
    assert gang.supervisor.exit_is_explained

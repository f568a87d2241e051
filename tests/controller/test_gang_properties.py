"""Ranks with random fates, on a fake clock. Whatever they do, the supervisor's promises hold."""

import random
import signal

import pytest

from pytest_muster.controller.gang import AllExited, AttemptEnded, Scheduled, State
from pytest_muster.protocol import messages as m
from pytest_muster.scheduling.model import Finish, NextWanted
from support.gangs import LIMITS, FakeGang, done, report

TIMEOUT, STEP = 20, 0.125
HEALTHY = ("passes",)
FAULTY = ("fails", "crashes", "hangs", "is deaf", "waits", "cannot die", "hangs in teardown")


class Rank:
    """Does what a worker would, for a test with this fate."""

    def __init__(self, number, fate, seconds):
        self.number, self.fate, self.seconds = number, fate, seconds
        self.is_dead = self.is_interrupted = self.has_ticket = self.has_reply = False

    def obey(self, command):
        if getattr(command, "rank", self.number) != self.number:
            return
        if command in (m.Kill(), m.SendSignal(self.number, signal.SIGKILL)):
            self.is_dead |= self.fate != "cannot die"
        self.has_ticket |= isinstance(command, m.GiveTickets)
        self.is_interrupted |= isinstance(getattr(command, "message", None), m.Interrupt)
        self.has_reply |= isinstance(getattr(command, "message", None), m.Reply)

    def script(self, gang, has_peers):
        """Yields the messages of each step."""
        is_endless = self.fate in ("hangs", "is deaf", "waits", "cannot die")
        can_answer = self.fate not in ("is deaf", "waits", "cannot die")
        while (is_endless or gang.now < self.seconds) and not (self.is_interrupted and can_answer):
            is_blocked = self.fate == "waits" and has_peers
            yield [m.Blocked("barrier", gang.now, True, False)] * is_blocked
        interrupted = self.is_interrupted
        if self.fate == "crashes" and not interrupted:
            yield [m.RankExited(-signal.SIGSEGV)]
        failed = interrupted or self.fate == "fails"
        raised = [m.Raised(gang.now, False, interrupted)] * (failed and has_peers)
        yield [*[m.InterruptAck()] * interrupted, *raised, m.AtTeardown(0)]
        while not self.has_ticket:
            yield []
        yield [m.Phase(0, "teardown", [report("call", "failed" if failed else "passed")])]
        while self.fate == "hangs in teardown":
            yield []
        yield [done(interrupted=interrupted, **({"sync_state": None} if failed else {}))]
        while has_peers and not self.has_reply:
            yield []
        yield [m.Finished({}, [], None, []), m.RankExited(0)]


def simulate(ranks, rng):
    gang = FakeGang(len(ranks), TIMEOUT).in_call()
    scripts = {rank: rank.script(gang, len(ranks) > 1) for rank in ranks}

    def deliver(outputs):
        for output in outputs:
            if isinstance(output, NextWanted):
                deliver(gang.handle(Finish(0)))
            elif isinstance(output, AttemptEnded) and output.awaits_scheduler:
                deliver(gang.handle(Scheduled(0)))
            elif isinstance(output, m.Abandon):
                scripts.clear()
            for rank in ranks:
                rank.obey(output)

    while scripts and gang.now < 1000:
        deliver(gang.wait(STEP))
        for rank in rng.sample(list(scripts), len(scripts)):
            for message in [m.RankExited(-signal.SIGKILL)] if rank.is_dead else next(scripts[rank]):
                deliver(gang.handle(message, rank.number))
                if isinstance(message, m.RankExited):
                    del scripts[rank]
    gang.handle(AllExited())
    return gang


@pytest.mark.parametrize("seed", range(4))
def test_the_supervisor_keeps_its_promises(seed, request):
    rng = random.Random(seed)
    for _ in range(100):
        fates = rng.choices([*HEALTHY * 8, *FAULTY], k=rng.randint(1, 4))
        ranks = [Rank(number, fate, rng.uniform(0, 1)) for number, fate in enumerate(fates)]
        gang = simulate(ranks, rng)
        cause, headline = gang.verdict(request.node)  # This needs exactly one ended attempt.
        faulty = [rank for rank in ranks if rank.fate in FAULTY]

        assert gang.state is State.EXITED
        steps = LIMITS.acknowledge + LIMITS.teardown + LIMITS.write_stacks + LIMITS.die
        assert gang.now <= TIMEOUT + steps + 1, fates
        assert bool(headline) == bool(faulty), fates
        if not faulty:
            assert gang.times_of(m.SendSignal) == gang.times_of(m.Kill) == [], fates
        # No rank is disturbed before a failure, a stall or the timeout gives a reason.
        reasons = [rank.seconds for rank in ranks if rank.fate in ("fails", "crashes")]
        reasons += [LIMITS.stall] * ("waits" in fates)
        assert min(gang.times_of(m.SendSignal), default=TIMEOUT) >= min([*reasons, TIMEOUT]) - 0.01
        if len(ranks) > 1 and headline and (named := headline.split()[:3])[::2] == ["rank", "of"]:
            assert ranks[int(named[1])].fate in ("fails", "crashes"), (fates, headline)
        if [rank.fate for rank in faulty] in (["crashes"], ["hangs"], ["is deaf"]):
            assert cause == ("crash" if faulty[0].fate == "crashes" else "timeout"), fates

"""Several runs on one host. The simulation checks the host's budgets at every step."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_muster.scheduling.claims import RunBudget
from pytest_muster.scheduling.model import Capacity, Demand, Shape, Task
from pytest_muster.scheduling.sharing import URGENT_AFTER
from support.shared_host import SharedHost
from support.simulation import Simulation

seeded = settings(
    derandomize=True, max_examples=60, deadline=None, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
PLAIN, LOCKED = Demand(), Demand(locks=frozenset(["db"]))
CORE_SETS = [frozenset(each) for each in ([0, 1], [0, 1], [0, 1], [2, 3], [1, 2])]


def on_gpu(size, **fields):
    return Demand(Shape(gpus=1), gpu_memory=size, **fields)


def alike(count, seconds=1.0, demand=PLAIN):
    return [Task(test, demand) for test in range(count)], [seconds] * count


def mixed(*parts):
    demands = [
        (task.demand, s) for tasks, times in parts for task, s in zip(tasks, times, strict=True)
    ]
    return [Task(n, demand) for n, (demand, _) in enumerate(demands)], [s for _, s in demands]


@st.composite
def demands(draw, sizes, memory):
    ranks, gpus = draw(st.sampled_from([1, 1, 1, 2, 8])), draw(st.integers(0, len(sizes)))
    size = draw(st.none() | st.integers(2, sorted(sizes)[-gpus])) if gpus else 0
    is_exclusive, is_retry = (draw(st.integers(0, 7)) == 0 for _ in range(2))
    return Demand(
        Shape(
            ranks, "gloo" if ranks > 1 else "", gpus=gpus, exclusive=is_exclusive, retry=is_retry
        ),
        draw(st.sampled_from([0, memory // 3, memory])),
        size,
        draw(st.frozensets(st.sampled_from("ab"), max_size=2)),
        whole_gpus=bool(size) and draw(st.integers(0, 4)) == 0,
        has_collectives=gpus > 1 and draw(st.booleans()),
    )


@st.composite
def hosts(draw, most_runs=4, least_cards=0):
    cards = draw(st.lists(st.sampled_from([10, 16]), min_size=least_cards, max_size=3))
    seed, misses = draw(st.integers(0, 999)), draw(st.sampled_from([0, 0, 0.2]))
    host = SharedHost(cards, period=0.3, misses=misses, seed=seed)
    for _ in range(draw(st.integers(2, most_runs))):
        seen = [card for card in range(len(cards)) if host.random.random() < 0.8]
        memory = draw(st.sampled_from([100, 30]))
        kinds = draw(st.lists(demands([cards[c] for c in seen], memory), min_size=1, max_size=3))
        tasks = [Task(n, host.random.choice(kinds)) for n in range(host.random.randint(1, 16))]
        for task in tasks[1:]:
            task.grouped = host.random.random() < 0.15
            task.isolation = task.test if host.random.random() < 0.1 else None
        host.add(
            tasks, [host.random.choice([0.0002, 0.0002, 0.01, 1, 3]) for _ in tasks],
            at=draw(st.sampled_from([0, 0, 0.005, 2])), slots=draw(st.integers(1, 4)),
            memory=memory, cards=seen, cores=draw(st.sampled_from(CORE_SETS)), context=2,
            crashes=draw(st.sampled_from([0, 0.1])), seed=seed, patience=5,
        )  # fmt: skip
    return host


@seeded
@given(hosts())
def test_every_test_of_every_run_runs_once(host):
    for run in host.run().runs:
        assert run.runs == dict.fromkeys(run.tasks, 1)


@seeded
@given(hosts(), st.data())
def test_runs_are_killed_at_any_point_and_the_others_finish(host, data):
    for run in data.draw(st.lists(st.sampled_from(host.runs), min_size=1)):
        run.kill(data.draw(st.floats(0, 8)))
    for run in host.run().runs:
        assert run.is_killed or run.runs == dict.fromkeys(run.tasks, 1)


@seeded
@given(hosts(), st.floats(0, 5))
def test_nobody_waits_for_a_paused_run_for_ever(host, moment):
    paused, *others = host.runs
    paused.pause(moment, 400)
    host.period = 1.0
    host.run()
    assert paused.runs == dict.fromkeys(paused.tasks, 1)
    for run in others:
        assert sorted([*run.runs.elements(), *run.gave_up]) == list(run.tasks)
        assert run.ended_at < 400


@seeded
@given(hosts(most_runs=3, least_cards=1), st.data())
def test_other_programs_take_and_free_gpu_memory_at_any_point(host, data):
    sizes = st.tuples(*(st.sampled_from([1, 3, 7, whole]) for whole in host.cards))
    for moment, left in data.draw(st.lists(st.tuples(st.floats(0, 6), sizes), min_size=1)):
        for run in host.runs:
            run.resize(moment, left)
    for run in host.run().runs:
        assert run.runs == dict.fromkeys(run.tasks, 1)
        later = (test for test, task in run.tasks.items() if task.grouped)
        assert all(run.began[test] >= run.began[test - 1] for test in later)
        assert run.scheduler.pool.free.gpus == list(run.nodes[0].gpus)


@seeded
@given(hosts(most_runs=2))
def test_a_lone_run_decides_as_one_that_does_not_share(host):
    run = host.runs.pop(0)
    host.runs.pop().is_killed = True
    host.runs, host.misses, run.crashes = [run], 0, 0
    tasks = [
        Task(t.test, t.demand, grouped=t.grouped, isolation=t.isolation) for t in run.tasks.values()
    ]
    alone = Simulation(Capacity(*run.nodes[0]), tasks, run.durations, context=2).run()
    host.run()
    assert {test: round(at - run.arrival, 6) for test, at in run.began.items()} == {
        test: round(at, 6) for test, at in alone.began.items()
    }


def test_the_slots_are_the_most_that_any_run_asked_for():
    host = SharedHost()
    runs = [host.add(*alike(20), slots=slots) for slots in (2, 4)]
    assert host.run().now == pytest.approx(40 / 4, abs=1.2)
    assert all(len(run.everyone) <= run.slots for run in runs)


@pytest.mark.parametrize("seconds", [1.0, 0.001])
def test_a_short_run_starts_at_the_next_free_slot(seconds):
    host = SharedHost()
    host.add(*alike(int(20 / seconds), seconds))
    short = host.add(*alike(1, 0.1), at=2.5)
    host.run()
    assert 2.5 < short.began[0] < 2.5 + max(seconds, 0.1) + 0.1


def test_two_long_runs_get_half_each_and_keep_their_workers():
    host = SharedHost(period=0.05)
    first, second = host.add(*alike(400), slots=8), host.add(*alike(400), slots=8, at=0.5)
    host.run()
    for run in first, second:
        assert sum(10 < at <= 50 for at in run.began.values()) == pytest.approx(4 * 40, abs=4)
    assert sum(worker.history.count(None) for worker in first.everyone) <= 8 + 4


@pytest.mark.parametrize(
    "large",
    [Demand(Shape(4, "gloo")), Demand(Shape(exclusive=True)), on_gpu(16), Demand(memory=100)],
)
def test_a_large_test_is_not_starved_by_two_other_runs(large):
    host = SharedHost([16])
    for seconds in 0.7, 1.1:
        host.add(*alike(60, seconds, on_gpu(3, memory=10)))
    run = host.add(*alike(1, 1, large), at=3)
    host.run()
    assert run.began[0] < 3 + 1.1 + 0.2


def test_a_busy_run_gets_its_turn_at_a_lock_that_another_never_lets_go():
    host = SharedHost(period=0.1)
    host.add(*alike(100, 1, LOCKED))
    run = host.add(*mixed(alike(1, 90), alike(1, 1, LOCKED)), at=1)
    host.run()
    assert run.began[1] < 1 + URGENT_AFTER + 1.3


def test_tests_with_a_common_lock_are_not_left_until_last():
    host, locked = SharedHost([16]), on_gpu(7, locks=LOCKED.locks)
    for _ in range(3):
        host.add(*mixed(alike(8, 1, on_gpu(7)), alike(8, 1, locked)))
    assert host.run().now < 1.1 * 24


def test_no_slot_stands_idle_for_a_test_that_waits_for_a_lock():
    host = SharedHost()
    host.add(*alike(1, 20, LOCKED), slots=2)
    waiting = host.add(*alike(1, 1, LOCKED), slots=2, at=0.1)
    third = host.add(*alike(10), slots=2, at=0.2)
    host.run()
    assert third.ended_at < 11
    assert waiting.began[0] > 20


def test_a_gang_with_slow_fixtures_keeps_its_turn_for_longer_except_from_a_newcomer():
    host = SharedHost(period=0.1)
    runs = [host.add(*alike(30), slots=1, setups={"": 2}) for _ in range(2)]
    runs.append(host.add(*alike(1, 0.1), slots=1, at=15))
    host.run()
    assert max(run.builds[""] for run in runs) <= 4
    assert runs[2].began[0] < 15 + 1.2


def test_an_idle_worker_gives_its_memory_back():
    host = SharedHost([16])
    # Its worker on the GPU stays, for the last test of a group that begins with a long one.
    tasks, durations = mixed(alike(1, 0.1, on_gpu(4)), alike(1, 30), alike(1, 0.1, on_gpu(4)))
    tasks[2].grouped = True
    host.add(tasks, durations, context=2)
    whole = host.add(*alike(1, 1, on_gpu(16)), at=1)
    host.run()
    assert whole.began[0] < 1.2


def test_runs_on_other_cores_and_cards_do_not_wait():
    host = SharedHost([16, 16])
    alone = Demand(Shape(gpus=1, exclusive=True), gpu_memory=16)
    for card in 0, 1:
        host.add(*alike(3, 1, alone), cards=[card], cores=frozenset([card]))
    assert host.run().now < 3.2


def test_containers_with_quotas_of_their_own_do_not_share():
    def budget(group, memory=10):
        return RunBudget(2, memory, {}, frozenset([0]), group, group, physical_memory=100)

    for kind in "slots", "memory":
        assert not budget("a").shares(budget("b"), kind)
        assert budget("a").shares(budget("a"), kind)
        assert budget("a").shares(budget(""), kind)
    assert budget("a", 60).shares(budget("b", 60), "memory")


def test_a_paused_run_gives_its_slots_back_and_keeps_its_lock():
    host = SharedHost(period=0.1)
    host.add(*mixed(alike(1, 5, LOCKED), alike(3, 5))).pause(1, 100)
    other = host.add(*mixed(alike(2, 1, LOCKED), alike(8)), at=2, patience=10)
    host.run()
    assert other.gave_up == [0, 1]
    assert max(other.ended.values()) < 4.2
    assert other.ended_at == pytest.approx(12, abs=0.3)


def test_gangs_that_have_yet_to_start_give_up_room_that_a_program_has_taken():
    host = SharedHost([16])
    first = Demand(Shape(gpus=1, exclusive=True), gpu_memory=6)
    run = host.add(*mixed(alike(1, 1, first), alike(2, 1, on_gpu(7))), context=4)
    run.resize(1.02, [8])  # The first worker is exiting, and the next two wait for its memory.
    host.run()
    assert abs(run.began[1] - run.began[2]) >= 1


def test_an_earlier_pause_does_not_use_up_the_patience():
    host = SharedHost(period=0.1)
    holder = host.add(*alike(1, 40, LOCKED))
    holder.pause(1, 2)
    holder.pause(20, 5)
    # Its only slot is busy from the first pause until the second.
    other = host.add(*mixed(alike(1, 1, LOCKED), alike(1, 20)), at=2, slots=1, patience=10)
    host.run()
    assert other.gave_up == []


def test_a_test_of_unknown_size_runs_beside_a_paused_run():
    host = SharedHost([16], period=0.1)
    host.add(*alike(1, 5, on_gpu(4))).pause(1, 100)
    other = host.add(*alike(1, 1, on_gpu(None)), at=2)
    host.run()
    assert other.ended_at < 4


def test_a_retry_waits_for_no_other_run_unless_it_must():
    retry = Demand(Shape(exclusive=True, retry=True), tolerates_other_runs=True)
    host = SharedHost()
    host.add(*alike(1, 20))
    host._check = lambda: None  # It takes every exclusive test to need the whole host.
    tolerant = host.add(*alike(1, 1, retry), at=1)
    strict = host.add(*alike(1, 1, retry._replace(tolerates_other_runs=False)), at=3)
    host.run()
    assert tolerant.began[0] < 1.1
    assert strict.began[0] > 20

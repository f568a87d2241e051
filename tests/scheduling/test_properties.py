"""Whatever the tests, the machine and the crashes. The simulation checks budgets at every step."""

import itertools

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_muster.scheduling.model import Capacity, Demand, GpuKind, Shape, Task
from support.simulation import Simulation

seeded = settings(
    derandomize=True,
    max_examples=80,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def demands(draw, capacity):
    ranks = draw(st.sampled_from([1, 1, 1, 2, 8]))
    gpus = draw(st.integers(0, len(capacity.gpus)))
    shape = Shape(
        ranks=ranks,
        backend="gloo" if ranks > 1 else "",
        cpus=draw(st.sampled_from([None, None, 3])),
        gpus=gpus,
        exclusive=draw(st.integers(0, 7)) == 0,
        may_span=ranks > 1 and (gpus < 2 or gpus == ranks) and draw(st.booleans()),
    )
    size = draw(st.none() | st.integers(2, sorted(capacity.gpus)[-gpus])) if gpus else 0
    locks = draw(st.frozensets(st.sampled_from("ab"), max_size=2))
    return Demand(
        shape,
        draw(st.integers(0, capacity.memory)),
        size,
        locks,
        gpu_elsewhere=draw(st.sampled_from([0, 0, 1, None])) if gpus else 0,
        whole_gpus=bool(size) and draw(st.integers(0, 4)) == 0,
        has_collectives=gpus > 1 and draw(st.booleans()),
    )


@st.composite
def capacities(draw):
    gpus = tuple(draw(st.lists(st.sampled_from([10, 16]), max_size=3)))
    return Capacity(draw(st.integers(1, 6)), draw(st.sampled_from([100, 100, 30])), gpus)


@st.composite
def runs(draw, most_nodes=3):
    nodes = draw(st.lists(capacities(), min_size=1, max_size=most_nodes))
    kinds = draw(st.lists(st.sampled_from(nodes).flatmap(demands), min_size=1, max_size=5))
    randomness = draw(st.randoms(use_true_random=True, note_method_calls=False))
    randomness.seed(draw(st.integers(0, 10_000)))
    tasks, durations = [], []
    for test in range(draw(st.integers(1, 80))):
        durations.append(randomness.choice([0.0002, 0.0002, 0.01, 1, 20]))
        task = Task(test, randomness.choice(kinds), file=str(test // 9))
        task.duration = randomness.choice([0, durations[-1]])
        task.grouped = test > 0 and randomness.random() < 0.2
        task.isolation = test if randomness.random() < 0.1 else None
        tasks.append(task)
    grouped = [task.test for task in tasks if task.grouped]
    crashes = draw(st.sampled_from([0, 0.02, 0.3]))
    simulation = Simulation(
        nodes, tasks, durations, seed=draw(st.integers(0, 99)), crashes=crashes, context=2,
        latency=draw(st.sampled_from([0, 0.003])),
    )  # fmt: skip
    return simulation, grouped


@seeded
@given(runs())
def test_every_test_runs_once_within_the_budgets(run):
    simulation, _ = run
    simulation.run()
    assert simulation.runs == dict.fromkeys(simulation.tasks, 1)


@seeded
@given(runs())
def test_groups_keep_their_order_and_isolated_tests_their_process(run):
    simulation, grouped = run
    simulation.run()
    for test in grouped:
        assert simulation.began[test] >= simulation.ended[test - 1]
    for worker in simulation.everyone:
        ran = [simulation.tasks[test] for test in worker.history if test is not None]
        assert all(one.isolation == other.isolation for one, other in itertools.pairwise(ran))


@seeded
@given(runs(), st.floats(0, 30))
def test_a_stopped_run_ends_and_repeats_nothing(run, moment):
    simulation, _ = run
    simulation.run(stop_at=moment)
    assert set(simulation.runs.values()) <= {1}
    late = [test for test, began in simulation.began.items() if began > moment + 0.1]
    assert len(late) <= simulation.slots


@seeded
@given(runs(most_nodes=4), st.data())
def test_nodes_come_and_go_and_no_test_is_lost_or_finished_twice(run, data):
    simulation, _ = run
    moments = st.sampled_from([0, 0.005, 0.011, 0.5, 1.01, 7, 21])
    for node in data.draw(st.sets(st.integers(0, len(simulation.nodes) - 1))):
        simulation.lose(data.draw(moments), node)
    for capacity in data.draw(st.lists(capacities(), max_size=2)):
        simulation.join(data.draw(moments), capacity)
    simulation.run()
    assert sorted([*simulation.runs.elements(), *simulation.unplaceable]) == sorted(
        simulation.tasks
    )
    assert simulation.lost or not (simulation.unplaceable or simulation.suspected)


@seeded
@given(st.integers(2, 8), st.integers(0, 99), st.sampled_from([0, 0.05]))
def test_a_large_test_that_arrives_late_is_not_starved(slots, seed, crashes):
    """It follows a small one in its group, so it is queued while small tests fill both GPUs."""
    small, large = Demand(Shape(gpus=1), gpu_memory=3), Demand(Shape(gpus=2), gpu_memory=8)
    tasks = [Task(0, small), Task(1, large, grouped=True), *(Task(n, small) for n in range(2, 120))]
    durations = [1 + (test * seed % 7) / 10 for test in range(len(tasks))]
    simulation = Simulation(
        Capacity(slots, 1, (10, 10)), tasks, durations, seed=seed, crashes=crashes
    )
    simulation.run()
    assert simulation.began[1] < simulation.ended[0] + 2 * max(durations) + 0.5


@seeded
@given(
    st.lists(st.sampled_from("ab"), min_size=1, max_size=4),
    st.lists(st.tuples(st.integers(1, 4), st.none() | st.integers(2, 10)), min_size=1, max_size=12),
)
def test_tests_get_cards_like_the_first_or_else_the_first_cards(cards, wishes):
    capacity = Capacity(4, 1, (10,) * len(cards), gpu_kinds=tuple(map(GpuKind, cards)))
    tasks = [
        Task(test, Demand(Shape(gpus=min(gpus, len(cards))), gpu_memory=size))
        for test, (gpus, size) in enumerate(wishes)
    ]
    simulation = Simulation(capacity, tasks, [1] * len(tasks), context=2).run()
    assert simulation.runs == dict.fromkeys(simulation.tasks, 1)
    for worker in simulation.everyone:
        given = [cards[device] for device in worker.start.placements[0].devices]
        assert given in (cards[: len(given)], cards[:1] * len(given))

import pytest

from pytest_muster.scheduling.model import (
    Capacity,
    Demand,
    NodeLost,
    Placement,
    Shape,
    StartGang,
    Task,
    TasksQueued,
)
from pytest_muster.scheduling.scheduler import Scheduler
from support.simulation import Simulation


def gang(ranks, gpus=0, may_span=True, **demand):
    return Demand(Shape(ranks, "gloo", gpus=gpus, may_span=may_span), **demand)


def placements(demand, *nodes):
    start, _ = Scheduler(*nodes).handle(TasksQueued([Task(0, demand)]))
    return start.placements


@pytest.mark.parametrize(
    ("slots", "ranks", "expected"),
    [
        ([2, 4, 2], 4, [4]),
        ([3, 3], 4, [2, 2]),
        ([3, 1], 4, [3, 1]),
        ([2, 2, 2], 5, [2, 2, 1]),
        ([1, 1], 4, [2, 2]),
        ([2], 8, [8]),
    ],
)
def test_a_gang_spans_nodes_only_if_it_must_and_evenly_if_it_can(slots, ranks, expected):
    found = placements(gang(ranks), *(Capacity(count, 1) for count in slots))
    assert [placement.ranks for placement in found] == expected


def test_a_gang_that_cannot_span_oversubscribes_the_largest_node():
    assert placements(gang(4, may_span=False), Capacity(1, 1), Capacity(2, 1)) == (Placement(1, 4),)


def test_gpus_and_ram_make_a_gang_span_and_each_node_numbers_its_own_devices():
    node = Capacity(8, 100, (16, 16))
    spread = Placement(0, 2, (0, 1)), Placement(1, 2, (0, 1))
    assert placements(gang(4, gpus=4, gpu_memory=8), node, node) == spread
    assert placements(gang(2, memory=150), node, node) == (Placement(0, 1), Placement(1, 1))


def test_a_gang_that_fits_on_a_node_waits_for_one_and_is_not_starved():
    tasks = [Task(0), Task(1, gang(2), grouped=True), *map(Task, range(2, 100))]
    simulation = Simulation([Capacity(2, 1)] * 2, tasks, [1] * 100).run()
    assert all(len(worker.start.placements) == 1 for worker in simulation.everyone)
    assert simulation.began[1] < 3


def test_a_lock_holds_across_nodes_and_an_exclusive_test_takes_one_node():
    def started(demand):
        scheduler = Scheduler(Capacity(2, 1), Capacity(2, 1))
        commands = scheduler.handle(TasksQueued([Task(test, demand) for test in range(4)]))
        return [each.placements[0].node for each in commands if isinstance(each, StartGang)]

    assert started(Demand(locks=frozenset("a"))) == [0]
    assert started(Demand(Shape(exclusive=True))) == [0, 1]


def test_a_node_that_joins_gets_work():
    simulation = Simulation(Capacity(1, 1), list(map(Task, range(40))), [1] * 40)
    simulation.join(10, Capacity(2, 1))
    assert simulation.run().now < 21.5


def test_a_death_makes_a_suspect_of_the_running_test_but_breaks_no_group():
    def suspects(tasks):
        simulation = Simulation([Capacity(1, 1)] * 2, tasks, [1] * len(tasks))
        simulation.lose(1.5, 0)
        return simulation.run().suspected

    assert suspects(list(map(Task, range(6)))) == [1]
    assert suspects([Task(test, grouped=test > 0) for test in range(6)]) == []


def test_a_quick_test_that_was_in_hand_at_a_death_is_not_given_ahead_again():
    simulation = Simulation([Capacity(1, 1)] * 3, list(map(Task, range(3000))), [0.001] * 3000)
    simulation.lose(0.05, 0)
    simulation.lose(0.0501, 1)
    simulation.run()
    assert len(simulation.suspected) == 2
    assert sum(task.losses for task in simulation.tasks.values()) > 20


def test_tasks_that_no_node_can_hold_are_handed_back():
    scheduler = Scheduler(Capacity(1, 1), Capacity(1, 1, (16,)))
    tasks = [Task(test, Demand(Shape(gpus=1))) for test in range(3)]
    scheduler.handle(TasksQueued(tasks))
    *_, unplaceable = scheduler.handle(NodeLost(1, is_death=False))
    assert unplaceable.tasks == tasks

from pytest_muster.scheduling.model import (
    Capacity,
    Demand,
    Finish,
    GangEnded,
    Give,
    NextWanted,
    Placement,
    Retained,
    Shape,
    StartGang,
    Task,
    TaskFinished,
    TasksQueued,
)
from pytest_muster.scheduling.pool import GpuSizeEstimator
from pytest_muster.scheduling.scheduler import Scheduler
from support.simulation import Simulation

PLAIN = Demand()


def on_gpu(size, gpus=1):
    return Demand(Shape(gpus=gpus), gpu_memory=size)


def test_one_test_starts_one_worker():
    commands = Scheduler(Capacity(8, 1)).handle(TasksQueued([Task(0)]))
    assert commands == [StartGang(0, 0, PLAIN), Give(0, (0,))]


def test_a_second_worker_starts_where_the_fewest_fixtures_are_shared():
    tasks = [Task(test, shared_scopes=0 if test == 7 else 3) for test in range(10)]
    commands = Scheduler(Capacity(2, 1)).handle(TasksQueued(tasks))
    assert [command.tests for command in commands if isinstance(command, Give)] == [(0,), (7,)]


def test_the_last_test_ends_the_session():
    scheduler = Scheduler(Capacity(1, 1))
    scheduler.handle(TasksQueued([Task(0)]))
    assert scheduler.handle(NextWanted(0, 0)) == [Finish(0)]
    assert scheduler.handle(TaskFinished(0)) == []
    assert not scheduler.is_done
    scheduler.handle(GangEnded(0))
    assert scheduler.is_done


def test_a_dead_gang_keeps_its_memory_until_it_has_ended():
    scheduler = Scheduler(Capacity(2, 1, (10,)))
    scheduler.handle(TasksQueued([Task(0, on_gpu(8)), Task(1, on_gpu(8))]))
    assert scheduler.handle(TaskFinished(0, retire=True)) == [Finish(0)]
    assert scheduler.handle(GangEnded(0)) == [
        StartGang(1, 0, on_gpu(8), (Placement(0, 1, (0,)),)),
        Give(1, (1,)),
    ]


def test_a_gang_is_retired_once_there_is_no_room_for_what_it_keeps():
    scheduler = Scheduler(Capacity(1, 100))
    scheduler.handle(TasksQueued([Task(test) for test in range(5)]))
    scheduler.handle(NextWanted(0, 0))
    assert scheduler.handle(TaskFinished(0, 1, held=Retained(60, 0, 60))) == []
    scheduler.handle(NextWanted(0, 1))
    assert scheduler.handle(TaskFinished(0, 1, held=Retained(120, 0, 120))) == [Finish(0, True)]


def files_of_each_worker(count, **options):
    """Every test has its own file. The first worker crashes, and later ones run all they can."""
    scheduler = Scheduler(Capacity(1, 1), **options)
    start, _ = scheduler.handle(TasksQueued([Task(n, file=str(n)) for n in range(count)]))
    assert scheduler.handle(TaskFinished(0, 1, retire=True)) == [Finish(0)]
    files, test = [start.files], 1
    while commands := scheduler.handle(GangEnded(start.gang)):
        start, give = commands
        assert give == Give(start.gang, (test,))
        files.append(start.files)
        while scheduler.handle(NextWanted(start.gang, test)) == [Give(start.gang, (test + 1,))]:
            assert start.files is None or str(test + 1) in start.files
            scheduler.handle(TaskFinished(start.gang, 1))
            test += 1
        scheduler.handle(TaskFinished(start.gang, 1))
        test += 1
    assert scheduler.is_done
    assert test == count
    return files


def test_after_a_crash_each_worker_collects_more_files_than_the_last():
    windows = [range(1, 33), range(33, 289), range(289, 2337)]
    expected = [None, *({str(n) for n in window} for window in windows), None]
    assert files_of_each_worker(2400, is_slow_to_collect=True) == expected


def test_a_replacement_collects_every_file_if_that_is_quick():
    assert files_of_each_worker(100) == [None, None]


def test_another_crash_narrows_the_files_again_but_splits_no_group():
    scheduler = Scheduler(Capacity(1, 1), is_slow_to_collect=True)
    scheduler.handle(TasksQueued([Task(n, file=str(n), grouped=n == 34) for n in range(99)]))
    for gang, window in enumerate([range(1, 33), range(2, 35)]):
        scheduler.handle(TaskFinished(gang, 1, retire=True))
        start, _ = scheduler.handle(GangEnded(gang))
        assert start.files == {str(n) for n in window}


def test_a_single_process_gpu_takes_one_gang_however_small():
    scheduler = Scheduler(Capacity(4, 1, (10,), single_process_gpus=frozenset({0})))
    commands = scheduler.handle(TasksQueued([Task(test, on_gpu(1)) for test in range(4)]))
    assert sum(isinstance(command, StartGang) for command in commands) == 1


def test_slow_tests_among_quick_ones_are_taken_back_and_shared_out():
    durations = [0.0001] * 100 + [5, 5, 5, 5] + [0.0001] * 900
    tasks = [Task(test) for test in range(len(durations))]
    assert Simulation(Capacity(4, 1), tasks, durations).run().now < 6


def test_a_long_test_starts_first():
    durations = [0.5] * 40 + [10]
    tasks = [Task(test, duration=duration) for test, duration in enumerate(durations)]
    assert Simulation(Capacity(3, 1), tasks, durations).run().now < 10.6


def test_one_slot_keeps_the_order():
    durations = [0.5, 3, 10]
    tasks = [Task(test, duration=duration) for test, duration in enumerate(durations)]
    (worker,) = Simulation(Capacity(1, 1), tasks, durations).run().everyone
    assert worker.history == [0, 1, 2]


def test_slow_fixtures_are_rarely_built_twice():
    tasks = [Task(n, file=str(n // 25), shared_scopes=3 if n % 25 else 0) for n in range(200)]
    setups = {str(file): 3.0 for file in range(8)}
    simulation = Simulation(Capacity(2, 1), tasks, [0.04] * 200, setups=setups).run()
    assert sum(simulation.builds.values()) == 8


def test_estimates_start_at_a_whole_gpu_and_narrow():
    estimator = GpuSizeEstimator(1600)
    assert estimator.estimate("a") == 1600
    for _ in range(30):
        estimator.observe("a", 200)
    assert estimator.estimate("a") == 250
    estimator.observe("b", 1000)
    assert (estimator.estimate("a"), estimator.estimate("b")) == (250, 1600)


def test_estimates_fall_to_nothing_in_a_suite_that_uses_no_gpu():
    estimator = GpuSizeEstimator(1600)
    for file in "abcde":
        estimator.observe(file, 0)
    assert estimator.estimate("f") == 0

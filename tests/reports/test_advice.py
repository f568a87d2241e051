"""What limited a run: one made-up run for each kind of limit."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_muster.history.records import (
    IS_SUBPROCESS,
    WARMING_IS_OFF,
    Children,
    FixtureStep,
    Segment,
    Teardown,
    Unfinished,
    UsagePeriod,
)
from pytest_muster.reports.advice import advise
from pytest_muster.reports.timeline import timeline_of
from support.recording import EPOCH, GIB, made_up_run, ran


def in_turn(count, seconds, worker="gw0", start=0, gap=0, **fields):
    return [
        ran(f"{worker}_{start}_{n}", start + n * (seconds + gap), seconds, worker, **fields)
        for n in range(count)
    ]


def steady(seconds, busy, idle, reason="", used=70, node=""):
    use = used * GIB, 80 * GIB
    return [
        UsagePeriod(node, EPOCH + at, EPOCH + at + 1, busy, {reason: idle}, use, {"GPU 0": use})
        for at in range(seconds)
    ]


def advice_on(attempts, **fields):
    run = made_up_run(attempts, **fields)
    shares, advice = advise(run, timeline := timeline_of(run))
    assert sum(share.seconds for share in shares) == pytest.approx(timeline.length, abs=1e-4)
    return advice


def limit_of(attempts, **fields):
    first = advice_on(attempts, **fields)[0]
    return first.share.use, round(first.share.seconds), f"{first.fact} {first.change}"


def test_full_slots():
    (advice,) = advice_on(in_turn(10, 10) + in_turn(20, 5, "gw1"))
    assert (advice.share.use, advice.tests[0]) == ("tests", ("gw0_0_0", "10.0 s"))


def test_one_slot_is_never_idle():
    assert limit_of([ran("long", 0, 90), ran("short", 90, 1)], slots=1)[:2] == ("tests", 91)


@pytest.mark.parametrize(
    ("collection", "mode", "words"),
    [(28, "fork", "where collection time goes"), (10, "spawn", "cannot have imported ahead"), (2, "fork", "as a worker starts")],
)  # fmt: skip
def test_start_up(collection, mode, words):
    tests = in_turn(5, 2, start=30) + in_turn(5, 2, "gw1", start=30)
    use, seconds, text = limit_of(tests, collection=collection, start_mode=mode)
    assert (use, seconds) == ("start-up", 30)
    assert words in text


def test_a_test_as_long_as_the_run_is_the_limit_whatever_others_waited_for():
    tests = [ran("long", 0, 100), *in_turn(9, 10, "gw1")]
    first = advice_on(tests, slots=4, usage=steady(90, 2, 2, "gpu-memory"))[0]
    assert (first.share.use, first.tests) == ("longest", [("long", "1 min 40 s")])
    assert "split it" in first.change


def test_a_long_test_that_started_late():
    use, seconds, text = limit_of([*in_turn(20, 1), *in_turn(20, 1, "gw1"), ran("long", 20, 60)])
    assert (use, seconds) == ("longest", 30)
    assert "had waited 20.0 s for its turn" in text


def test_a_hang():
    hang = ran("hang", 0, 60, "gw1", "failed", cause="timeout")
    assert "until its timeout" in limit_of([hang, *in_turn(3, 1)])[2]


@pytest.mark.parametrize(
    ("reason", "used", "words"),
    [
        ("gpu-memory", 70, "reached 70 GiB of 80 GiB. Make the largest tests smaller, or add GPUs"),
        ("gpu-memory", 9, "Lower `needs(gpu_memory=...)`"),
        ("memory", 70, "raise `--muster-memory`"),
        ("memory", 9, "Lower `needs(memory=...)`"),
        ("lock", 70, "narrower locks"),
        ("other-runs", 70, "`muster top`"),
    ],
)
def test_a_shortage_is_also_to_blame_for_the_last_test_that_waited(reason, used, words):
    loads = steady(50, 1, 3, reason, used)
    use, seconds, text = limit_of(in_turn(2, 50), slots=4, usage=loads)
    assert (use, seconds) == (reason, 75)
    assert words in text


@pytest.mark.parametrize("attempts", [[ran("late", 50, 1)], [ran("early", 0, 0.1)]])
def test_a_wait_for_other_runs_is_neither_start_up_nor_shutdown(attempts):
    use, seconds, _ = limit_of(attempts, usage=steady(50, 0, 2, "other-runs"), length=51)
    assert (use, seconds) == ("other-runs", 50)


def test_gpu_memory_names_the_largest_tests():
    tests = [ran(f"t{n}", 10 * n, 10, gpu_memory=(n * GIB, GIB)) for n in range(1, 6)]
    first = advice_on(tests, slots=4, usage=steady(50, 1, 3, "gpu-memory"))[0]
    assert first.tests == [("t5", "5 GiB"), ("t4", "4 GiB"), ("t3", "3 GiB")]


@pytest.mark.parametrize("has_readings", [True, False])
def test_a_group_leaves_slots_idle(has_readings):
    loads = steady(100, 1, 3) * has_readings
    use, seconds, text = limit_of(in_turn(50, 2), slots=4, usage=loads)
    assert (use, seconds, "no readings" in text) == ("idle", 75, not has_readings)


@pytest.mark.parametrize(("busy", "use"), [(1, "idle"), (4, "between")], ids=["group", "exclusive"])
def test_the_last_of_equal_tests_in_a_row_is_not_called_the_longest(busy, use):
    advice = advice_on(in_turn(5, 10), slots=4, usage=steady(50, busy, 4 - busy))
    assert [(each.share.use, each.share.seconds) for each in advice] == [(use, 37.5)]


def test_more_slots_than_tests():
    assert "more slots than tests" in limit_of([ran("a", 0, 9), ran("b", 0, 9, "gw1")], slots=8)[2]


def test_a_gang_fills_a_slot_with_each_rank():
    assert limit_of(in_turn(10, 10, ranks=4), slots=4)[:2] == ("tests", 100)
    assert limit_of(in_turn(10, 10, ranks=8), slots=4)[:2] == ("tests", 100)


@pytest.mark.parametrize(
    ("count", "seconds", "words"), [(10, 0.25, "--muster-isolate"), (5000, 0.0005, "so quick")]
)
def test_time_between_tests(count, seconds, words):
    use, _, text = limit_of(
        in_turn(count, seconds, gap=3 * seconds), slots=1, usage=steady(10, 1, 0)
    )
    assert use == "between"
    assert words in text


def test_fixtures():
    assert limit_of(in_turn(10, 10, setup_duration=8), slots=1)[:2] == ("fixtures", 80)


def names_in(advice):
    return [test for test, _ in advice.tests]


@pytest.mark.parametrize("is_first", [True, False])
def test_a_long_gang_that_fills_every_slot_is_named(is_first):
    start = 60 if is_first else 0
    small = in_turn(10, 1, "gw1", start) + in_turn(10, 1, "gw2", start)
    first = advice_on([ran("gang", 0 if is_first else 10, 60, ranks=2), *small])[0]
    assert (first.share.use, first.share.seconds, names_in(first)) == ("longest", 60, ["gang"])
    assert "2 ranks" in first.fact


@pytest.mark.parametrize("start", [0, 20])
def test_a_long_gang_is_to_blame_for_what_others_lacked_while_it_ran(start):
    tests = [ran("gang", start, 60, ranks=2), *in_turn(20, 1, "gw1", start=0 if start else 60)]
    first = advice_on(tests, slots=8, usage=steady(80, 2, 6, "gpu-memory"))[0]
    assert (first.share.use, first.share.seconds, names_in(first)) == ("longest", 60, ["gang"])


def test_several_long_gangs_are_all_named():
    gangs = [ran("a", 0, 25, ranks=2), ran("b", 25, 35, ranks=2), ran("c", 60, 30, ranks=2)]
    first = advice_on([*gangs, *in_turn(10, 1, "gw1", start=90)])[0]
    assert (first.share.use, names_in(first)) == ("longest", ["b", "c", "a"])
    assert "side by side" in first.change


def test_equal_gangs_that_wait_for_a_lock_are_limited_by_the_lock():
    assert limit_of(in_turn(4, 25, ranks=2), slots=8, usage=steady(75, 2, 6, "lock"))[0] == "lock"


def teardown(seconds, scope="module", name="server", **fields):
    return FixtureStep(name, scope, seconds, is_teardown=True, **fields)


@pytest.mark.parametrize("scope", ["class", "module", "package", "session"])
@pytest.mark.parametrize("slots", [1, 4])
def test_a_wide_teardown_is_the_fixtures_time_and_no_tests(scope, slots):
    last = ran("last", 5, 61, fixtures=(teardown(60, scope),))
    first, *rest = advice_on([*in_turn(5, 1), last], slots=slots)
    assert (first.share.use, first.tests) == ("fixtures", [])
    assert first.share.seconds == pytest.approx(60, abs=4)
    assert first.fact == f"The {scope} fixture server took 1 min 0 s to tear down."
    assert first.change.startswith("Make the teardown of `server` quicker.")
    assert "wider" not in first.change
    assert "longest" not in [each.share.use for each in rest]


def test_a_teardown_as_a_worker_exits_is_not_shutdown():
    ends = [Teardown(EPOCH + 5, 1, teardown(30, "session"))] * 2
    use, seconds, text = limit_of(in_turn(5, 1), length=36, teardowns=ends)
    assert (use, seconds, "`server`" in text) == ("fixtures", 30, True)


def test_slots_that_wait_for_a_teardown_between_tests_are_its_time():
    tests = [ran("a", 0, 1), ran("b", 31, 1, "gw1", ranks=2), ran("c", 32, 1, "gw1", ranks=2)]
    ends = [Teardown(EPOCH + 1, 1, teardown(30, "session"))]
    assert limit_of(tests, teardowns=ends, usage=steady(33, 2, 0))[:2] == ("fixtures", 30)


def test_a_teardown_in_the_next_tests_setup_is_counted_once():
    test = ran("t", 0, 10, setup_duration=6, fixtures=(teardown(6, in_setup=True),))
    assert limit_of([test], slots=1)[:2] == ("fixtures", 6)


@pytest.mark.parametrize(
    ("scope", "files", "words", "absent"),
    [
        ("function", 4, "wider scope", "--muster-group"),
        ("module", 4, "--muster-group=file", "more slots"),
        ("module", 1, "more slots will not help", "--muster-group"),
        ("session", 4, "more slots will not help", "wider"),
    ],
)
def test_advice_on_a_slow_setup_suits_its_scope(scope, files, words, absent):
    steps = (FixtureStep("model", scope, 9, in_setup=True),)
    tests = [
        ran(f"f{n}.py::t[{w}]", 10 * n, 10, f"gw{w}", setup_duration=9, fixtures=steps)
        for n in range(files)
        for w in range(2)
    ]
    first = advice_on(tests)[0]
    assert first.change.startswith("Make the setup of `model` quicker.")
    assert (words in first.change, absent in first.change) == (True, False)
    assert bool(first.tests) == (scope == "function")


def test_unittests_methods_go_by_their_own_names():
    step = teardown(9, "class", "_unittest_setUpClass_fixture_TestIt")
    assert "Make `TestIt.tearDownClass` quicker" in limit_of([ran("t", 0, 10, fixtures=(step,))])[2]


@pytest.mark.parametrize(
    ("children", "fact", "change"),
    [
        (Children(9, cold=((IS_SUBPROCESS, 2),)), "20 started cold, because only", "children=all"),
        (Children(9, cold=((WARMING_IS_OFF, 1),)), "warm-children is off", "children=all"),
        (Children(9, cold=(("of this", 1),)), "10 started cold, because of this", "that reason"),
        (Children(9, warm=1), "10 started warm", "your own code"),
        (Children(9, loading=8, warm=1), "libraries ahead took 1 min 20 s", "first tests"),
        (Children(9, programs=1), "other than Python", "cannot start these any sooner"),
        (Children(9), "too brief", "Start fewer"),
    ],
)
def test_processes_that_tests_start(children, fact, change):
    first = advice_on(in_turn(10, 10, children=children), slots=1)[0]
    assert (first.share.use, first.share.seconds) == ("children", 90)
    assert fact in first.fact
    assert change in first.change


def test_slots_that_are_leased_for_children_are_not_time_between_tests():
    tests = in_turn(10, 10, children=Children(10, warm=4, at_once=4))
    assert limit_of(tests, slots=4, usage=steady(100, 4, 0))[:2] == ("children", 100)


def test_a_lone_test_that_waits_for_its_children_is_not_told_to_split():
    assert limit_of([ran("t", 0, 10, children=Children(9, warm=1))], slots=4)[:2] == ("children", 9)


def advice_on_killed(attempts, *unfinished, seconds=100, **fields):
    running = [each.test for each in unfinished]
    usual = {"ended": None, "finished": False, "running": running, "unfinished": unfinished}
    return advice_on(attempts, usage=steady(seconds, 2, 0), **usual | fields)


@pytest.mark.parametrize("earlier", [[], in_turn(5, 1, "gw1", start=60)])
def test_a_hang_in_a_killed_run_comes_before_a_longer_start_up(earlier):
    hang = Unfinished("hang", EPOCH + 60, phase="call")
    first, second = advice_on_killed(earlier, hang, collection=59)
    assert (first.share.use, first.tests) == ("unfinished", [("hang", "over 40.0 s")])
    assert "--muster-timeout" in first.change
    assert (second.share.use, second.share.seconds) == ("start-up", 60)


def test_of_several_running_tests_the_earliest_is_named_first():
    running = Unfinished("new", EPOCH + 99), Unfinished("hang", EPOCH, phase="teardown")
    first = advice_on_killed(in_turn(99, 1), *running)[0]
    assert (names_in(first), round(first.share.seconds)) == (["hang", "new"], 50)
    assert "a fixture of this test" in first.change


def test_a_hang_that_a_signal_has_stopped_has_its_whole_time():
    hang = Unfinished("hang", EPOCH + 1, stopped=EPOCH + 90)
    assert advice_on_killed([], hang, ended=EPOCH + 100)[0].tests == [("hang", "1 min 29 s")]


def test_a_healthy_run_that_is_killed_is_not_called_hung():
    tests = in_turn(9, 10) + in_turn(10, 10, "gw1")
    first, second = advice_on_killed(tests, Unfinished("usual", EPOCH + 90))
    assert (first.share.use, second.share.use) == ("tests", "unfinished")
    assert "shows no hang" in second.change


def test_an_older_record_has_only_the_name_of_the_hung_test():
    first = advice_on_killed(in_turn(5, 1), running=["hang"])[0]
    assert first.tests == [("hang", "over 1 min 35 s")]


def test_a_server_knows_how_long_a_hang_lasted_from_heartbeats():
    advice = advice_on_killed([], Unfinished("hang", EPOCH), seconds=0, heartbeat=EPOCH + 50)
    assert advice[0].tests == [("hang", "over 50.0 s")]


@pytest.mark.parametrize(("cause", "words"), [("", "--muster-retries"), ("contention", "Declare")])
def test_retries(cause, words):
    firsts = [ran(f"t{n}", 0, 10, f"gw{n}", "failed", final=False, cause=cause) for n in range(2)]
    use, seconds, text = limit_of(
        [*firsts, ran("t0", 10, 10, number=2), ran("t1", 20, 10, number=2)]
    )
    assert (use, seconds) == ("retries", 20)
    assert words in text


def test_shutdown():
    assert limit_of(in_turn(5, 1), slots=1, length=35)[:2] == ("shutdown", 30)


def test_a_killed_run_is_not_advised_on_what_it_did_not_record():
    advice = advice_on(in_turn(10, 1), usage=steady(100, 2, 0), ended=None, finished=False)
    assert advice == []


def test_the_pause_before_a_resume_is_not_part_of_the_run():
    segments = [Segment(EPOCH, EPOCH, 1), Segment(EPOCH + 5000, EPOCH + 5000, 1)]
    tests = in_turn(5, 2) + in_turn(5, 2, start=5000)
    assert limit_of(tests, segments=segments)[:2] == ("tests", 20)


def test_a_sitting_that_had_nothing_left_to_run_changes_no_advice():
    segments = [Segment(EPOCH, EPOCH, 2), Segment(EPOCH + 500, EPOCH + 501, 2)]
    assert limit_of([ran("long", 0, 100)], segments=segments, length=501)[:2] == ("longest", 50)


def test_a_cluster_has_the_slots_of_all_its_nodes():
    loads = steady(100, 1, 0, node="a") + steady(100, 0, 3, "gpu-memory", node="b")
    assert limit_of(in_turn(10, 10), slots=1, usage=loads)[:2] == ("gpu-memory", 75)


@settings(
    max_examples=60, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
@given(
    st.lists(
        st.tuples(*[st.integers(0, 20)] * 2, st.integers(1, 5), st.integers(1, 2)), max_size=8
    ),
    st.booleans(),
    st.lists(st.integers(0, 30), min_size=4, max_size=4),
)
def test_any_run_adds_up_and_no_two_bars_share_a_lane(tests, finished, times):
    attempts = [
        ran(f"t{n}", start, seconds, f"gw{n % 3}", ranks=ranks, number=number)
        for n, (start, seconds, ranks, number) in enumerate(tests)
    ]
    for attempt in attempts[1::2]:
        attempt.fixtures, attempt.children = (teardown(times[0]),), Children(times[1], at_once=2)
    advice_on(
        attempts, slots=3, usage=steady(9, 1, 2, "lock"), finished=finished,
        teardowns=[Teardown(EPOCH + times[2], 1, teardown(times[3]))],
        unfinished=[] if finished else [Unfinished("t", EPOCH + times[3])],
    )  # fmt: skip
    bars = timeline_of(made_up_run(attempts)).bars
    assert [len(set(bar.lanes)) for bar in bars] == [bar.attempt.ranks for bar in bars]
    for a in bars:
        beside = [b for b in bars if b is not a and max(a.start, b.start) < min(a.end, b.end)]
        assert not any(set(a.lanes) & set(b.lanes) for b in beside)

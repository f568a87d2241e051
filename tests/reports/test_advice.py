"""What limited a run: one made-up run for each kind of limit."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_muster.history.records import Segment, UsagePeriod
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
    assert "started 20.0 s after the first" in text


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
)
def test_any_run_adds_up_and_no_two_bars_share_a_lane(tests, finished):
    attempts = [
        ran(f"t{n}", start, seconds, f"gw{n % 3}", ranks=ranks, number=number)
        for n, (start, seconds, ranks, number) in enumerate(tests)
    ]
    advice_on(attempts, slots=3, usage=steady(9, 1, 2, "lock"), finished=finished)
    bars = timeline_of(made_up_run(attempts)).bars
    assert [len(set(bar.lanes)) for bar in bars] == [bar.attempt.ranks for bar in bars]
    for a in bars:
        beside = [b for b in bars if b is not a and max(a.start, b.start) < min(a.end, b.end)]
        assert not any(set(a.lanes) & set(b.lanes) for b in beside)

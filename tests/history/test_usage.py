import pytest

from pytest_muster.history import recorder, records
from pytest_muster.history.recorder import History
from pytest_muster.history.records import RunNote, UsagePeriod, UsageSample
from pytest_muster.history.store import bounds
from pytest_muster.history.store.database import transaction
from support.recording import EPOCH, begin, failed, folder_of, open_history, record_run, stored_runs


def sample(at, node="", ram=1, gpu=1, busy=1, short_of="lock"):
    return UsageSample(EPOCH + at, node, 4, busy, (ram, 100), {"GPU\0": (gpu, 80)}, short_of)


def begun(place):
    history = open_history(place)
    begin(history, ["t"], folder_of(place))
    return history


def test_samples_come_back_as_the_time_between_them(place):
    history = begun(place)
    history.record_usage(sample(0, "a\udc80"))
    history.record_usage(sample(2, "a\udc80", ram=7, gpu=9))
    history.flush(wait=True)
    assert stored_runs(place)[0].usage[1:] == [
        UsagePeriod("a\udc80", EPOCH, EPOCH + 2, 2, {"lock": 6}, (7, 100), {"GPU\0": (9, 80)})
    ]


def test_thinning_keeps_every_peak_and_every_second(place, monkeypatch):
    monkeypatch.setattr(bounds, "USAGE_PERIODS_OF_NODE", 20)
    history = begun(place)
    for step in range(2001):
        figures = {"ram": 90 if step == 333 else 1, "gpu": 70 if step == 1500 else 1}
        history.record_usage(sample(step / 4, **figures, short_of="lock" * (step <= 400)))
        if step % 97 == 0:
            history.flush(wait=True)
    history.end_run(0, True)
    loads = stored_runs(place)[0].usage
    assert 10 <= len(loads) <= 20
    (fullest,) = (load for load in loads if load.memory[0] == 90)
    assert fullest.started <= EPOCH + 333 / 4 <= fullest.ended < fullest.started + 50
    assert [load.gpus["GPU\0"] for load in loads].count((70, 80)) == 1
    assert sum(load.busy for load in loads) == 500
    assert sum(load.idle.get("lock", 0) for load in loads) == 300


def test_any_number_of_nodes_takes_a_fixed_room(path, monkeypatch):
    monkeypatch.setattr(bounds, "USAGE_PERIODS_OF_RUN", 100)
    monkeypatch.setattr(bounds, "NODES", 30)
    history = begun(path)
    for second in range(50):
        for node in range(200):
            history.record_usage(sample(second, f"n{node}"))
    history.end_run(0, True)
    loads = stored_runs(path)[0].usage
    assert len(loads) <= 100
    assert len({load.node for load in loads}) == 30


def test_samples_alone_are_written_only_now_and_then(path, monkeypatch):
    monkeypatch.setattr(recorder, "USAGE_FLUSH_EVERY", 3600)
    history = begun(path)
    history.flush(["t"])
    history.record_usage(sample(0))
    history.flush(["t"])
    assert stored_runs(path)[0].usage == []
    monkeypatch.setattr(recorder, "USAGE_FLUSH_EVERY", 0)
    history.flush(["t"])
    assert len(stored_runs(path)[0].usage) == 1


def test_usage_and_notes_go_with_their_run(place, monkeypatch):
    monkeypatch.setattr(bounds, "USAGE_PERIODS", 2)
    history = begun(place)
    history.record_notes([RunNote("leak", "a thread")])
    for second in range(3):
        history.record_usage(sample(second))
    history.end_run(0, True)
    record_run(place)
    assert [run.id for run in stored_runs(place)] == [2]
    with transaction(place) as db:
        for table in "loads", "findings":
            assert db.execute(f"SELECT count(*) FROM {table}").fetchone() == (0,)


def test_a_resumed_run_keeps_what_it_had(place):
    stale, leak = RunNote("stale-waive", "w.txt:1: \0"), RunNote("leak", "a thread")
    history = begun(place)
    history.record_notes([stale])
    history.record_usage(sample(0, ram=5))
    history.end_run(2, False)
    history = open_history(place)
    history.record_notes([stale, leak])
    history.resume_run(history.run_to_resume(["t"], "", {}), slots=7)
    history.record_usage(sample(1000, ram=6))
    history.end_run(0, True)
    (run,) = stored_runs(place)
    assert run.notes == [stale, leak]
    assert [(load.memory[0], load.busy) for load in run.usage] == [(5, 0), (6, 0)]
    assert [segment.slots for segment in run.segments] == [2, 7]


def test_notes_are_bounded(path, monkeypatch):
    monkeypatch.setattr(bounds, "NOTES_OF_KIND", 2)
    history = begun(path)
    history.record_notes(RunNote("stale-waive", str(number)) for number in range(5))
    history.record_notes([RunNote("error", "t.py", "x" * 10**6)])
    history.end_run(0, True)
    *waives, error = stored_runs(path)[0].notes
    assert len(waives) == 2
    assert len(error.details) <= bounds.LONG_TEXT


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_run_can_be_kept_without_being_stored(path, is_broken):
    path.write_text("not a folder")
    history = History(path / "history" if is_broken else None, print)
    history.keep_run()
    begin(history, ["t"], path.parent)
    history.record(failed("t"))
    history.record_usage(sample(0))
    history.flush()
    history.end_run(1, True)
    run, _ = history.kept_run()
    assert (run.id, run.exit_code, run.attempts, len(run.usage)) == (0, 1, [failed("t")], 1)


def test_a_talkative_rank_does_not_crowd_out_the_others(path):
    said = ["x" * 50_000, "short", "y" * 50_000 + "the end"]
    titled = [(f"Captured stdout call (rank {rank})", text) for rank, text in enumerate(said)]
    record_run(path, failed("t", output=records.join_sections(titled)))
    output = stored_runs(path)[0].attempts[0].output
    kept = records.split_sections(output)
    assert bounds.LONG_TEXT - 10 < len(output) <= bounds.LONG_TEXT
    assert [title for title, _ in kept] == [title for title, _ in titled]
    assert (kept[1][1], kept[2][1][-7:]) == ("short", "the end")

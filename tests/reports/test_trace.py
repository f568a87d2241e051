import json

from pytest_muster.history.records import NODE, UsagePeriod
from pytest_muster.reports.trace import write_trace
from support.recording import EPOCH, made_up_run, ran


def trace_of(run, folder):
    write_trace(run, folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    names = {
        (each["name"], each["pid"], each["name"] == "thread_name" and each["tid"]): each["args"].get("name")
        for each in events
        if each["ph"] == "M"
    }  # fmt: skip
    for each in events:
        each["node"] = names["process_name", each["pid"], False]
        each["lane"] = names.get(("thread_name", each["pid"], each.get("tid")))
    return events


def test_a_gang_takes_free_lanes_on_each_of_its_nodes(tmp_path):
    def on(nodes):
        return {"properties": ((NODE, nodes),)}

    attempts = [
        ran("busy", 1, 9, "gw2", **on("a")),
        ran("before", 1, 1, "gw10", **on("a")),
        ran("gang\udc80", 3, 2.5, "gw0", "failed", ranks=4, **on("a, b")),
        ran("after", 6, 1, "gw11", **on("b")),
    ]
    events = trace_of(made_up_run(attempts, collection=1), tmp_path)
    slices = [e for e in events if e["ph"] == "X"]
    gang = [(e["node"], e["lane"], e["ts"], e["dur"]) for e in slices if e["name"] == r"gang\udc80"]
    places = [("a", "gw0"), ("a", "gw10"), ("b", "gw11"), ("b", "ranks")]
    assert gang == [(*place, 3_000_000, 2_500_000) for place in places]
    assert (slices[0]["name"], slices[0]["ts"], slices[0]["dur"]) == (
        "imports and collection",
        0,
        10**6,
    )


def test_slices_of_a_lane_never_overlap(tmp_path):
    events = trace_of(made_up_run([ran("a", 0, 1.01), ran("b", 1, 1)]), tmp_path)
    slices = [(e["ts"], e["dur"]) for e in events if e["ph"] == "X" and e["lane"] == "gw0"]
    assert slices == [(0, 10**6), (10**6, 10**6)]


def test_memory_and_slots_are_counters(tmp_path):
    load = UsagePeriod("", EPOCH + 1, EPOCH + 3, 3, {}, (5, 9), {"GPU 0": (7, 8)})
    events = trace_of(made_up_run([], usage=[load]), tmp_path)
    assert {e["name"]: (e["ts"], e["args"]) for e in events if e["ph"] == "C"} == {
        "RAM": (10**6, {"bytes": 5}),
        "GPU 0": (10**6, {"bytes": 7}),
        "slots": (10**6, {"busy": 1.5}),
    }

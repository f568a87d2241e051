"""Says which tests also run on the oldest and the newest Python and pytest.

Run as a script, it lists their files, since others need packages that those runs lack.
"""

# These depend most on pytest's private parts and on the interpreter.
_PLACES = (
    "affected/test_calls.py", "affected/test_outline.py", "children/test_same_as_cold.py",
    "ranks/test_gangs.py::test_every_way_to_mark_a_test", "runner/test_conformance.py",
    "runner/test_other_plugins.py", "runner/test_own_threads.py", "runner/test_pytest_features.py",
    "runner/test_start_modes.py", "selection/test_under_controller.py", "test_forked_runs.py",
)  # fmt: skip
_ON_NEWEST = "affected/test_changes.py"  # From 3.12 on, calls are watched in another way.
# These only check decisions of muster's own, which no version of Python or pytest can change.
_SAME_EVERYWHERE = (
    "-file]", "a_bad_value", "one_test_gets_one_worker", "cuda", "a_hard_exit", "a_sticky_error",
    "shards_of_two_stages", "whatever_the_history_says",
)  # fmt: skip


def marker_for(item):
    place = item.nodeid.removeprefix("tests/")
    if place.startswith(_ON_NEWEST):
        return "core_on_newest"
    if not place.startswith(_PLACES) or any(map(item.name.count, _SAME_EVERYWHERE)):
        return None
    # `spawn` takes the longest and adds the least, and only newer Pythons treat `fork` differently.
    mode = item.callspec.params.get("start", "preload") if hasattr(item, "callspec") else "preload"
    return {"preload": "core", "fork": "core_on_newest"}.get(mode)


if __name__ == "__main__":
    print(*(f"tests/{place}" for place in (*_PLACES, _ON_NEWEST)), sep="\n")

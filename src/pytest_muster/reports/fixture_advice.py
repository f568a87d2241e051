"""Names the fixtures that took a run's time, and says what to change about the slowest."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_muster.history.records import Run
from pytest_muster.reports.breakdown import parts_of
from pytest_muster.util.text import file_of, format_duration, name_fixture, one_line

_FIXTURES_NAMED = 3
_WORTH_NAMING = 0.1  # as a share of the slowest one's time
_MOSTLY = 0.5


@dataclass
class _Cost:
    """All the slow steps of the fixtures with one name and scope."""

    name: str
    scope: str
    setups: list[float] = field(default_factory=list)
    teardowns: list[float] = field(default_factory=list)
    places: set[str] = field(default_factory=set)  # the files or classes that needed it

    @property
    def seconds(self) -> float:
        return sum(self.setups) + sum(self.teardowns)

    @property
    def count(self) -> int:
        return max(len(self.setups), len(self.teardowns))

    def describe(self) -> str:
        steps = ("set up", self.setups), ("tear down", self.teardowns)
        times = " and ".join(f"{format_duration(sum(s))} to {verb}" for verb, s in steps if s)
        turns = f" in all, and was built {self.count} times" if self.count > 1 else ""
        return f"The {self.scope} fixture {self.name} took {times}{turns}."


def write(run: Run, slots: int) -> tuple[str, str, bool]:
    """Return a fact, a change, and whether the tests that paid for the fixtures should be named."""
    costs = _costs(run)
    named = sum(cost.seconds for cost in costs)
    if not costs or named < _MOSTLY * sum(parts_of(each).fixtures for each in run.attempts):
        return (
            "This much of the tests' time went to setting them up.",
            "`pytest --durations=10 --setup-show` shows what each test sets up. Make that quicker,"
            " or give costly fixtures a wider scope.",
            True,
        )
    slowest = costs[0]
    shown = [each for each in costs if each.seconds >= _WORTH_NAMING * slowest.seconds]
    fact = " ".join(cost.describe() for cost in shown[:_FIXTURES_NAMED])
    return fact, _change(slowest, slots), slowest.scope == "function"


def _change(cost: _Cost, slots: int) -> str:
    step = "teardown" if sum(cost.teardowns) > sum(cost.setups) else "setup"
    is_method = "." in cost.name  # Its name, such as `TestModel.tearDownClass`, gives the step.
    subject = f"`{cost.name}`" if is_method else f"the {step} of `{cost.name}`"
    change = f"Make {subject} quicker."
    if cost.scope == "function" and cost.count > 1:
        return f"{change} If tests can share it, give it a wider scope."
    if cost.scope == "function":
        return change
    if cost.scope in ("session", "package") or len(cost.places) <= 1:
        return f"{change} Each worker that uses it pays for that, so more slots will not help."
    change += " If its files or classes can share it, give it a wider scope."
    files = {file_of(place) for place in cost.places}
    # With fewer files than slots, groups would only turn this time into idle slots.
    if cost.count > len(cost.places) and len(files) >= slots:
        change += " `--muster-group=file` keeps several workers from building it for one file."
    return change


def _costs(run: Run) -> list[_Cost]:
    costs: dict[tuple[str, str], _Cost] = {}
    steps = [(step, attempt.test) for attempt in run.attempts for step in attempt.fixtures]
    for step, test in [*steps, *((each.step, "") for each in run.teardowns)]:
        name = one_line(name_fixture(step.name, is_teardown=step.is_teardown))
        if (key := (name, step.scope)) not in costs:
            costs[key] = _Cost(*key)
        cost = costs[key]
        (cost.teardowns if step.is_teardown else cost.setups).append(step.seconds)
        if test:
            parents = test.partition("[")[0].split("::")[:-1]
            cost.places.add("::".join(parents if step.scope == "class" else parents[:1]))
    return sorted(costs.values(), key=lambda cost: -cost.seconds)

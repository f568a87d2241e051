"""Says what limited a run, and what to change. Text between backticks is code."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pytest_muster.history.records import PYTESTS_OWN_TIME, USAGE_FLUSH_EVERY, Attempt, Run
from pytest_muster.history.summary import why_no_verdict
from pytest_muster.reports import child_advice, fixture_advice
from pytest_muster.reports.breakdown import (
    MUCH_LONGER,
    Use,
    last_to_end,
    long_gangs,
    parts_of,
    shares_of,
)
from pytest_muster.reports.timeline import Bar, Timeline
from pytest_muster.util.sizes import format_size
from pytest_muster.util.text import format_duration

_WORTH_ADVICE = 0.05  # as a share of the run
_LIMITING = 0.2  # If no loss has this share, the tests' own time sets the run's length.
_MOST_ADVICE = 4
_TESTS_NAMED = 3
_LABELS: dict[Use, str] = {
    "start-up": "Start-up",
    "tests": "The tests' own time",
    "fixtures": "Fixtures",
    "children": "Processes that tests start",
    "gpu-memory": "GPU memory",
    "memory": "RAM",
    "lock": "Locks",
    "other-runs": "Other runs on this host",
    "between": "Time between tests",
    "idle": "Idle slots",
    "longest": "The longest test",
    "retries": "Retries",
    "unfinished": "Tests that did not end",
    "shutdown": "Shutdown",
    "unrecorded": "Not recorded",
}
# Each entry is a fact and a change that are the same for every run.
_FIXED_ADVICE = {
    "lock": (
        "Slots stood idle while tests waited for a lock.",
        "Give each worker its own copy of what the lock guards, by `worker_id`, or name"
        " narrower locks in `needs(locks=...)`.",
    ),
    "other-runs": (
        "Tests waited for slots, memory or locks that other runs on this host held.",
        "`muster top` shows who has them. Runs that are given different cores and GPUs wait only"
        " for each other's locks and RAM.",
    ),
    "between": (
        "Slots were taken by processes that were starting or ending, or by tests that take"
        " more than one for each rank.",
        "Use `--muster-isolate`, and `isolated`, `exclusive` and `cpus` in `needs`, only where"
        " a test must have them. Each crash costs a new process too.",
    ),
    "shutdown": (
        "The run went on after its last test had ended.",
        "Look at threads and exit handlers that keep a worker from exiting, and at hooks and"
        " plugins that run as the session ends.",
    ),
    "overhead": (
        "The tests are so quick that the work of pytest and its plugins between them counts.",
        "Switch off plugins that this suite does not use, with `-p no:NAME`, or check many"
        " values in one test.",
    ),
}


class Share(NamedTuple):
    use: Use
    label: str
    seconds: float


class Advice(NamedTuple):
    share: Share
    fact: str
    change: str
    tests: list[tuple[str, str]]  # those to look at, each with its figure


def advise(run: Run, timeline: Timeline) -> tuple[list[Share], list[Advice]]:
    """Return where the time went, and the advice. The first advice names the main limit."""
    seconds = shares_of(timeline, finished=run.finished)
    shares = [Share(use, label, seconds[use]) for use, label in _LABELS.items() if use in seconds]
    unfinished = timeline.last_segment.unfinished
    if not (timeline.bars or unfinished):
        return shares, []
    losses = [share for share in shares if share.use not in ("tests", "unrecorded", "unfinished")]
    losses.sort(key=lambda share: -share.seconds)
    chosen = [share for share in losses if share.seconds >= _WORTH_ADVICE * timeline.length]
    own = next((share for share in shares if share.use == "tests"), None)
    is_limited = chosen and chosen[0].seconds >= _LIMITING * timeline.length
    if own and not is_limited and own.seconds >= max(seconds.values()):
        chosen.insert(0, own)
    adviser, chosen = _Adviser(run, timeline), chosen[:_MOST_ADVICE]
    if unfinished:  # However brief its record, a hang is why the run did not end.
        share = Share("unfinished", _LABELS["unfinished"], seconds.get("unfinished", 0.0))
        at_most = share.seconds + (0 if run.ended else USAGE_FLUSH_EVERY)  # A kill loses that much.
        is_first = adviser.suspects_a_hang() or at_most >= max(seconds.values(), default=0)
        chosen = [share, *chosen] if is_first else [*chosen[: _MOST_ADVICE - 1], share]
    return shares, [Advice(share, *adviser.on(share)) for share in chosen[:_MOST_ADVICE]]


_Text = tuple[str, str, list[tuple[str, str]]]


class _Adviser:
    """Writes the advice on each use of time: a fact, a change and the tests concerned."""

    def __init__(self, run: Run, timeline: Timeline) -> None:
        self._run = run
        self._segments, self._last_segment = timeline.segments, timeline.last_segment
        self._attempts = [bar.attempt for bar in timeline.bars]

    def on(self, share: Share) -> _Text:
        for_each_test = share.seconds * self._last_segment.slots / max(1, len(self._attempts))
        if share.use in ("between", "idle") and for_each_test < PYTESTS_OWN_TIME:
            return *_FIXED_ADVICE["overhead"], []
        if share.use in _FIXED_ADVICE:
            return *_FIXED_ADVICE[share.use], []
        return {
            "tests": self._tests, "fixtures": self._fixtures, "start-up": self._start_up,
            "longest": self._longest, "gpu-memory": self._gpu_memory, "memory": self._memory,
            "idle": self._idle, "retries": self._retries, "children": self._children,
            "unfinished": self._unfinished,
        }[share.use]()  # fmt: skip

    def _most(
        self, measure: Callable[[Attempt], float], show: Callable[[float], str] = format_duration
    ) -> list[tuple[str, str]]:
        values: dict[str, float] = {}
        for attempt in self._attempts:
            if (value := measure(attempt)) > values.get(attempt.test, 0):
                values[attempt.test] = value
        tests = sorted(values, key=lambda test: -values[test])[:_TESTS_NAMED]
        return [(test, show(values[test])) for test in tests]

    def _tests(self) -> _Text:
        return (
            "Most of the time went to the tests themselves.",
            "Make the longest quicker, raise `--muster-workers` if cores are free, or share the"
            " tests among machines with `--muster-shard=K/N`.",
            self._most(lambda attempt: parts_of(attempt).own),
        )

    def _fixtures(self) -> _Text:
        fact, change, is_of_tests = fixture_advice.write(self._run, self._last_segment.slots)
        # The test that happens to pay for a wide fixture is not at fault.
        return fact, change, self._most(lambda a: parts_of(a).fixtures) if is_of_tests else []

    def _children(self) -> _Text:
        fact, change = child_advice.write(self._attempts)
        return fact, change, self._most(lambda attempt: parts_of(attempt).children)

    def suspects_a_hang(self) -> bool:
        longest = max(span.end - span.start for span in self._last_segment.unfinished.values())
        return longest >= MUCH_LONGER * max((each.duration for each in self._attempts), default=0)

    def _unfinished(self) -> _Text:
        spans = self._last_segment.unfinished
        first, ending = next(iter(spans)), why_no_verdict(self._run)
        count = "One test" if len(spans) == 1 else f"{len(spans)} tests"
        fact = f"{count} had not ended, and {ending}."
        if first.phase:
            fact += f" {'It' if len(spans) == 1 else 'The earliest'} was in its {first.phase}."
        if self._attempts:
            longest = max(attempt.duration for attempt in self._attempts)
            fact += f" The longest test that did end took {format_duration(longest)}."
        if self.suspects_a_hang():
            place = "a fixture of this test" if first.phase in ("setup", "teardown") else "it"
            change = (
                f"If {place} hangs, a shorter `--muster-timeout=SECONDS` fails the test with its"
                " stacks, and lets the run go on."
            )
        else:
            change = (
                "The record shows no hang. `--muster-resume` runs the tests that are left, and"
                " `--muster-timeout=SECONDS` fails any that does hang."
            )
        tests = []
        for each, span in list(spans.items())[:_TESTS_NAMED]:
            figure = format_duration(span.end - span.start)
            if not each.stopped:
                figure = f"over {figure}" if span.end - span.start > PYTESTS_OWN_TIME else "running"
            tests.append((each.test, figure))
        return fact, change, tests

    def _start_up(self) -> _Text:
        collection = sum(segment.collected - segment.start for segment in self._segments)
        workers = sum(segment.first_start - segment.collected for segment in self._segments)
        mode = self._run.settings.start_mode
        if collection >= workers:
            change = (
                "`muster doctor` shows where collection time goes. Import heavy libraries inside"
                " the tests that need them, or name fewer files. For reruns after an edit,"
                " `muster test` keeps the libraries imported."
            )
        elif mode == "fork":
            change = "Look at what runs as a worker starts, such as joining a process group."
        else:
            change = (
                f"Workers that start by `{mode}` load the suite for themselves. `muster doctor`"
                " names the libraries that they cannot have imported ahead."
            )
        return (
            f"Imports and collection took {format_duration(collection)}, and the first worker"
            f" needed another {format_duration(workers)}.",
            change,
            [],
        )

    def _longest(self) -> _Text:
        segment = next(each for each in reversed(self._segments) if each.bars)
        last, gangs = last_to_end(segment.bars), long_gangs(segment)
        if gangs and gangs[0].attempt.duration * MUCH_LONGER > last.attempt.duration:
            return self._long_gangs(gangs, last)
        length, late = last.end - last.start, last.start - segment.bars[0].start
        fact = "Slots stood idle at the end, with no test left to start."
        if sum(bar.attempt.ranks for bar in segment.bars) < segment.slots:
            fact = "There were more slots than tests."
        if last.attempt.cause == "timeout":
            change = "The last test ran until its timeout. Mend it, or shorten that limit."
        elif late > length / 10 and any(
            bar.start < last.start and bar.end - bar.start < length / 2 for bar in segment.bars
        ):
            fact += f" The test that ended last had waited {format_duration(late)} for its turn."
            change = (
                "Long tests start first once the history knows them, so keep `.muster/` between"
                " runs. A list or a group can also hold a test back."
            )
        else:
            change = "More slots will not help. Shorten this test, or split it with `parametrize`."
        return fact, change, _with_lengths([last] + [gang for gang in gangs if gang is not last])

    def _long_gangs(self, gangs: list[Bar], last: Bar) -> _Text:
        longest, slots = gangs[0], self._last_segment.slots
        if len(gangs) == 1:
            fact = f"One test with {longest.ranks} ranks ran for most of the tests' time."
            change = "More slots will not shorten it. Make this test quicker."
        else:
            fact = f"{len(gangs)} tests with several ranks ran for most of the tests' time."
            change = "Make these tests quicker."
            if sum(gang.ranks for gang in gangs) > slots:
                change += f" They do not fit side by side in {slots} slots, so more would help too."
        if longest.attempt.cause == "timeout":
            change = "The longest ran until its timeout. Mend it, or shorten that limit."
        is_long_too = last not in gangs and last.attempt.duration >= gangs[-1].attempt.duration
        return fact, change, _with_lengths([*gangs, last] if is_long_too else gangs)

    def _gpu_memory(self) -> _Text:
        fullest = _fullest([use for period in self._run.usage for use in period.gpus.values()])
        fact = "Slots stood idle while tests waited for GPU memory."
        change = "Make the largest tests smaller, or add GPUs. More slots will not help."
        if fullest and fullest[0] < fullest[1] / 2:
            change = (
                "Tests reserve far more than they use, and one of unknown size takes a whole GPU."
                " Lower `needs(gpu_memory=...)`, or leave it out and keep `.muster/` between runs,"
                " so that the sizes are learned."
            )
        if fullest:
            fact += " The fullest GPU reached {} of {}.".format(*map(format_size, fullest))
        return fact, change, self._most(lambda a: max(a.gpu_memory or [0]), format_size)

    def _memory(self) -> _Text:
        fullest = _fullest([period.memory for period in self._run.usage])
        fact = "Slots stood idle while tests waited for RAM."
        change = "Make the largest tests smaller, or raise `--muster-memory` if there is more."
        if fullest and fullest[0] < fullest[1] / 2:
            change = (
                "Tests reserve far more than they use. Lower `needs(memory=...)`, or leave it out"
                " and keep `.muster/` between runs, so that the sizes are learned."
            )
        if fullest:
            fact += " The run took at most {} of its {}.".format(*map(format_size, fullest))
        return fact, change, self._most(lambda attempt: attempt.memory or 0, format_size)

    def _idle(self) -> _Text:
        fact = "Slots stood idle although tests had yet to start."
        change = (
            "A group runs in one worker, so make groups smaller (`--muster-group`, `xdist_group`)."
            " A multi-rank or an exclusive test also waits until enough slots are free at once."
        )
        if not self._run.usage:
            fact += " The run has no readings to say why."
            change += " Tests may also have waited for memory, a lock or a new process."
        return fact, change, []

    def _retries(self) -> _Text:
        repeated = [attempt for attempt in self._attempts if not attempt.final]
        change = "Mend or waive the tests that fail, or lower `--muster-retries`."
        if 2 * sum(attempt.cause == "contention" for attempt in repeated) > len(repeated):
            change = (
                "Most had run out of memory beside other tests. Declare their sizes with"
                " `needs(gpu_memory=..., memory=...)`, or keep `.muster/` so that they are learned."
            )
        slowest = self._most(lambda attempt: attempt.duration * (attempt.number > 1))
        return "Retries run at the end, one at a time.", change, slowest


def _with_lengths(bars: list[Bar]) -> list[tuple[str, str]]:
    return [(bar.attempt.test, format_duration(bar.end - bar.start)) for bar in bars[:_TESTS_NAMED]]


def _fullest(uses: list[tuple[int, int]]) -> tuple[int, int] | None:
    return max(uses, key=lambda use: use[0] / (use[1] or 1), default=None)

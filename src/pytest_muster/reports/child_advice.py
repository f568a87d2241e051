"""Says how the processes that tests waited for had started, and what would start them sooner."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from pytest_muster.history.records import IS_SUBPROCESS, NO_LIBRARY, WARMING_IS_OFF, Attempt
from pytest_muster.reports.breakdown import parts_of
from pytest_muster.util.text import format_duration, one_line

_KINDS_NAMED = 3
_MOSTLY = 0.5
_WARM = "started warm"
_FORKED = "forked from the test"
_PROGRAM = "ran a program other than Python"
_FEWER = "Start fewer of them, share them through a fixture, or give them less to do."
_AHEAD = "forks them from a process that has already imported their libraries."


def write(attempts: Sequence[Attempt]) -> tuple[str, str]:
    """Return a fact and a change. The change suits the kind of process that took most time."""
    counts: Counter[str] = Counter()
    times: dict[str, float] = defaultdict(float)
    waited = loading = 0.0
    for attempt in attempts:
        if children := attempt.children:
            seconds = parts_of(attempt).children
            waited, loading = waited + seconds, loading + min(children.loading, seconds)
            kinds = Counter({_cold(reason): count for reason, count in children.cold})
            kinds.update({_WARM: children.warm, _FORKED: children.forks})
            kinds[_PROGRAM] = children.programs
            counts += kinds
            for kind, count in (+kinds).items():
                times[kind] += seconds * count / kinds.total()
    ranked = sorted(times, key=lambda kind: -times[kind])
    fact = f"Tests waited {format_duration(waited)} for their own processes to start, work and end."
    if not ranked:
        fact += " Those were too brief to be examined, and none started warm."
        return fact, f"{_FEWER} If they run Python, `--muster-warm-children=all` {_AHEAD}"
    seen = "; ".join(f"{counts[kind]} {kind}" for kind in ranked[:_KINDS_NAMED])
    fact += f" Of those that were seen, {seen}."
    if loading > _MOSTLY * waited:
        fact += f" Importing their libraries ahead took {format_duration(loading)} of that."
        return fact, (
            "Only the first tests in each worker wait for those imports, so they matter less in a"
            " longer run. Have the children import less, or start fewer at once."
        )
    return fact, _change(ranked[0])


def _cold(reason: str) -> str:
    return f"started cold, because {one_line(reason)}"


def _change(kind: str) -> str:
    if kind in (_cold(IS_SUBPROCESS), _cold(WARMING_IS_OFF)):
        return f"If their imports are slow, `--muster-warm-children=all` {_AHEAD}"
    if kind in (_WARM, _cold(NO_LIBRARY)):
        return f"What is left is their work, and their imports of your own code. {_FEWER}"
    if kind in (_FORKED, _PROGRAM):
        return f"muster cannot start these any sooner. {_FEWER}"
    return f"A cold process imports everything anew. Remove that reason if you can. {_FEWER}"

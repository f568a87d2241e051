"""Chooses the recorded run to resume, and checks that it can be resumed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pytest_muster.history.origin import git_commit, state_of
from pytest_muster.history.records import CASE, EXCUSED, JOB, Run
from pytest_muster.util.text import first_few

NEEDS_HISTORY = "--muster-resume needs the history, which is off"


def choose(
    newest_first: Iterable[Run], tests: Sequence[str], prefix: str, properties: Mapping[str, str]
) -> Run | None:
    """Return the last run of these tests if it can be resumed, or else the last run if that can.

    A run of other tests is returned so that the caller can say why it is refused. Runs of other
    stages, cases, jobs and shards may share the history, and are ignored.
    """
    last, selected = None, set(tests)
    for run in newest_first:
        if run.settings.prefix != prefix or _is_another(run.settings.properties, properties):
            continue
        last = last or run
        if set(run.tests) == selected:
            if run.settings.properties.get(EXCUSED) != properties.get(EXCUSED):
                return None  # Its waived results would take the place of real verdicts.
            last = run if _is_resumable(run) else last
            break
    return last if last and _is_resumable(last) else None


def _is_another(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    if any(one.get(name) != other.get(name) for name in (CASE, JOB)):
        return True
    # A split into another number of shards is a changed selection, not another shard.
    a, b = (properties.get("muster.shard", "/").split("/") for properties in (one, other))
    return a != b and a[1] == b[1]


def _is_resumable(run: Run) -> bool:
    """A job's finished cases can be resumed too, since the job's report needs their verdicts."""
    return state_of(run) == "unfinished" or (run.finished and JOB in run.settings.properties)


def why_not_resumable(run: Run, tests: Sequence[str], root: Path) -> str | None:
    """Say why `run` cannot be finished with `tests`, in any order, or return None."""
    return what_changed(f"run {run.id}", run.commit, run.tests, tests, root)


def what_changed(
    since: str, old_commit: str | None, old_names: Sequence[str], names: Sequence[str], root: Path
) -> str | None:
    commit = git_commit(root)
    if commit != old_commit:
        before, now = (name[:12] if name else "no commit" for name in (old_commit, commit))
        return f"the commit has changed since {since}, from {before} to {now}"
    recorded, selected = set(old_names), set(names)
    differences = {"new": selected - recorded, "gone": recorded - selected}
    changes = [
        f"{len(some)} {word} ({first_few(sorted(some))})"
        for word, some in differences.items()
        if some
    ]
    if changes:
        return f"the selection has changed since {since}: {'; '.join(changes)}"
    return None

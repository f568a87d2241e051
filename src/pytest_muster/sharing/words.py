"""Names runs and resources for people."""

from __future__ import annotations

import pwd
from collections.abc import Iterable

from pytest_muster.scheduling.claims import HOST, WHOLE_HOST, Resource, RunBudget, Want
from pytest_muster.sharing.entries import RunEntry
from pytest_muster.util.sizes import format_size
from pytest_muster.util.text import counted, first_few, one_line


def user_of(entry: RunEntry) -> str:
    try:
        return pwd.getpwuid(entry.uid).pw_name
    except KeyError:
        return f"user {entry.uid}"


def name_run(entry: RunEntry) -> str:
    paused = ", paused" if entry.claim.is_paused else ""
    return one_line(f"run {entry.pid} ({user_of(entry)}, in {entry.checkout}{paused})")


def label_of(resource: Resource, entries: Iterable[RunEntry]) -> str:
    known = (entry.labels[resource.name] for entry in entries if resource.name in entry.labels)
    return next(known, resource.name)


def name_amount(resource: Resource, amount: int, label: str) -> str:
    names = {
        "slots": counted(amount, "slot"),
        "memory": f"{format_size(amount)} of RAM",
        "gpu-memory": f"{format_size(amount)} on {label}",
        "collectives": f"a turn at collectives on {label}",
        "lock": f"the lock {label}",
        "host": "the whole host" if amount >= WHOLE_HOST else "the end of an exclusive test",
    }
    return one_line(names[resource.kind])


def in_the_way(
    want: Want, budget: RunBudget, others: Iterable[RunEntry]
) -> tuple[list[RunEntry], bool]:
    """Returns the runs that keep a want waiting, and whether they hold it or only asked first."""
    lacking = want.lacking
    sharing = [entry for entry in others if budget.shares(entry.claim.budget, lacking.kind)]
    least = WHOLE_HOST if lacking == HOST and want.amounts.get(HOST) == 1 else 1
    holders = [entry for entry in sharing if entry.claim.holding(lacking) >= least]
    if want.is_stuck:
        holders = [entry for entry in holders if entry.claim.is_paused]
    if holders:
        return holders, True
    return [e for e in sharing if any(lacking in each.amounts for each in e.claim.wants)], False


def describe_wait(want: Want, own: RunEntry, others: Iterable[RunEntry]) -> str:
    """Returns text such as "the lock db, held by run 12 (ann, in /work)"."""
    lacking = want.lacking
    what = name_amount(lacking, want.amounts.get(lacking, 0), label_of(lacking, [own]))
    runs, are_holding = in_the_way(want, own.claim.budget, others)
    if not runs:
        return what
    return (
        f"{what}, {'held by' if are_holding else 'due first to'} {first_few(map(name_run, runs))}"
    )

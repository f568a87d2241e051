"""`muster top`: who holds and who waits for this host's slots, RAM, GPUs and locks."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_muster.cli.common import OK, CommandError, Parser, show, show_json, write_out
from pytest_muster.scheduling.claims import HOST, MEMORY, SLOTS, WHOLE_HOST, Resource, limit
from pytest_muster.sharing import words
from pytest_muster.sharing.entries import RunEntry
from pytest_muster.sharing.folder import SharedFolder
from pytest_muster.sharing.place import Place, parse_place
from pytest_muster.tools.watch.keyboard import Keyboard
from pytest_muster.util.clock import host_monotonic
from pytest_muster.util.sizes import format_size
from pytest_muster.util.text import one_line

_REDRAW_EVERY = 0.5
_ORDER = ("slots", "memory", "gpu-memory", "collectives", "lock", "host")
_FIGURES: dict[str, Callable[[int], str]] = {
    "slots": str,
    "memory": format_size,
    "gpu-memory": format_size,
}
_TITLES = {
    "slots": "slots", "memory": "RAM", "gpu-memory": "{}", "collectives": "collectives on {}",
    "lock": "lock {}", "host": "the whole host, for an exclusive test",
}  # fmt: skip


def main(arguments: list[str]) -> int:
    parser = Parser(prog="muster top", description=__doc__)
    parser.add_argument("--share", metavar="FOLDER", default="user", help="as in --muster-share")
    parser.add_argument("--json", action="store_true", help="print it once, as JSON")
    given = parser.parse_args(arguments)
    try:
        place = parse_place(given.share, Path.cwd())
    except ValueError as error:
        raise CommandError(f"--share: {error}") from None
    if place is None:
        raise CommandError("--share: runs that share nothing cannot be seen")
    folder = SharedFolder(place)
    if given.json:
        show_json(_survey(place, _read(folder)))
    elif sys.stdout.isatty():
        _follow(folder)
    else:
        show(_describe(place, _read(folder)))
    return OK


def _read(folder: SharedFolder) -> list[RunEntry]:
    if not os.path.lexists(folder.place.path):
        return []
    try:
        with folder.locked(1.0):
            return sorted(folder.read().values(), key=lambda entry: entry.pid)
    except OSError as error:
        raise CommandError(f"cannot use {folder.place.path}: {error.strerror}") from None


def _follow(folder: SharedFolder) -> None:
    keyboard = Keyboard()
    write_out(b"\x1b[?1049h")  # The alternate screen keeps what the terminal had shown.
    try:
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                columns, rows = shutil.get_terminal_size()
                lines = [*_describe(folder.place, _read(folder)), "", "q quits"]
                write_out(b"\x1b[H\x1b[J")
                show(one_line(line)[: columns or 80] for line in lines[: (rows or 24) - 1])
                if keyboard.read(_REDRAW_EVERY) == "q":
                    break
    finally:
        keyboard.release()
        write_out(b"\x1b[?1049l")


def _survey(place: Place, entries: Sequence[RunEntry]) -> dict[str, Any]:
    """A holder's or a waiter's `run` is a place in `runs`, as containers repeat process ids."""
    runs = [
        {
            "pid": entry.pid, "user": words.user_of(entry), "checkout": entry.checkout,
            "paused": entry.claim.is_paused, "slots": entry.claim.budget.slots,
            "cores": sorted(entry.claim.budget.cores),
        }
        for entry in entries
    ]  # fmt: skip
    used = {SLOTS, MEMORY} if entries else set()
    for claim in (entry.claim for entry in entries):
        used |= {*claim.working, *(want.lacking for want in claim.wants)}
        used |= {Resource("gpu-memory", gpu) for gpu in claim.budget.gpus}
    found = (_about(resource, entries) for resource in used)
    resources = [each for each in found if each["kind"] != "host" or _is_contested(each)]
    resources.sort(key=lambda each: (_ORDER.index(each["kind"]), len(each["name"]), each["name"]))
    return {"folder": str(place.path), "runs": runs, "resources": resources}


def _is_contested(about: dict[str, Any]) -> bool:
    return bool(about["holders"] or about["waiters"])


def _about(resource: Resource, entries: Sequence[RunEntry]) -> dict[str, Any]:
    claims, holders, waiters = [entry.claim for entry in entries], [], []
    unit = WHOLE_HOST if resource == HOST else 1
    for run, claim in enumerate(claims):
        who = {"run": run, "pid": entries[run].pid}
        if amount := claim.holding(resource) // unit:
            holders.append(who | {"amount": amount, "idle": claim.idle.get(resource, 0)})
        for want in (want for want in claim.wants if want.lacking == resource):
            seconds = round(max(0, host_monotonic() - want.since), 1)
            amount = want.amounts.get(resource, 0) // unit
            waiters.append(who | {"amount": amount, "seconds": seconds})
    return {
        "kind": resource.kind,
        "name": words.label_of(resource, entries),
        "uuid": resource.name if resource.kind in ("gpu-memory", "collectives") else None,
        "limit": max(limit(claim, resource, claims) for claim in claims) // unit,
        "holders": holders,
        "waiters": waiters,
    }


def _describe(place: Place, entries: Sequence[RunEntry]) -> Iterator[str]:
    if not entries:
        yield f"no run shares {place.path}"
        return
    yield from map(words.name_run, entries)
    for about in _survey(place, entries)["resources"]:
        kind, held = about["kind"], sum(holder["amount"] for holder in about["holders"])
        figure = _FIGURES.get(kind)
        title = _TITLES[kind].format(about["name"])
        yield ""
        yield f"{title}: {figure(held)} of {figure(about['limit'])}" if figure else title
        for each in about["holders"]:
            idle = f", {format_size(each['idle'])} of it in idle workers" if each["idle"] else ""
            yield f"  run {each['pid']} holds {figure(each['amount']) if figure else 'it'}{idle}"
        for each in about["waiters"]:
            amount = f" for {figure(each['amount'])}" if figure else ""
            yield f"  run {each['pid']} has waited {each['seconds']:.0f} s{amount}"

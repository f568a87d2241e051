"""The history as files to commit: durations for sharding, and a table of parallel factors."""

from __future__ import annotations

import csv
import io
import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath

from pytest_muster.history.records import CASE, Run
from pytest_muster.history.store import profiles, runs
from pytest_muster.history.store.database import Database
from pytest_muster.util.text import file_of

# A case that uses no GPU memory could run any number of tests at once, and gets this factor.
LARGEST_FACTOR = 64


def durations_file(db: Database) -> bytes:
    durations = {test: round(p.duration, 3) for test, p in sorted(profiles.read(db, None).items())}
    return json.dumps({"version": 1, "durations": durations}, indent=1).encode() + b"\n"


def profile_file(db: Database) -> bytes:
    # All runs of a case count, because one may have been a shard without the largest test.
    cases: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    capacities: dict[str, int] = {}
    for run_id in reversed(runs.newest_ids(db)):
        run = runs.read(db, run_id, with_attempts=False)
        capacities.update(run.settings.gpus)
        for model in run.settings.gpus:
            cases[model][_case_name(run)].update(run.tests)
    rows = []
    for model, capacity in capacities.items():
        peaks = {test: profile.gpu_memory for test, profile in profiles.read(db, model).items()}
        for name, tests in cases[model].items():
            known = [max(peak, default=0) for t in tests if (peak := peaks.get(t)) is not None]
            if known:
                factor = max(1, min(capacity // max(*known, 1), LARGEST_FACTOR))
                note = f"largest {max(known) / 2**30:.2f} GiB of {capacity / 2**30:.2f} GiB"
                note += f" ({len(known)} of {len(tests)} tests measured)"
                rows.append((spreadsheet_text(name), spreadsheet_text(model), factor, note))
    return csv_bytes([("unittest_case_name", "gpu", "parallel_factor", "comment"), *sorted(rows)])


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    table = io.StringIO()
    csv.writer(table).writerows(rows)
    return table.getvalue().encode("utf-8", "backslashreplace")


def _case_name(run: Run) -> str:
    """Return the name from `muster run`, or else the arguments that name where its tests are."""
    settings = run.settings
    if name := settings.properties.get(CASE):
        return name
    files = {PurePath(settings.root, file) for file in {file_of(t) for t in run.tests}}
    places = {str(place) for file in files for place in (file, *file.parents)}
    paths = [
        shlex.quote(argument) if " " in argument else argument
        for argument in dict.fromkeys(settings.arguments)
        if argument and _place(argument, settings.directory) in places
    ]
    return " ".join(paths) or "."


def _place(argument: str, directory: str) -> str:
    return os.path.normpath(os.path.join(directory, file_of(argument)))


def spreadsheet_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from taking the cell for a formula."""
    cell = cell.replace("\0", r"\x00")  # The csv module of Python 3.10 refuses NUL.
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

"""`muster history`: what earlier runs measured."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import Any

from pytest_muster.cli.common import OK, Parser, show, show_json, table, tally, write_out, writing
from pytest_muster.cli.recorded import add_history_option, find_history, open_history
from pytest_muster.history import export
from pytest_muster.history.location import Location, files_of
from pytest_muster.history.store import profiles, runs, tables
from pytest_muster.history.store.database import Database
from pytest_muster.history.summary import describe
from pytest_muster.metrics import trends
from pytest_muster.util.outputs import DURATIONS, METRICS, PROFILE, write_output
from pytest_muster.util.sizes import format_size

Item = dict[str, Any]  # one row of a list, ready for JSON


def _slowest(db: Database, limit: int) -> list[Item]:
    known = sorted(profiles.read(db, None).items(), key=lambda item: (-item[1].duration, item[0]))
    return [
        {"test": test, "duration": profile.duration, "setup_duration": profile.setup_duration}
        for test, profile in known[:limit]
    ]


def _largest(db: Database, limit: int) -> list[Item]:
    """GPU memory sorts before RAM, because it is scarcer."""
    items: list[Item] = [
        {"test": test, "memory": profile.memory, "gpu_memory": profile.gpu_memory}
        for test, profile in profiles.read(db, None).items()
        if profile.memory is not None or profile.gpu_memory
    ]
    items.sort(key=lambda i: (-sum(i["gpu_memory"] or ()), -(i["memory"] or 0), i["test"]))
    return items[:limit]


def _flakiest(db: Database, limit: int) -> list[Item]:
    flakes = sorted(runs.count_flakes(db), key=lambda row: (-row[1], row[2], row[0]))
    return [{"test": test, "flaky": flaky, "runs": count} for test, flaky, count in flakes[:limit]]


def _recent_runs(db: Database, limit: int) -> list[Item]:
    return [
        describe(runs.read(db, run, with_attempts=False))
        | {"verdicts": runs.count_verdicts(db, run)}
        for run in runs.newest_ids(db)[:limit]
    ]


_LISTS = {"slowest": _slowest, "largest": _largest, "flakiest": _flakiest, "runs": _recent_runs}


def main(arguments: list[str]) -> int:
    parser = Parser(prog="muster history", description="Show what earlier runs measured.")
    choices = [*_LISTS, "metrics", "export"]
    parser.add_argument("what", nargs="?", choices=choices, help="default: the first three lists")
    add_history_option(parser)
    parser.add_argument("-n", type=int, default=10, help="how many to list (default: 10)")
    parser.add_argument("--json", action="store_true", help="print the lists as JSON")
    files = parser.add_argument_group("export", "With neither, durations go to standard output.")
    files.add_argument("--durations", metavar="FILE", type=Path, help="for --muster-durations")
    files.add_argument("--profile", metavar="FILE", type=Path, help="parallel factors, as CSV")
    group = parser.add_argument_group("metrics", "-n is the length of a trend. Exports hold all.")
    group.add_argument("--name", help="only the metric of this name")
    group.add_argument("--csv", metavar="FILE", nargs="?", const="-", help="default: print it")
    options = parser.parse_args(arguments)
    if options.what != "metrics" and (options.name or options.csv):
        parser.error("--name and --csv belong to `muster history metrics`")
    if options.json and options.csv == "-":
        parser.error("--json and --csv cannot both go to standard output")
    if options.n < 1:
        parser.error("-n must be at least 1")
    if options.durations and options.durations == options.profile:
        parser.error("--durations and --profile need a file each")
    if options.what == "export":
        return _export(find_history(options.history), options.durations, options.profile)
    if options.durations or options.profile:
        parser.error("--durations and --profile belong to `muster history export`")
    if options.what == "metrics":
        return _metrics(find_history(options.history), options)
    names = [options.what] if options.what else ["slowest", "largest", "flakiest"]
    with open_history(find_history(options.history)) as db:
        found = {name: _LISTS[name](db, options.n) for name in names}
    if options.json:
        show_json(found)
    else:
        show([line for name, items in found.items() for line in _section(name, items)][:-1])
    return OK


def _metrics(history: Location, options: argparse.Namespace) -> int:
    with open_history(history) as db:
        recorded = tables.read_metrics(db, name=options.name)
    if options.csv == "-":
        write_out(trends.csv_file(recorded))
    elif options.csv:
        path = Path(options.csv)
        with writing(path, inputs=files_of(history)), write_output(path, METRICS) as file:
            file.write(trends.csv_file(recorded))
    if options.json:
        show_json({"metrics": [trends.as_item(each) for each in recorded]})
    elif not options.csv:
        rows = trends.trend_rows(recorded, options.n)
        show(table(trends.TREND_COLUMNS, rows) if rows else ["metrics: none"])
    return OK


def _export(history: Location, durations: Path | None, profile: Path | None) -> int:
    if not durations and not profile:
        with open_history(history) as db:
            data = export.durations_file(db)
        write_out(data)
    outputs = (durations, export.durations_file, DURATIONS), (profile, export.profile_file, PROFILE)
    for path, make, kind in outputs:
        if path:
            with open_history(history) as db:
                data = make(db)
            with writing(path, inputs=files_of(history)), write_output(path, kind) as file:
                file.write(data)
    return OK


def _section(name: str, items: list[Item]) -> list[str]:
    if not items:
        return [f"{name}: none", ""]
    rows = [_columns(name, item) for item in items]
    if name == "largest" and all(item["gpu_memory"] is None for item in items):
        for row in rows:
            del row["GPU"]
    lines = table(list(rows[0]), [list(row.values()) for row in rows])
    return [f"{name}:", *(f"  {line}" for line in lines), ""]


def _columns(name: str, item: Item) -> dict[str, object]:
    if name == "slowest":
        total, setup = f"{item['duration']:.3f}", f"{item['setup_duration']:.3f}"
        return {"seconds": total, "setup": setup, "test": item["test"]}
    if name == "largest":
        peaks = item["gpu_memory"]
        gpu = "?" if peaks is None else " + ".join(map(_size, peaks)) or "none"
        return {"GPU": gpu, "RAM": _size(item["memory"]), "test": item["test"]}
    if name == "flakiest":
        return {"flaky runs": f"{item['flaky']} of {item['runs']}", "test": item["test"]}
    return {
        "run": item["id"],
        "started": item["started"],
        "state": item["state"],
        "commit": (item["commit"] or "-")[:8],
        "tests": item["tests"],
        "verdicts": tally(item["verdicts"]),
        "arguments": shlex.join(item["arguments"]),
    }


def _size(size: int | None) -> str:
    return "?" if size is None else format_size(size)

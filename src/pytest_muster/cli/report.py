"""`muster report`: the results of a recorded run, even one that was killed."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from xml.etree.ElementTree import Element

from pytest_muster.cli.common import OK, CommandError, Parser, show, show_json, tally, writing
from pytest_muster.cli.recorded import add_history_option, find_history, open_history
from pytest_muster.history.location import Location, files_of
from pytest_muster.history.records import Metric, Run, segments_of
from pytest_muster.history.store import runs, tables
from pytest_muster.history.summary import describe
from pytest_muster.reports.junit.cases import verdict
from pytest_muster.reports.junit.recorded import cases_of, suite_of
from pytest_muster.reports.junit.suites import count_verdicts, write_report
from pytest_muster.reports.page.document import write_page
from pytest_muster.reports.timeline import timeline_of
from pytest_muster.reports.trace import write_trace


def main(arguments: list[str]) -> int:
    parser = Parser(prog="muster report", description="Report a recorded run, finished or not.")
    parser.add_argument("--run", metavar="ID", type=int, help="default: the last")
    add_history_option(parser)
    parser.add_argument("--junitxml", metavar="FILE", type=Path, help="write a JUnit report")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write the report page")
    parser.add_argument("--trace", metavar="FILE", type=Path, help="write a timeline for Perfetto")
    parser.add_argument("--json", action="store_true", help="print every test's verdict as JSON")
    options = parser.parse_args(arguments)
    history = find_history(options.history)
    run = _read_run(history, options.run)
    cases = cases_of(run)
    suite = suite_of(run, cases)
    outputs: list[tuple[Path | None, Callable[[Path], None]]] = [
        (options.junitxml, lambda path: write_report([suite], path)),
        (options.html, lambda path: write_page(run, _metrics_up_to(run, history), path)),
        (options.trace, lambda path: write_trace(run, path)),
    ]
    paths = [os.path.realpath(path) for path, _ in outputs if path]
    if len(set(paths)) < len(paths):
        raise CommandError("each report needs a file of its own")
    for path, write in outputs:
        if path:
            with writing(path, inputs=files_of(history)):
                write(path)
    about, counts = describe(run), count_verdicts([suite])
    results = [
        {"test": test, "verdict": verdict(case), "message": _message(case)}
        for test, case in cases.items()
    ]
    if options.json:
        show_json(about | {"verdicts": counts, "results": results})
    else:
        lines = [
            f"{item['verdict'].upper()} {item['test']} - {item['message']}".removesuffix(" - ")
            for item in results
            if item["verdict"] in ("failed", "error") and not paths
        ]
        lines += [f"wrote {path}" for path, _ in outputs if path]
        show([*lines, f"run {run.id} of {about['started']}, {about['state']}: {tally(counts)}"])
    return OK


def _read_run(history: Location, wanted: int | None) -> Run:
    with open_history(history) as db:
        ids = runs.newest_ids(db)
        if not ids:
            raise CommandError(f"the history {history} holds no run")
        if wanted is not None and wanted not in ids:
            raise CommandError(f"there is no run {wanted}; `muster history runs` lists those kept")
        if wanted:
            return runs.read(db, wanted)
        last = runs.read(db, ids[0])
        if not last.tests:
            # The run before those that failed to start may have been resumed since.
            known = (runs.read(db, each, with_attempts=False) for each in ids)
            earlier = next((run for run in known if run.tests), None)
            if earlier and segments_of(earlier)[-1].began > last.started:
                return runs.read(db, earlier.id)
        return last


def _metrics_up_to(run: Run, history: Location) -> list[Metric]:
    until = run.ended or timeline_of(run).last_moment
    with open_history(history) as db:
        return tables.metrics_for_trends(db, until)


def _message(case: Element) -> str:
    results = (child for child in case if child.tag in ("failure", "error", "skipped"))
    return next((child.get("message", "") for child in results), "")

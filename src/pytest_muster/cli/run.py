"""`muster run`: a CI job in one command."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from pytest_muster.cli.common import OK, CommandError, Parser, fail, show, show_json, tally, writing
from pytest_muster.config.ids import prefix
from pytest_muster.config.settings import Settings
from pytest_muster.history import location
from pytest_muster.history.arguments import arguments_to_show
from pytest_muster.history.records import JOB
from pytest_muster.reports.junit.suites import count_verdicts
from pytest_muster.reports.last_run import replace_reports
from pytest_muster.reports.page.plugin import page_path
from pytest_muster.selection.plugin import files_of
from pytest_muster.tools.ci.factors import ParallelFactors
from pytest_muster.tools.ci.idle_options import refuse_idle
from pytest_muster.tools.ci.job_state import JobState
from pytest_muster.tools.ci.outcomes import CaseOutcome, exit_code, was_cut_off
from pytest_muster.tools.ci.plan import RETRIES, TIMEOUT, CasePlan, JobPlanner, read_configuration
from pytest_muster.tools.ci.runner import JobRunner
from pytest_muster.util.files import FileError


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The job's own flags, and the arguments that every case gets."""
    parser = Parser(
        prog="muster run",
        usage="%(prog)s [--cases FILE] [OPTIONS] [PYTEST ARGS]",
        description=f"Run `pytest --muster` for each case, with {RETRIES} retry and a test timeout"
        f" of {TIMEOUT} s by default. Other arguments, and all after --, go to pytest.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--cases", metavar="FILE", type=Path, help="a line of pytest arguments for each run")
    add("-S", "--waives-file", metavar="FILE", action="append", default=[], help="waive tests")
    add("-P", "--test-prefix", metavar="TEXT", help="report each test as TEXT/<its id>")
    add("--test-list", metavar="FILE", action="append", default=[], help="run only these tests")
    add("--run-ray", action="store_true", help="run the tests that are marked ray")
    add("--output-dir", metavar="DIR", type=Path, help="for each case's report")
    add("--junitxml", "--junit-xml", metavar="FILE", type=Path, help="the whole job's report")
    add("--profile", metavar="CSV", type=Path, help="parallel factors by case and GPU")
    add("--max-factor", metavar="N", type=int, default=8, help="their cap (default: 8)")
    add("--dry-run", action="store_true", help="show the cases, and run nothing")
    add("--json", action="store_true", help="print the result as JSON, and the rest to stderr")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags, others = parser.parse_known_args(arguments[:end])
    if flags.max_factor < 1:
        parser.error("--max-factor must be at least 1")
    return flags, [
        *(f"--muster-waives={file}" for file in flags.waives_file),
        *(f"--muster-list={file}" for file in flags.test_list),
        *([f"--muster-prefix={flags.test_prefix}"] if flags.test_prefix else []),
        *others,
        *arguments[end + 1 :],
    ]


def main(arguments: list[str]) -> int:
    flags, common = _parse(arguments)
    if os.name != "posix":
        raise CommandError("muster run needs Linux, or another POSIX system")
    try:
        return _main(flags, common)
    except (FileError, pytest.UsageError) as error:
        raise CommandError(location.without_passwords(str(error))) from None


def _main(flags: argparse.Namespace, common: list[str]) -> int:
    def say(text: str) -> None:
        # The reports must still be written if the output is closed.
        with (
            contextlib.redirect_stdout(sys.stderr if flags.json else sys.stdout),
            contextlib.suppress(OSError),
        ):
            show([f"muster run: {text}"])

    refuse_idle(common)
    config = read_configuration(common)
    if not flags.dry_run:
        replace_reports(config, has_workers=True, junit=flags.junitxml)
    Settings.read(config)  # A bad option is then one error, and not one for each case.
    page_path(config)
    planner = JobPlanner(config, common)
    factors = ParallelFactors(flags.profile) if flags.profile else None
    cases = planner.cases(flags.cases)
    plans = [planner.plan(case, factors, flags.max_factor, flags.run_ray) for case in cases]
    for note in planner.notes:
        say(note)
    if not plans:
        return fail(
            f"{flags.cases} has no case for this machine", pytest.ExitCode.NO_TESTS_COLLECTED
        )
    if flags.dry_run:
        _show_plan(plans, flags.json)
        return OK

    configured = getattr(config.known_args_namespace, "xmlpath", None)  # addopts may set it.
    whole = flags.junitxml or (configured and Path(os.path.expandvars(configured)).expanduser())
    folder = _report_folder(flags.output_dir, config.rootpath, say)
    inputs = [flags.cases, flags.profile, *files_of(config, "waives"), *files_of(config, "list")]
    runner = JobRunner(
        folder, prefix(config), say, (sys.stderr if flags.json else sys.stdout).fileno()
    )
    with writing(whole or folder, inputs=filter(None, inputs)):
        job = flags.cases and JobState(config, flags.cases, [case.name for case in cases], say)
        outcomes = runner.run(plans, whole, {JOB: job.uid} if job else {})
    if job and not was_cut_off(outcomes, by_signal=bool(runner.signals)):
        job.finish()
    code = pytest.ExitCode.INTERRUPTED if runner.signals else exit_code(outcomes)
    _show_outcomes(plans, outcomes, folder, flags.json)
    return code


def _report_folder(given: Path | None, root: Path, say: Callable[[str], None]) -> Path:
    """Return a folder that can be written to. A read-only checkout still has its tests run."""
    folder = given or root / location.DEFAULT.with_name("reports")
    try:
        if not given:
            location.make_folder_for(folder)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        problem = f"cannot write to {folder}: {error.strerror}"
        # Reports of an earlier job would stay there, and be taken for this job's.
        if given or any(folder.glob("*.xml")):
            raise CommandError(f"{problem}; name another folder with --output-dir") from None
        folder = Path(tempfile.mkdtemp(prefix="reports-of-muster-"))
        say(f"{problem}, so the reports go to {folder}")
    return folder


def _show_plan(plans: Sequence[CasePlan], as_json: bool) -> None:
    described, lines = [], []
    for plan in plans:
        case, arguments = plan.case, arguments_to_show(plan.arguments)
        described.append(
            {"case": case.name, "arguments": arguments, "skipped": case.skip_reason}
            | {"time_limit": case.time_limit, "note": plan.note, "report": plan.report_name}
        )
        limit = case.time_limit and f"at most {case.time_limit:g} s"
        details = [shlex.join(["pytest", "--muster", *arguments]), limit, plan.note]
        shown = [f"skipped: {case.skip_reason}"] if case.skip_reason else filter(None, details)
        lines += [case.name, *(f"  {detail}" for detail in shown)]
    if as_json:
        show_json({"cases": described})
    else:
        show(lines)


def _show_outcomes(
    plans: Sequence[CasePlan], outcomes: Sequence[CaseOutcome], folder: Path, as_json: bool
) -> None:
    described, lines = [], [""]
    for plan, outcome in zip(plans, outcomes, strict=True):
        name, counts, report = plan.case.name, count_verdicts(outcome.suites), plan.report_name
        described.append(
            {"case": name, "exit_code": int(outcome.code), "verdicts": counts}
            | {"remark": outcome.remark, "report": str(folder / report)}
        )
        remark = f" ({outcome.remark})" if outcome.remark else ""
        lines.append(f"{'NOT OK' if outcome.code else 'OK':>8} {name}: {tally(counts)}{remark}")
    counts = count_verdicts(suite for outcome in outcomes for suite in outcome.suites)
    if as_json:
        show_json({"cases": described, "verdicts": counts})
    else:
        show([*lines, f"muster run: {tally(counts)}; the reports are in {folder}"])

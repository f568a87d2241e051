"""`muster imports`: what importing costs, and whether that is within its budget."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_muster.cli.common import FAILED, OK, CommandError, Parser, show, show_json
from pytest_muster.cli.recorded import (
    add_history_option,
    find_history,
    locate_history,
    open_history,
)
from pytest_muster.history.origin import git_commit
from pytest_muster.history.recorder import History
from pytest_muster.history.store import tables
from pytest_muster.tools.import_cost import budgets, measure, recorded
from pytest_muster.tools.import_cost.budgets import Budget
from pytest_muster.tools.import_cost.cost import ImportCost
from pytest_muster.tools.import_cost.recorded import Earlier
from pytest_muster.util.sizes import format_size


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    pyproject = budgets.find_pyproject(Path.cwd())
    root = pyproject.parent if pyproject else Path.cwd()
    try:
        targets = _targets(options, pyproject)
    except ValueError as error:
        raise CommandError(str(error)) from None
    history = History(locate_history(options.history, root), _warn)
    earlier = {} if options.against is None else _earlier(options, list(targets), root)
    items = []
    for statement, budget in targets.items():
        item: dict[str, Any]
        try:
            cost = measure.measure(statement, runs=options.runs, timeout=options.timeout)
        except ValueError as error:
            raise CommandError(f"--{error}") from None
        except measure.ImportFailedError as error:
            item = {"statement": statement, "ok": False, "error": str(error)}
            lines = str(error).splitlines()
        else:
            history.record_metrics(recorded.as_metrics(cost, root), root)
            history.flush(wait=True)
            item, lines = _judge(cost, budget, earlier.get(statement), options.against)
        items.append(item)
        if not options.json:
            show(lines)
    if options.json:
        show_json({"imports": items})
    return OK if all(item["ok"] for item in items) else FAILED


def _parser() -> Parser:
    parser = Parser(prog="muster imports", description="Measure imports in new interpreters.")
    add = parser.add_argument
    add("targets", nargs="*", metavar="MODULE_OR_STATEMENT", help="default: those in pyproject")
    add("--max-time", metavar="S", help="fail above this many seconds")
    add("--max-memory", metavar="SIZE", help="fail above this peak, such as 100MB")
    add("--forbid", metavar="MODULE", action="append", help="fail if it is loaded (repeatable)")
    add("--no-cuda", action="store_true", default=None, help="fail if CUDA is started")
    add("--against", metavar="REF", help="fail if it costs more than was recorded at this commit")
    add("--runs", metavar="N", type=int, default=measure.RUNS, help="default: %(default)s")
    add("--timeout", metavar="S", type=float, default=measure.TIMEOUT, help="default: %(default)g")
    add_history_option(parser)
    add("--json", action="store_true", help="print the results as JSON")
    return parser


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def _targets(options: argparse.Namespace, pyproject: Path | None) -> dict[str, Budget]:
    common, configured = budgets.read_budgets(pyproject) if pyproject else (Budget(), {})
    statements = [measure.as_statement(text) for text in options.targets] or list(configured)
    if not statements:
        raise ValueError(f"name a module or a statement, or add [{budgets.TABLE}.MODULE] tables")
    given = {key: getattr(options, key.replace("-", "_")) for key in budgets.PARSERS}
    limits = {key: value for key, value in given.items() if value is not None}
    return {each: configured.get(each, common).with_limits(limits, "--") for each in statements}


def _earlier(
    options: argparse.Namespace, statements: Sequence[str], root: Path
) -> dict[str, Earlier]:
    if (commit := git_commit(root, options.against)) is None:
        raise CommandError(f"--against: git knows no commit {options.against!r} in {root}")
    try:
        location = find_history(options.history)
    except CommandError as error:
        cause = str(error).partition(";")[0]
        raise CommandError(f"--against needs recorded figures: {cause}") from None
    with open_history(location) as db:
        figures = tables.read_metrics(db, commit=commit)
    found = {}
    for statement in statements:
        if (earlier := recorded.earlier_cost(statement, figures)) is None:
            raise CommandError(
                f"--against: {location} has no figures for `{statement}` at {commit[:12]} with"
                " this version of Python; run `muster imports` on a clean checkout of that commit"
            )
        found[statement] = earlier
    return found


def _judge(
    cost: ImportCost, budget: Budget, earlier: Earlier | None, ref: str
) -> tuple[dict[str, Any], list[str]]:
    """The result, for JSON and as text."""
    problems, lines = budget.breaches(cost), str(cost).splitlines()
    if earlier:
        problems += recorded.regressions(cost, earlier, ref)
        then = f"{earlier.seconds:.3f} s, {format_size(earlier.peak_memory_bytes)}"
        lines.append(f"  at {ref}: {then}{'' if earlier.same_host else ', on other hosts'}")
    if budget.no_cuda and not cost.has_cuda_driver:
        lines.append("  this machine has no CUDA driver, so nothing can start CUDA here")
    baseline = cost.baseline
    item = {
        "statement": cost.statement,
        "ok": not problems,
        "problems": problems,
        "seconds": cost.seconds,
        "peak_memory_bytes": cost.peak_memory_bytes,
        "samples": cost.samples,
        "baseline": {"seconds": baseline.seconds, "peak_memory_bytes": baseline.peak_memory_bytes},
        "against": earlier._asdict() if earlier else None,
        "slowest_chains": [{"chain": c, "seconds": s} for c, s in cost.slowest_chains()],
        "largest_chains": [{"chain": c, "memory_bytes": int(m)} for c, m in cost.largest_chains()],
        "has_cuda_driver": cost.has_cuda_driver,
        "cuda_chain": cost.cuda_chain,
        "modules": sorted(cost.modules),
    }
    return item, lines + [f"FAILED {cost.statement} {problem}" for problem in problems]

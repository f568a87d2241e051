"""`muster why`: whether a test fails alone, is flaky, or breaks after another test."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict

import pytest

from pytest_muster.cli.common import FAILED, OK, CommandError, Parser, show, show_json
from pytest_muster.cli.recorded import (
    add_history_option,
    find_history,
    locate_history,
    open_history,
)
from pytest_muster.compat.timeouts import parse_seconds
from pytest_muster.history.location import (
    DEFAULT,
    Location,
    Server,
    arguments_to_repeat,
    parse_location,
    without_passwords,
)
from pytest_muster.history.records import Run
from pytest_muster.tools.why import predecessors
from pytest_muster.tools.why.explain import Answer, PytestError, Question, ask
from pytest_muster.tools.why.search import Finding, SearchError

_MOST_RUNS = 10_000


def main(arguments: list[str]) -> int:
    parser = Parser(
        prog="muster why",
        usage="muster why TEST_ID [OPTIONS] [PYTEST ARGS]",
        description="Explain why a test fails, and give a command that reproduces it.",
        allow_abbrev=False,
    )
    parser.add_argument("test", metavar="TEST_ID")
    parser.add_argument("--runs", metavar="N", type=_runs, help="runs alone (default: 5 to 20)")
    text = "limit for each test (default: the suite's, else 60)"
    parser.add_argument("--timeout", metavar="SECONDS", type=_seconds, help=text)
    add_history_option(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options, for_pytest = parser.parse_known_args(arguments)
    # The history is found first, so that a wrong one is refused before the suite is collected.
    asked_for = options.history is not None
    history = (
        find_history(options.history) if asked_for and locate_history(options.history) else None
    )

    def last_run(config: pytest.Config, typed: str | None, test: str) -> Run | None:
        return _last_run_in(history, test) if asked_for else _suites_last_run(config, typed, test)

    question = Question(options.test, for_pytest, options.runs, options.timeout, last_run)
    try:
        answer = ask(question, _progress())
    except KeyboardInterrupt:
        return pytest.ExitCode.INTERRUPTED
    except (SearchError, pytest.UsageError) as error:
        if isinstance(error, PytestError):
            print(*map(without_passwords, error.lines), sep="\n", file=sys.stderr)
        raise CommandError(without_passwords(str(error))) from None
    if options.json:
        show_json(_as_json(answer))
    else:
        show(_as_text(answer))
    return OK if answer.finding.failures else FAILED


def _runs(text: str) -> int:
    if not (text.isdecimal() and len(text) < 6 and 1 <= int(text) <= _MOST_RUNS):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {_MOST_RUNS}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        return parse_seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _progress() -> Callable[[str], None]:
    if not sys.stderr.isatty():
        return lambda text: None
    # The descriptor is copied, because stderr goes to a file while pytest runs.
    terminal = open(os.dup(2), "w")  # noqa: SIM115
    return lambda text: print(f"{text} ...", file=terminal, flush=True)


def _last_run_in(history: Location | None, test: str) -> Run | None:
    if history is None:
        return None
    with open_history(history) as db:
        return predecessors.last_run_of(db, test)


def _suites_last_run(config: pytest.Config, typed: str | None, test: str) -> Run | None:
    """Look in the history that a run with these arguments would write. It may be missing."""
    try:
        found = parse_location(typed or config.getini("muster_history") or str(DEFAULT))
    except ValueError as error:
        raise CommandError(
            f"{'--muster-history' if typed else 'muster_history'}: {error}"
        ) from None
    if isinstance(found, Server):
        with contextlib.suppress(CommandError):
            return _last_run_in(found, test)
        found = config.rootpath / DEFAULT  # Runs that cannot reach the server record here.
    path = found and (config.invocation_params.dir if typed else config.rootpath) / found
    return _last_run_in(path, test) if path and path.is_file() else None


def _shown(arguments: Sequence[str]) -> str:
    return shlex.join(arguments_to_repeat(arguments))


def _command(finding: Finding) -> str | None:
    return _shown(["pytest", *finding.arguments]) if finding.arguments else None


def _as_json(answer: Answer) -> dict[str, object]:
    finding = asdict(answer.finding)
    del finding["arguments"]
    return {
        "test": answer.test,
        **finding,
        "command": _command(answer.finding),
        "left_out": answer.left_out,
        "trials": answer.trials,
        "not_forked_because": answer.not_forked_because,
    }


def _as_text(answer: Answer) -> list[str]:
    finding = answer.finding
    lines = [f"left out {test}: {cause}" for test, cause in answer.left_out.items()]
    if answer.not_forked_because:
        lines.append(f"used new interpreters, because {answer.not_forked_because}")
    lines += _verdict(answer.test, finding)
    if not finding.failures:
        if answer.recorded_arguments:
            lines.append(f"the recorded run's arguments: {_shown(answer.recorded_arguments)}")
        return lines
    lines.append(f"the failure: {finding.message}")
    if finding.confirmed or finding.verdict == "outside":
        lines.append("to reproduce:")
    elif finding.verdict == "flaky":
        lines.append("to reproduce, repeat:")
    else:
        lines.append("the nearest command, which did not fail when it was tried:")
    return [*lines, f"  {_command(finding)}"]


def _verdict(test: str, finding: Finding) -> list[str]:
    rate = f"{finding.failures} of {finding.runs} runs"
    match finding.verdict:
        case "alone":
            return [f"{test} fails alone ({rate})"]
        case "flaky":
            return [f"{test} is flaky: it failed {rate} ({finding.failures / finding.runs:.0%})"]
        case "polluted":
            order = f", in the order of {finding.order}" if finding.order else ""
            return [
                f"{test} passes alone, and fails ({rate}{order}) after:",
                *(f"  importing {file}" for file in finding.imported),
                *(f"  {earlier}" for earlier in finding.after),
            ]
        case "outside":
            return [
                f"{test} passed alone until the earlier tests ran, and now fails alone ({rate})",
                "one of them changes something outside its process, such as a file",
            ]
        case "skipped":
            return [f"{test} does not fail here: it is skipped ({finding.message})"]
        case _:
            return [f"{test} did not fail in {finding.runs} runs alone, or after the earlier tests"]

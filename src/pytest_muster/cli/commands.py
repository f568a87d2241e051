"""The list of the commands of `muster`, and the way to each."""

from __future__ import annotations

import argparse
import importlib
import traceback
from collections.abc import Sequence
from importlib.metadata import version

from pytest_muster.cli.common import CommandError, Parser, fail

# All but the first are modules here with `main(arguments) -> exit code`, imported when called.
COMMANDS = {
    "test": "run `pytest --muster` in a process that has the libraries imported",
    "server": "show or stop that process",
    "watch": "run `muster test` again after each save",
    "top": "show who holds and who waits for this host's slots, RAM, GPUs and locks",
    "doctor": "show what muster sees of this machine, and what slows this suite's start",
    "run": "run a CI job: a pytest run and a report for each case",
    "launch": "run a distributed script on several ranks, and leave no process behind",
    "merge": "merge JUnit reports, and check that no shard is missing",
    "compare": "list the tests whose verdicts differ between two JUnit reports",
    "why": "explain a failure: it fails alone, is flaky, or breaks after another test",
    "report": "report a recorded run, even one that was killed",
    "imports": "measure what imports cost, and check their budgets",
    "history": "list the slowest, largest and flakiest tests, or export what was measured",
}


def run_command(arguments: Sequence[str]) -> int:
    parser = Parser(
        prog="muster",
        description="Tools around `pytest --muster`.",
        epilog="\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"muster {version('pytest-muster')}")
    parser.add_argument("command", metavar="COMMAND", choices=COMMANDS)
    command = parser.parse_args(arguments[:1]).command
    module = importlib.import_module(f"pytest_muster.cli.{command}")
    try:
        return int(module.main(list(arguments[1:])))
    except CommandError as error:
        return fail(str(error))
    except RecursionError as error:
        # pytest reads the suite's TOML file itself, with a parser that recurses.
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if not any(str(each.f_globals.get("__name__")).startswith("toml") for each in frames):
            raise
        return fail("pytest's TOML configuration file is nested too deeply")

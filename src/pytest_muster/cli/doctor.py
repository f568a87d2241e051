"""`muster doctor`: what muster sees of the machine, and how a suite would start on it."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from dataclasses import asdict

import pytest

from pytest_muster.cli.common import OK, Parser, show, show_json
from pytest_muster.cli.hardware import check_hardware
from pytest_muster.history.location import arguments_to_repeat, without_passwords
from pytest_muster.tools.doctor.examine import LoadInterrupted, examine
from pytest_muster.tools.doctor.findings import (
    ChildSummary,
    Collection,
    Findings,
    MachineSummary,
    StartSummary,
)
from pytest_muster.tools.import_cost.cost import format_chain
from pytest_muster.util.sizes import format_size
from pytest_muster.util.text import counted

_MOST_SHOWN = 8
_CONSEQUENCES = {"fork": "fork is unsafe", "preload": "not preloaded", "workers": "no workers"}


def main(arguments: list[str]) -> int:
    parser = Parser(
        prog="muster doctor",
        usage="muster doctor [--json] [PYTEST ARGS | --hardware [CHECK ...]]",
        description="Show the machine, the suite's start mode and what collection takes.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    purpose = "instead, try what muster assumes on this machine's GPUs, in under five minutes"
    parser.add_argument("--hardware", action="store_true", help=purpose)
    options, for_pytest = parser.parse_known_args(arguments)
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    if options.hardware:
        return check_hardware(for_pytest, as_json=options.json)
    try:
        findings = examine(for_pytest)
    except KeyboardInterrupt as interrupt:
        if isinstance(interrupt, LoadInterrupted) and interrupt.stack:
            heading = "interrupted while the suite was loading, at:"
            print(heading, *interrupt.stack, sep="\n  ", file=sys.stderr)
        return pytest.ExitCode.INTERRUPTED
    for problem in findings.problems:
        problem.details = [_without_secrets(line, for_pytest) for line in problem.details]
    if options.json:
        show_json(asdict(findings))
    else:
        show(_as_text(findings))
    return findings.problems[0].exit_code if findings.problems else OK


def _without_secrets(line: str, arguments: list[str]) -> str:
    """pytest's errors repeat the arguments."""
    for given, shown in zip(arguments, arguments_to_repeat(arguments), strict=True):
        line = line.replace(given, shown) if given else line
    return without_passwords(line)


def _as_text(findings: Findings) -> Iterator[str]:
    yield from _machine(findings.machine, findings.backends_used)
    if findings.start:
        yield from ("", *_start(findings.start))
    if findings.children:
        yield from ("", *_children(findings.children))
    if findings.collection:
        yield from ("", *_collection(findings.collection))
    for problem in findings.problems[:_MOST_SHOWN]:
        yield from ("", f"problem: {problem.message}", *(f"  {line}" for line in problem.details))
    yield from _rest(len(findings.problems), "problems")


def _rest(count: int, things: str) -> list[str]:
    hidden = count - _MOST_SHOWN
    return [f"  and {hidden} more {things}; --json has all"] if hidden > 0 else []


def _machine(machine: MachineSummary, backends_used: list[str]) -> Iterator[str]:
    slots = f" for {counted(machine.slots, 'slot')}" if machine.slots else ""
    total, budget = map(format_size, (machine.memory_bytes, machine.memory_budget_bytes))
    yield f"machine: {counted(machine.cores, 'core')}{slots}; {total} of RAM, {budget} to use"
    for gpu in machine.gpus:
        sizes = f"{format_size(gpu.free)} free of {format_size(gpu.total)}"
        sharing = ", one process at a time" if gpu.exclusive else ""
        yield f"  GPU {gpu.index}: {gpu.model}, {sizes}{sharing}"
    if not machine.gpus:
        yield "  the GPU driver does not work" if machine.gpu_error else "  no GPU is visible"
    names = [name for name, missing in machine.backends.items() if not missing]
    yield f"  back ends: {', '.join(name for name in names if name != 'nccl' or machine.gpus)}"
    yield from (f"  {missing}" for name in backends_used if (missing := machine.backends.get(name)))


def _start(start: StartSummary) -> Iterator[str]:
    if start.workers is None:
        reason = "" if start.obstacles else ", because of -n0"
        yield f"start: tests run in the pytest process{reason}"
    else:
        asked = " as asked" if start.asked == start.workers else ""
        yield f"start: workers start by {start.workers}{asked}"
    if start.on_cluster:
        yield "  on a Ray cluster, which was not contacted: the machine above is this one"
    if start.libraries:
        yield f"  imported once for all: {', '.join(start.libraries)}"
    for each in start.obstacles[:_MOST_SHOWN]:
        whom = " for ranks" if each.only_for_ranks else ""
        yield f"  {_CONSEQUENCES[each.rules_out]}{whom}: {each.place} {each.deed}"
        yield f"    fix: {each.fix}"
    yield from _rest(len(start.obstacles), "libraries")


def _children(children: ChildSummary) -> Iterator[str]:
    whose = "Python processes" if children.mode == "all" else "multiprocessing's processes"
    if children.mode == "off":
        yield "children: the processes that tests start are new interpreters"
    elif children.libraries:
        yield f"children: {whose} start warm, with {', '.join(children.libraries)} imported"
    else:
        yield f"children: no library is known that could be imported ahead for {whose}"
    yield from (f"  {line}" for line in children.cold)
    yield from (f"  always cold: {test}" for test in children.cold_tests[:_MOST_SHOWN])
    yield from _rest(len(children.cold_tests), "tests")


def _collection(collection: Collection) -> Iterator[str]:
    yield f"collection: {counted(collection.tests, 'test')} in {collection.seconds:.2f} s"
    parts = [part for part in collection.parts if part.seconds >= collection.seconds / 100]
    yield from (f"{part.seconds:8.2f} s  {part.name}" for part in parts[:_MOST_SHOWN])
    if others := collection.parts[len(parts[:_MOST_SHOWN]) :]:
        yield f"{sum(part.seconds for part in others):8.2f} s  {counted(len(others), 'other')}"
    if collection.imports:
        yield "  of which the slowest imports:"
    for each in collection.imports:
        chain = each.chain if len(each.chain) < 7 else [*each.chain[:3], "...", *each.chain[-2:]]
        yield f"{each.seconds:8.2f} s  {format_chain(tuple(chain))}"

"""`muster compare`: the tests whose verdicts differ between two JUnit reports."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import zip_longest
from pathlib import Path

from pytest_muster.cli.common import FAILED, OK, CommandError, Parser, show, show_json, table, tally
from pytest_muster.reports.junit.cases import VERDICTS, Verdict, verdict
from pytest_muster.reports.junit.reading import UnreadableError, read_report
from pytest_muster.reports.junit.suites import Key, Suite, count_verdicts, name_of


def main(arguments: list[str]) -> int:
    parser = Parser(prog="muster compare", description="List the tests whose verdicts differ.")
    parser.add_argument("a", metavar="A.xml", type=Path)
    parser.add_argument("b", metavar="B.xml", type=Path)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(arguments)
    try:
        a, b = read_report(options.a), read_report(options.b)
    except UnreadableError as error:
        raise CommandError(str(error)) from None
    found = _differences(a, b)
    counts = {"a": count_verdicts(a), "b": count_verdicts(b)}
    if options.json:
        show_json(counts | {"differences": found})
    else:
        rows = [(d["a"].replace("_", " "), d["b"].replace("_", " "), d["test"]) for d in found]
        lines = table(["A", "B", "test"], rows) if rows else []
        lines += [f"A: {tally(counts['a'])}", f"B: {tally(counts['b'])}"]
        show([*lines, f"verdicts that differ: {len(found) or 'none'}"])
    return FAILED if found else OK


def _differences(a: list[Suite], b: list[Suite]) -> list[dict[str, str]]:
    first, second = _verdicts(a), _verdicts(b)
    found = []
    for key in sorted(first.keys() | second.keys()):
        # Tests with one name cannot be told apart, so equal verdicts pair off first.
        only_a = sorted((first[key] - second[key]).elements(), key=VERDICTS.index)
        only_b = sorted((second[key] - first[key]).elements(), key=VERDICTS.index)
        for in_a, in_b in zip_longest(only_a, only_b, fillvalue="absent"):
            found.append({"test": name_of(key), "a": in_a, "b": in_b})
    return found


def _verdicts(suites: list[Suite]) -> dict[Key, Counter[Verdict]]:
    verdicts: dict[Key, Counter[Verdict]] = defaultdict(Counter)
    for suite in suites:
        for case in suite.cases:
            # An interrupted pytest leaves an empty case that stands for no test.
            if case.get("name") or verdict(case) != "passed":
                verdicts[suite.key(case)][verdict(case)] += 1
    return verdicts

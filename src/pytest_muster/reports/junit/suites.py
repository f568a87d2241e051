"""A report as a flat list of suites, and how it is written with fresh totals."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from pytest_muster.reports.junit.cases import VERDICTS, own_case, result, verdict, xml_text
from pytest_muster.util.outputs import JUNIT, write_output

Key = tuple[str, str]

# These totals of other runners would be stale after a merge.
_DROPPED = frozenset({"skips", "skip", "disabled", "assertions", "flakes", "passed", "failed"})


@dataclass(eq=False)
class Suite:
    attributes: dict[str, str]
    properties: list[tuple[str, str]] = field(default_factory=list)
    cases: list[Element] = field(default_factory=list)
    extras: list[Element] = field(default_factory=list)  # output, and what else it held
    source: str = ""  # the file that it was read from

    def is_empty(self) -> bool:
        return not (self.cases or self.properties or self.extras)

    def key(self, case: Element) -> Key:
        """Return what identifies the same test in another report."""
        return case.get("classname", self.attributes.get("name", "")), case.get("name", "")


def name_of(key: Key) -> str:
    return "::".join(filter(None, key)) or "(no name)"


def count_verdicts(suites: Iterable[Suite]) -> dict[str, int]:
    counts = Counter(verdict(case) for suite in suites for case in suite.cases)
    return {name: counts[name] for name in VERDICTS}


def write_report(suites: Sequence[Suite], path: Path) -> None:
    root = Element("testsuites", _totals(suites))
    root.extend([_element(suite) for suite in suites])
    with write_output(path, JUNIT) as stream:
        ElementTree(root).write(stream, encoding="utf-8", xml_declaration=True)


def write_error_report(
    path: Path, name: str, message: str, details: str = "", seconds: float = 0.0
) -> None:
    """Write a report for a pytest that died: one case, `name`, with an error."""
    case = own_case(name, result("error", message, details), seconds)
    write_report([Suite({"name": "pytest"}, cases=[case])], path)


def _element(suite: Suite) -> Element:
    kept = {name: xml_text(text) for name, text in suite.attributes.items() if name not in _DROPPED}
    element = Element("testsuite", {"name": ""} | kept | _totals([suite]))
    if suite.properties:
        properties = SubElement(element, "properties")
        for name, value in suite.properties:
            SubElement(properties, "property", name=xml_text(name), value=xml_text(value))
    element.extend([*suite.cases, *suite.extras])
    return element


def _totals(suites: Sequence[Suite]) -> dict[str, str]:
    counts = count_verdicts(suites)
    return {
        "tests": str(sum(counts.values())),
        "failures": str(counts["failed"]),
        "errors": str(counts["error"]),
        "skipped": str(counts["skipped"] + counts["xfailed"] + counts["not_run"]),
        "time": f"{sum(seconds_of(case) for suite in suites for case in suite.cases):.3f}",
    }


def seconds_of(case: Element) -> float:
    """A malformed time counts as zero, because it is no reason to lose a verdict."""
    text = case.get("time", "0")
    try:
        # Java runners write times in their locale: 1,234.5 or 0,25.
        seconds = float(text.replace(",", "" if "." in text else "."))
    except ValueError:
        return 0.0
    return seconds if math.isfinite(seconds) else 0.0

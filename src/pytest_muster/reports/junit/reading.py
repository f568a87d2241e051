"""Reads any runner's report, within limits."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from pytest_muster.reports.junit.cases import NOT_RUN, add_earlier, own_case, result, verdict
from pytest_muster.reports.junit.suites import Key, Suite, seconds_of

MAX_BYTES = 256 * 2**20
MAX_ELEMENTS = 1_000_000
MAX_DEPTH = 64

_SUITE_TAGS = ("testsuites", "testsuite")
# Other runners put these words in a case's `status` or `result` attribute. Each key is the tag
# and type of the element that means the same, and the worst comes first.
_STATUS_WORDS = {
    ("failure", ""): {"fail", "failed", "failure", "timeout", "timedout"},
    ("error", ""): {"error", "errored", "crashed", "panicked", "aborted", "interrupted"},
    ("skipped", NOT_RUN): {"cancelled", "canceled", "untested"},
    ("skipped", ""): {
        "skip", "skipped", "notrun", "disabled", "suppressed", "filtered", "ignored", "pending",
    },
}  # fmt: skip
_PASSING_WORDS = {"pass", "passed", "ok", "success", "successful", "succeeded", "run", "completed"}
_KNOWN_WORDS = _PASSING_WORDS.union(*_STATUS_WORDS.values())
_OTHER_TAGS = _KNOWN_WORDS - _PASSING_WORDS - {"failure", "error", "skipped"}
# CTest fails its run for these messages, yet writes them as skips.
_COULD_NOT_START = (
    "Unable to find executable",
    "Required Files Missing",
    "Fixture dependency failed",
    "Failed to change working directory",
    "Missing Configuration",
)


class UnreadableError(Exception):
    """The text names the file and the cause."""


def read_report(path: Path) -> list[Suite]:
    try:
        root = _parse(path)
    except OSError as error:
        raise UnreadableError(f"{path}: {error.strerror}") from None
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise UnreadableError(f"{path}:{error.lineno}: not valid XML: {cause}") from None
    except (ValueError, LookupError) as error:  # A limit was hit, or expat lacks the encoding.
        raise UnreadableError(f"{path}: {error}") from None
    if root.tag not in _SUITE_TAGS:
        raise UnreadableError(f"{path}: expected <testsuites> or <testsuite>, not <{root.tag}>")
    return _flatten(root, str(path))[0]


def _parse(path: Path) -> Element:
    # This uses expat directly, because ElementTree's parser reads on after a handler has raised.
    parser, builder = expat.ParserCreate(namespace_separator=" "), TreeBuilder()
    depth = elements = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, elements
        depth, elements = depth + 1, elements + 1
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if elements > MAX_ELEMENTS:
            raise ValueError(f"it has more than {MAX_ELEMENTS:,} elements")
        # Namespaces mean nothing to JUnit: tags lose theirs, and attributes with one go.
        plain = {name: text for name, text in attributes.items() if " " not in name}
        builder.start(tag.rpartition(" ")[2], plain)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.rpartition(" ")[2])

    def doctype(_name: str, system: str | None, _public: str | None, declares: int) -> None:
        if system or declares:
            raise ValueError("its DOCTYPE may declare entities, which are never expanded")

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = builder.data, doctype
    parser.Parse(_contents(path), True)
    return builder.close()


def _contents(path: Path) -> bytes:
    if path.stat().st_size <= MAX_BYTES:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # A pipe has no size until it is read.
        if len(data) <= MAX_BYTES:
            return data
    raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")


def _flatten(element: Element, source: str) -> tuple[list[Suite], int]:
    """Return the suites in `element`, and how many failures and errors they account for."""
    suite = Suite(element.attrib, source=source)
    nested = []
    for child in element:
        if child.tag in _SUITE_TAGS:
            nested.append(child)
        elif child.tag == "testcase":
            _add_result_for_status(child)
            suite.cases.append(child)
        elif child.tag == "properties":
            suite.properties += [(p.get("name", ""), p.get("value", p.text or "")) for p in child]
        elif child.tag in ("failure", "error"):
            # The suite itself failed. Totals count cases, so it needs one.
            suite.cases.append(Element("testcase", classname="", name=element.get("name", "")))
            suite.cases[-1].append(child)
        else:
            suite.extras.append(child)
    _join_teardown_errors(suite)
    _join_reruns(suite)
    inner = [_flatten(child, source) for child in nested]
    # Totals count each failed subtest, and include those of nested suites.
    found = sum(child.tag in ("failure", "error") for case in suite.cases for child in case)
    found += sum(count for _, count in inner)
    failures = max(_total(element, "failures"), _total(element, "failed"))
    declared = failures + _total(element, "errors")
    if declared > found:
        message = (
            f"the suite's totals give {declared} failed or in error, but its cases show {found}"
        )
        name = f"totals of {element.get('name') or Path(source).name}"
        suite.cases.append(
            own_case(name, result("failure" if failures > found else "error", message))
        )
    is_kept = not suite.is_empty() or (element.tag == "testsuite" and not nested)
    return [suite] * is_kept + [each for suites, _ in inner for each in suites], max(
        found, declared
    )


def _total(element: Element, name: str) -> int:
    number = re.match(r"\s*\+?(\d{1,18})", element.get(name, ""))
    return int(number[1]) if number else 0


def _add_result_for_status(case: Element) -> None:
    """Retries and most readers of JUnit look only at elements, so an attribute is not enough."""
    statuses = {name: text for name in ("status", "result") if (text := case.get(name, "").strip())}
    if not statuses:
        # Some runners name an element of their own after the verdict, such as <aborted/>.
        statuses = {f"<{each.tag}>": each.tag for each in case if each.tag in _OTHER_TAGS}
    if not statuses:
        return
    elements = [child for child in case if child.tag in ("failure", "error", "skipped")]
    for child in elements:
        if child.tag == "skipped" and child.get("message") in _COULD_NOT_START:
            child.set("type", NOT_RUN)
    if elements:
        return
    for (tag, kind), words in _STATUS_WORDS.items():
        for name, text in statuses.items():
            word = re.sub(r"[\s_-]", "", text.lower())
            # Nothing says that a test with an unknown status has passed.
            if word in words or (tag == "error" and word not in _KNOWN_WORDS):
                place = int(len(case) > 0 and case[0].tag == "properties")
                case.insert(place, result(tag, f"its {name} is {text}", kind=kind))
                return


def _join_teardown_errors(suite: Suite) -> None:
    """pytest writes a second case for a test that failed and then failed in teardown too."""
    failed: dict[Key, Element] = {}
    cases = []
    for case in suite.cases:
        error = case.find("error")
        if case.find("failure") is not None:
            failed[suite.key(case)] = case
        elif error is not None and error.get("message", "").startswith("failed on teardown"):
            first = failed.pop(suite.key(case), None)
            if first is not None:
                first.extend([child for child in case if child.tag != "properties"])
                first.set("time", f"{seconds_of(first) + seconds_of(case):.3f}")
                continue
        cases.append(case)
    suite.cases = cases


def _join_reruns(suite: Suite) -> None:
    """pytest-rerunfailures leaves a case without a result, like a pass, for each failed attempt.

    Other runners give real tests one name. The suite's total tells the two apart, because it
    leaves reruns out.
    """
    total = suite.attributes.get("tests", "")
    named = [case for case in suite.cases if case.get("name")]
    if not total.isdecimal() or float(total) >= len(named):
        return
    last = {suite.key(case): case for case in named}
    reruns = {c for c in named if c is not last[suite.key(c)] and verdict(c) == "passed"}
    if float(total) < len(named) - len(reruns):
        return
    suite.cases = [case for case in suite.cases if case not in reruns]
    for key, count in Counter(map(suite.key, reruns)).items():
        attempts = [result("rerunFailure", "it was rerun", kind="rerun") for _ in range(count)]
        add_earlier(last[key], attempts)

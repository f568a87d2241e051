"""Writes small JUnit reports, and reads their results."""

import xml.etree.ElementTree as ET

BODIES = {
    "pass": "",
    "fail": '<failure message="boom">trace</failure><system-out>said</system-out>',
    "error": '<error message="broke"/>',
    "skip": '<skipped type="pytest.skip" message="why"/>',
    "unrun": '<skipped type="muster.not-run" message="not run: killed"/>',
}


def cases(text):
    """Cases from words such as `a:fail`, or `a` for a pass."""
    words = (word.partition(":") for word in text.split())
    return "".join(
        f'<testcase classname="m" name="{name}" time="1">{BODIES[kind or "pass"]}</testcase>'
        for name, _, kind in words
    )


def report(text, properties=None):
    listed = "".join(f'<property name="{k}" value="{v}"/>' for k, v in (properties or {}).items())
    return (
        f'<testsuites><testsuite name="pytest" tests="99">'
        f"<properties>{listed}</properties>{cases(text)}</testsuite></testsuites>"
    )


def shard(place, text, tests=2, run_tests=4, digest="d1"):
    sizes = {"muster.shard.tests": tests, "muster.run.tests": run_tests}
    return report(text, {"muster.shard": place, "muster.run.digest": digest} | sizes)


def children(path):
    """Each case's name, followed by the tags in it."""
    found = ET.parse(path).iter("testcase")
    return [" ".join([case.get("name", "?"), *(child.tag for child in case)]) for case in found]


def totals(path):
    root = ET.parse(path).getroot()
    names = ("tests", "failures", "errors", "skipped")
    whole = tuple(int(root.get(name)) for name in names)
    assert whole == tuple(sum(int(suite.get(name)) for suite in root) for name in names)
    return whole

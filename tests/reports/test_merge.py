import json
import os
import re
import xml.etree.ElementTree as ET

import pytest

from pytest_muster.reports.junit import reading
from pytest_muster.reports.junit.merge import merge_reports
from pytest_muster.reports.junit.suites import write_error_report
from pytest_muster.util.files import atomic_write
from support.junit import cases, children, report, shard, totals


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.xml"


@pytest.fixture
def merge(tmp_path, out):
    def merge(*texts, retry=False):
        files = [tmp_path / f"{n}.xml" for n in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return merge_reports(files, out, retry=retry)

    return merge


def test_any_runners_reports_get_fresh_totals(merge, out):
    nested = f"""<testsuites xmlns="urn:j" xmlns:x="urn:x">
        <testsuite name="outer"><error message="no start"/>
        <properties><property name="k">v</property></properties>
        <testsuite x:y="z">{cases("n:skip")}<testcase name="off" status="notrun"/></testsuite>
        </testsuite></testsuites>"""
    bare = '<testsuite><testcase time="1,000.5"/><testcase time="soon"/></testsuite>'
    merged = merge(report("a b:fail c:unrun"), nested, bare, "<testsuites/>")
    assert merged.problems == []
    assert (merged.counts["skipped"], merged.counts["not_run"]) == (2, 1)
    assert totals(out) == (8, 1, 1, 3)
    assert ET.parse(out).getroot().get("time") == "1004.500"
    assert ET.parse(out).find(".//property").attrib == {"name": "k", "value": "v"}


@pytest.mark.parametrize(
    ("attributes", "body", "verdict"),
    [
        ('status="failed"', "", "failed"),
        ('status="FAIL"', "<system-out/>", "failed"),
        ('status="run" result="timed out"', "", "failed"),
        ('status="error"', "", "error"),
        ('status="run" result="interrupted"', "", "error"),
        ('status="notrun" result="cancelled"', "", "not_run"),
        ('status="run" result="skipped"', "", "skipped"),
        ('status="notrun" result="suppressed"', "", "skipped"),
        ('status="broken"', "", "error"),
        ('status="run" result="2"', "", "error"),
        ('status="PASSED"', "", "passed"),
        ("", "<aborted/>", "error"),
        ('status="disabled"', "", "skipped"),
        ('status="run" result="completed"', "", "passed"),
        ('status="run" result="completed"', "<failure/>", "failed"),
        ('status="aborted"', "<skipped/>", "skipped"),
        ('status="notrun"', '<skipped message="SKIP_RETURN_CODE=1"/>', "skipped"),
        ('status="notrun"', '<skipped message="Unable to find executable"/>', "not_run"),
    ],
)
def test_a_verdict_in_an_attribute(merge, out, attributes, body, verdict):
    text = f'<testsuite><testcase name="t" {attributes}>{body}</testcase></testsuite>'
    assert merge(text).counts[verdict] == 1
    without_attributes = re.sub(r' (status|result)=".*?"', "", out.read_text())
    assert merge(without_attributes).counts[verdict] == 1


@pytest.mark.parametrize(
    ("text", "red"),
    [
        (f'<testsuite failures="1">{cases("a")}</testsuite>', 1),
        ('<testsuite tests="4" errors="2"/>', 1),
        (f'<testsuite failures="1" errors="1">{cases("a:fail")}</testsuite>', 2),
        (f'<testsuites errors="1"><testsuite errors="0">{cases("a")}</testsuite></testsuites>', 1),
        ('<testsuites failures="3"><testsuite failures="3"/></testsuites>', 1),
        (f'<testsuites errors="1"><testsuite>{cases("a:fail")}</testsuite></testsuites>', 1),
        (f'<testsuite failures="" errors="0">{cases("a")}</testsuite>', 0),
    ],
)
def test_failures_that_only_totals_give_are_kept_once(merge, out, text, red):
    merge(text)
    assert sum(totals(out)[1:3]) == red
    merge(out.read_bytes(), report("a"))
    assert sum(totals(out)[1:3]) == red


def test_a_failure_in_an_attribute_is_kept_as_an_earlier_attempt(merge, out):
    case = '<testsuite><testcase name="t" status="{}"/></testsuite>'
    merge(case.format("failed"), case.format("cancelled"), case.format("passed"), retry=True)
    assert children(out) == ["t flakyFailure"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_they_are_saved(merge, out, encoding):
    text = f'<?xml version="1.0" encoding="{encoding.removesuffix("-sig")}"?>\r\n{report("é")}\r\n'
    assert merge(text.encode(encoding)).problems == []
    assert children(out) == ["é"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "1.xml:1: not valid XML"),
        (report("x")[:-20], "not valid XML"),
        ("<html/>", "not <html>"),
        ('<?xml version="1.0" encoding="nope"?><testsuite/>', "unknown encoding"),
        ('<!DOCTYPE t [<!ENTITY e "x">]><testsuite name="&e;"/>', "never expanded"),
        ('<!DOCTYPE t SYSTEM "0.xml"><testsuite/>', "never expanded"),
        ("<testsuite>" * 65, "nested more than 64"),
        ("<testsuite>" + "<a/>" * 100, "more than 100 elements"),
        (" " * (2**20 + 1), "larger than 1 MiB"),
    ],
    ids=lambda text: text[:25],
)
def test_an_unreadable_file_is_named_and_the_rest_is_kept(merge, out, monkeypatch, text, cause):
    monkeypatch.setattr(reading, "MAX_ELEMENTS", 100)
    monkeypatch.setattr(reading, "MAX_BYTES", 2**20)
    (problem,) = merge(report("a"), text).problems
    assert cause in problem
    assert "1.xml" in problem
    assert children(out) == ["a"]


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        ("fail pass", "t flakyFailure"),
        ("error fail pass", "t flakyError flakyFailure"),
        ("error fail", "t failure rerunError system-out"),
        ("fail pass error", "t properties error rerunFailure"),
        ("fail skip", "t failure system-out"),
        ("fail unrun", "t failure system-out"),
        ("pass unrun", "t"),
        ("unrun pass", "t"),
        ("unrun unrun", "t skipped"),
    ],
)
def test_retries_in_one_merge_or_in_several(merge, out, attempts, expected):
    first, *later = (report(f"t:{kind}") for kind in attempts.split())
    merge(first, *later, retry=True)
    assert children(out) == [expected]
    merge(first)
    for text in later:
        merge(out.read_bytes(), text, retry=True)
    assert children(out) == [expected]


def test_a_superseded_failure_keeps_its_text(merge, out):
    merge(report("t:fail u:fail"), report("t"), retry=True)
    attempt = ET.parse(out).find(".//flakyFailure")
    assert [attempt.get("message"), *attempt.itertext()] == ["boom", "trace", "said"]
    assert totals(out) == (2, 1, 0, 0)


def test_a_retry_supersedes_one_namesake_and_no_nameless_case(merge, out):
    merge(report("t t:fail t:error :fail"), report("t :pass"), retry=True)
    assert children(out) == ["t", "t flakyFailure", "t error", " failure system-out", ""]


ONE, TWO = shard("1/2", "a b:fail"), shard("2/2", "c d")


@pytest.mark.parametrize(
    ("texts", "retry", "problem"),
    [
        ([TWO, ONE], False, None),
        ([ONE], False, "missing 1 of 2 shards: 2/2"),
        ([shard("1/999999999", "a b")], False, "6/999999999, ..."),
        ([ONE, TWO, ONE], False, "shard 1/2 overlaps itself"),
        ([ONE, TWO, ONE], True, None),
        ([ONE, shard("2/2", "b c")], False, "shard 2/2 overlaps shard 1/2: m::b"),
        ([ONE, shard("2/2", "b c")], True, "shard 2/2 overlaps shard 1/2: m::b"),
        ([ONE, TWO, shard("1/3", "a b")], False, "split both 2 and 3 ways"),
        ([ONE, shard("2/2", "c")], False, "lacks tests: 1 of 2"),
        ([ONE, shard("2/2", "c :pass")], False, "lacks tests: 1 of 2"),
        ([ONE, shard("2/2", "c d:unrun")], False, "lacks tests: 1 of 2"),
        ([ONE, shard("2/2", "c d:unrun"), report("d")], True, None),
        ([ONE, shard("2/2", "c"), shard("2/2", "d")], True, None),
        ([ONE, shard("2/2", "c", tests=1)], False, "given 3 tests, but it has 4"),
        ([ONE, TWO, shard("1/1", "b", 1, 1, "d2")], True, None),
        ([ONE, TWO, shard("1/2", "x y", digest="d2")], False, "run d2: missing"),
        ([shard("3/2", "a")], False, "not K/N"),
        ([shard("1/1", "a", tests="many")], False, "not a number"),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_shards_are_checked_and_checked_alike_when_merged_again(merge, out, texts, retry, problem):
    for problems in (merge(*texts, retry=retry).problems, merge(out.read_bytes()).problems):
        assert [problem in found for found in problems] == [True] * bool(problem)


def test_a_partial_merge_can_be_completed(merge, out):
    merge(ONE)
    assert merge(out.read_bytes(), TWO).problems == []


def test_the_report_for_a_pytest_that_died(out):
    write_error_report(out, 'ops -k "<a>"', "killed\0", "last words \udc80")
    assert (children(out), totals(out)) == (['ops -k "<a>" error'], (1, 0, 1, 0))
    assert ET.parse(out).find(".//error").text == "last words #xDC80"


def test_a_failed_write_keeps_the_old_file(out):
    out.write_text("old")
    with pytest.raises(TypeError), atomic_write(out) as file:
        file.writelines([b"half", None])
    assert (out.read_text(), os.listdir(out.parent)) == ("old", ["out.xml"])


def test_exit_codes(suite):
    suite.file("1.xml", ONE)
    suite.file("2.xml", TWO)
    whole = suite.muster("merge", "1.xml", "2.xml", "-o", "new/all.xml")
    assert (whole.returncode, whole.stdout) == (0, "new/all.xml: 1 failed, 3 passed\n")
    part = suite.muster("merge", "1.xml", "lost.xml", "-o", "all.xml", "--json")
    assert (part.returncode, len(json.loads(part.stdout)["problems"])) == (1, 2)
    assert totals(suite.root / "all.xml") == (2, 1, 0, 0)
    for output, cause in (("./1.xml", "also an input"), ("new", "cannot write")):
        refused = suite.muster("merge", "1.xml", "-o", output)
        assert (refused.returncode, cause in refused.stderr) == (4, True)
    assert (suite.root / "1.xml").read_text() == ONE


def test_what_pytest_itself_writes(suite, merge, out):
    suite.write(
        test_real="""
        import unittest

        @pytest.fixture
        def bad_teardown():
            yield
            raise OSError

        def test_twice(bad_teardown):
            assert False

        class TestParts(unittest.TestCase):
            def test_parts(self):
                for n in range(4):
                    with self.subTest(n=n):
                        assert n < 2
        """
    )
    suite.pytest()
    real = (suite.root / "junit.xml").read_bytes()
    merge(real)
    assert totals(out) == (2, 2, 0, 0)
    assert children(out)[0] == "test_twice failure error"
    retried = '<testsuite><testcase classname="test_real" name="test_twice"/></testsuite>'
    merge(real, retried, retry=True)
    assert children(out)[0] == "test_twice flakyFailure flakyError"
    assert totals(out) == (2, 1, 0, 0)


def test_the_attempts_of_rerunfailures_are_not_passes(suite, merge, out):
    suite.plugins = ["rerunfailures"]
    suite.write(
        test_reruns="""
        def test_flaky():
            assert not first_time("flaky")

        def test_broken():
            assert False
        """
    )
    suite.pytest("--reruns=2")
    merge((suite.root / "junit.xml").read_bytes())
    assert children(out) == [
        "test_flaky flakyFailure",
        "test_broken failure rerunFailure rerunFailure",
    ]
    assert totals(out) == (2, 1, 0, 0)

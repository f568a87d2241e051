import re

import pytest

from pytest_muster.reports.page.document import CaseList


def listed_after(path, job, case, result):
    CaseList(path, job, case).set_result(result, is_ok=True)
    return re.findall("<li><a .*?>(.*?)</a> <span .*?>(.*?)</span>", path.read_text("utf-8"))


def test_a_case_keeps_its_place_until_another_job_begins(tmp_path):
    path = tmp_path / "report.html"
    listed_after(path, "job", "a", "going")
    listed_after(path, "job", "<b>", "going")
    assert listed_after(path, "job", "a", "done") == [("a", "done"), ("&lt;b&gt;", "going")]
    assert listed_after(path, "next", "c", "going") == [("c", "going")]


@pytest.mark.parametrize("text", ["", "[]", '{"job": 1}', '{"job": {"link": []}}'])
def test_a_damaged_list_starts_again(tmp_path, text):
    path = tmp_path / "report.html"
    listed_after(path, "job", "a", "done")
    (tmp_path / "report-cases/.cases.json").write_text(text)
    assert listed_after(path, "job", "b", "done") == [("b", "done")]

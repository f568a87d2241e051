import random
from pathlib import Path

import pytest

from pytest_muster.selection.entries import MAX_ENTRIES, parse_arguments, parse_entry, read_entries
from pytest_muster.util.files import MAX_LIST_BYTES, FileError

FILE = Path("waives.txt")


@pytest.mark.parametrize(
    ("line", "name", "markers"),
    [
        ("a.py::t", "a.py::t", {}),
        ("a.py::t# why", "a.py::t", {}),
        ("a.py::t SKIP # (note)", "a.py::t", {"SKIP": ""}),
        ("a.py::t\txfail(flaky)", "a.py::t", {"XFAIL": "flaky"}),
        ("a.py::t\u00a0 SKIP\t( spaced )", "a.py::t", {"SKIP": "spaced"}),
        ("a.py::t SKIP (see (b) too)", "a.py::t", {"SKIP": "see (b) too"}),
        ("a.py::t SKIP (sad :( face)", "a.py::t", {"SKIP": "sad :( face"}),
        ("a.py::t SKIP (it's XFAIL [#7]) # ok", "a.py::t", {"SKIP": "it's XFAIL [#7]"}),
        ("a.py::t SKIP (bug 1), also bug 2", "a.py::t", {"SKIP": "bug 1"}),
        ("a.py::t SKIP (needs ${HOME})", "a.py::t", {"SKIP": "needs ${HOME}"}),
        ("a.py::t TIMEOUT(5) SKIP (x)", "a.py::t", {"TIMEOUT": "5", "SKIP": "x"}),
        ("a.py::t TIMEOUT (5), ISOLATION", "a.py::t", {"TIMEOUT": "5", "ISOLATION": ""}),
        ("a.py::t[x #1 SKIP y] UNSTABLE", "a.py::t[x #1 SKIP y]", {"UNSTABLE": ""}),
        ("a.py::t[x[0] # y] SKIP (z[1])", "a.py::t[x[0] # y]", {"SKIP": "z[1]"}),
        ("a.py::t[[] SKIP", "a.py::t[[]", {"SKIP": ""}),
        ("a.py::t[it's] # see [1]", "a.py::t[it's]", {}),
        ("a[1].py::t SKIP", "a[1].py::t", {"SKIP": ""}),
        ('ops -m "not (a or skip )"  SKIP', 'ops -m "not (a or skip )"', {"SKIP": ""}),
        ("ops -m timeout SKIP", "ops -m timeout", {"SKIP": ""}),
        ("ops -k FP", "ops -k FP", {}),
    ],
)
def test_line(line, name, markers):
    entry = parse_entry(line, FILE, 1)
    assert (entry.name, entry.markers, entry.platform) == (name, markers, None)


def test_platform_is_only_read_at_the_start():
    entry = parse_entry("full:X1/a.py::t[full:X1/b] SKIP", FILE, 1)
    assert (entry.platform, entry.name) == ("X1", "a.py::t[full:X1/b]")


def test_any_text_with_paired_brackets_survives_as_parameter_and_reason():
    pieces = ["a", " ", "#", "'", '"', " SKIP ", "(x)", "[y]", "[ ] ", "::", "/", "${z}", " -k "]
    generator = random.Random(1)
    for _ in range(2000):
        parameter, reason = ("".join(generator.choices(pieces, k=5)) for _ in range(2))
        entry = parse_entry(f"a.py::t[{parameter}] XFAIL (<{reason}>) # ]", FILE, 1)
        assert (entry.name, entry.markers) == (f"a.py::t[{parameter}]", {"XFAIL": f"<{reason}>"})
        assert parse_arguments(entry) is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a.py::t SKIP broken", "a reason goes in parentheses"),
        ("a.py::t SKIP ()", "are empty"),
        ("a.py::t SKIP (open", "never closed"),
        ("a.py::t[open SKIP", "never closed"),
        ('ops -k "open SKIP', "never closed"),
        ("a.py::t TIMEOUT (1.5)", "whole minutes"),
        ("a.py::t TIMEOUT", "whole minutes"),
        ("a.py::t TIMEOUT (5) ISOLATON", "unexpected 'ISOLATON'"),
        ("a.py::t SKPI (x)", "did you mean SKIP"),
        ("a.py::t (bug 3)", "expected one of SKIP"),
        ("SKIP (x)", "name before the marker"),
        ("full:X1 SKIP", "expected full:PLATFORM/NAME"),
        ("% if gpus > 1:", "never executed"),
        ("<% import os %>", "never executed"),
        ("a.py::t ${skipIf(True, 'x')}", "never executed"),
        ("<<<<<<< HEAD", "merge conflict"),
        ("ops --pdb SKIP", "--pdb does not select tests"),
        ("ops -k", "-k needs a value"),
        ('ops -m "a and"', "bad -m expression"),
        pytest.param(f'ops -k "{"(" * 4000}"', "nested too deeply", id="deep"),
        pytest.param("a" * 10_001, "over the limit", id="long"),
    ],
)
def test_bad_line_names_file_line_and_cause(line, cause):
    with pytest.raises(FileError, match=rf"^waives.txt:7: .*{cause}"):
        parse_arguments(parse_entry(line, FILE, 7))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_file_as_an_editor_saves_it(tmp_path, ending):
    file = tmp_path / "list.txt"
    file.write_bytes(ending.join(["  a.py SKIP (é) ", "\t", "# note", "b.py"]).encode("utf-8-sig"))
    entries = [(entry.name, entry.markers, entry.line) for entry in read_entries(file)]
    assert entries == [("a.py", {"SKIP": "é"}, 1), ("b.py", {}, 4)]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "a.py\nb.py SKIP (é)".encode("latin-1"), ":2: is not UTF-8"),
        (lambda: "a.py".encode("utf-16-le"), ":1: is not UTF-8"),
        (lambda: b"#" * (MAX_LIST_BYTES + 1), "limit of 16 MiB"),
        (lambda: b"a\n" * (MAX_ENTRIES + 1), "limit of 200,000 lines"),
    ],
)
def test_unusable_file(tmp_path, make, cause):
    file = tmp_path / "list.txt"
    file.write_bytes(make())
    with pytest.raises(FileError, match=cause):
        read_entries(file)

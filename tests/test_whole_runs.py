"""Generated suites keep their known verdicts through retries, ranks, shards, waives, kills,
resuming and merging. WHOLE_RUNS=200 tries that many seeds."""

import json
import os
import random
import xml.etree.ElementTree as ET

import pytest

from support.suite import Result, wait_until

# Each kind has a body, and its verdicts without and with a retry. `again` is true on a retry.
KINDS = {
    "passes": ("pass", "passed", "passed"),
    "skips": ("pytest.skip('no')", "skipped", "skipped"),
    "fails": ("assert not last", "red", "red"),
    "crashes": ("last and os._exit(3)", "red", "red"),
    "flaky": ("assert again or not last", "red", "passed"),
    "crashes_once": ("last and not again and os._exit(3)", "red", "passed"),
    "fails_then_skips": ("assert again or not last; again and pytest.skip('no')", "red", "red"),
}
STEADY = ("passes", "skips", "fails", "crashes")
TEST = """
{marker}
def {name}():
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    last = rank == size - 1
    again = {again}
    {body}
"""
# The first test of a shard to get here after the given number of others waits to be killed.
CONFTEST = """
@pytest.fixture(autouse=True)
def pause():
    order = ROOT / "pause"
    if order.exists():
        note("began")
        if len((ROOT / "notes").read_text().splitlines()) > int(order.read_text()):
            touch("paused")
            time.sleep(120)
"""


def generate(suite, chance, retries, is_killed):
    """Write a suite and its waives, and return each test's verdict."""
    # A kill may lose a failure that is not yet stored, so the same test may then pass at once.
    kinds = [
        kind
        for kind in KINDS
        if kind in STEADY or not is_killed or (retries and kind != "fails_then_skips")
    ]
    if chance.random() < 0.3:
        kinds = [kind for kind in kinds if KINDS[kind][1 + retries] != "red"]
    chosen = kinds + chance.choices(kinds, k=chance.randint(1, 4))
    chance.shuffle(chosen)
    files, waives, expected = {}, [], {}
    for number, kind in enumerate(chosen):
        name, file = f"test_{number}_{kind}", f"test_{chance.choice('abc')}"
        body, verdict = KINDS[kind][0], KINDS[kind][1 + retries]
        has_ranks = chance.random() < 0.25
        marker = "@pytest.mark.ranks(2, backend='env')" if has_ranks else ""
        # Only the last rank is sure to get this far, because its failure stops the other.
        again = f"last and not first_time('{name}')"
        if kind == "fails_then_skips":
            marker = ""
        files[file] = files.get(file, "") + TEST.format(
            marker=marker, name=name, again=again, body=body
        )
        if chance.random() < 0.2:
            waive = chance.choice(["SKIP", "XFAIL"] if kind == "fails" else ["SKIP"])
            waives.append(f"{file}.py::{name} {waive} (known)")
            verdict = "skipped" if waive == "SKIP" else "xfailed"
        expected[name] = verdict
    suite.write(conftest=CONFTEST, **files)
    suite.file("waives.txt", "\n".join(waives))
    return expected


def verdicts_in(path):
    verdicts = Result(0, "", ET.parse(path).getroot()).verdicts
    plain = {
        name.partition("[")[0]: "red" if verdict in ("failure", "error") else verdict
        for name, verdict in verdicts.items()
    }
    assert len(plain) == len(verdicts)
    return plain


def run_and_kill(suite, arguments, after):
    """Return the run's result, or None if it got far enough to be killed."""
    suite.forget_notes()
    order, paused = suite.board / "pause", suite.board / "paused"
    order.write_text(str(after))
    process = suite.start(*arguments)
    assert wait_until(lambda: paused.exists() or process.poll() is not None, 120)
    process.kill()
    result = suite.finish(process)
    assert wait_until(lambda: not suite.processes())
    order.unlink()
    if not paused.exists():
        return result
    paused.unlink()
    return None


@pytest.mark.parametrize("seed", range(int(os.environ.get("WHOLE_RUNS", "3"))))
def test_every_test_ends_with_its_known_verdict(suite, tmp_path, seed):
    chance = random.Random(seed)
    suite.board = tmp_path / "board"  # A new file in the suite would count as an edit.
    suite.board.mkdir()
    suite.env["KIT_BOARD"] = str(suite.board)
    retries, is_killed = int(seed % 4 < 2), seed % 3 != 0
    expected = generate(suite, chance, retries, is_killed)
    count = chance.randint(1, 3)
    reports = [suite.board / f"{index}.xml" for index in range(1, count + 1)]
    for index, report in enumerate(reports, 1):
        arguments = [
            "--muster-resume", f"--muster-workers={chance.randint(2, 3)}",
            f"--muster-retries={retries}", f"--muster-shard={index}/{count}",
            "--muster-waives=waives.txt", f"--junitxml={report}",
        ]  # fmt: skip
        report.write_text('<testsuite><testcase name="of_an_earlier_run"/></testsuite>')
        if not is_killed:
            result = suite.pytest(*arguments)
        elif (result := run_and_kill(suite, arguments, chance.randint(0, 4))) is None:
            assert verdicts_in(report) == {"run": "red"}
            result = suite.pytest(*arguments)
        assert result.code == int("red" in verdicts_in(report).values())

    whole = suite.board / "all.xml"
    merged = suite.muster("merge", *reports, "-o", whole, "--json")
    assert (merged.returncode, json.loads(merged.stdout)["problems"]) == (0, [])
    assert verdicts_in(whole) == expected
    if count > 1:
        assert suite.muster("merge", *reports[1:], "-o", whole).returncode == 1

"""No report is stale, and none is written over another kind of file."""

import pytest

from support.junit import children, report
from support.page import statuses

pytestmark = pytest.mark.forked_runs

PAGE = "--muster-html=page.html"
OWN = "--junitxml=own.xml"


def test_no_way_of_ending_early_leaves_the_green_reports(suite):
    suite.write(test_a="def test_a(): pass")
    assert suite.run(PAGE, OWN).code == 0
    page, own = suite.root / "page.html", suite.root / "own.xml"
    assert statuses(page) == {"test_a": "passed"}
    green = {path: path.read_bytes() for path in (page, own)}
    for conftest, arguments in [
        ("", ["--muster-retries=many"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", []),
        ("import no_such_module", []),
    ]:
        for path, data in green.items():
            path.write_bytes(data)
        suite.write(conftest=conftest)
        assert suite.run(PAGE, OWN, *arguments).code != 0
        assert children(own) == ["run error"]
        assert "could not start" in page.read_text()
    assert "ERROR run - the run exited with 4" in suite.muster("report").stdout

    own.write_bytes(green[own])
    assert suite.muster("run", OWN, "--muster-retries=many").returncode == 4
    assert children(own) == ["run error"]

    suite.write(conftest="")
    suite.run(PAGE, "-pxdist", "-n0")
    assert "This run has no page" in page.read_text()


def test_a_run_that_failed_in_collection_is_the_last_run(suite):
    suite.write(test_a="def test_a(): pass")
    suite.run()
    suite.write(test_b="import no_such_module")
    suite.run()
    shown = suite.muster("report").stdout
    assert "ERROR test_b.py - collection failure" in shown
    assert "run 2 of" in shown


@pytest.mark.slow
def test_commands_that_only_look_leave_the_reports(suite):
    suite.write(test_a="def test_a(): assert 0")
    suite.ini("addopts = -pmuster --junitxml=own.xml\nmuster_html = page.html")
    suite.run(OWN)
    files = suite.root / "own.xml", suite.root / "page.html"
    before = [path.read_bytes() for path in files]
    for command in ["doctor"], ["why", "test_a.py::test_a"], ["run", "--dry-run"]:
        assert suite.muster(*command).returncode != 4
        assert [path.read_bytes() for path in files] == before, command


def test_no_output_replaces_another_kind_of_file(suite):
    text = "<html><title>Mine</title></html>"
    suite.write(test_a="def test_a(): pass")
    mine = suite.file("mine", text)
    suite.file("in.xml", report("a"))
    suite.run()
    for option in "--junitxml", "--muster-html":
        assert suite.run(f"{option}=mine").code == 4
    for command in [
        "report --junitxml", "report --html", "report --trace", "merge in.xml -o",
        "history export --durations", "history export --profile", "history metrics --csv",
    ]:  # fmt: skip
        refused = suite.muster(*command.split(), "mine")
        assert (refused.returncode, "is there is not" in refused.stderr) == (4, True), command
        for _ in range(2):
            assert suite.muster(*command.split(), "new").returncode == 0, command
        (suite.root / "new").unlink()
    assert mine.read_text() == text


def test_a_configuration_that_is_nested_too_deeply_is_named(suite):
    (suite.root / "pytest.ini").unlink()
    suite.file("pyproject.toml", "a = " + "[" * 5000 + "]" * 5000)
    for command in ["run"], ["imports", "json"]:
        result = suite.muster(*command)
        assert (result.returncode, "nested too deeply" in result.stderr) == (4, True)

"""Which passes count, the order of `first`, and what goes with leaving tests out."""

import pytest

pytestmark = pytest.mark.forked_runs


def test_only_a_clean_pass_of_the_present_code_counts(project):
    suite = project.suite
    suite.write(
        lib="def value(): return 1\ndef other(): return 1",
        test_a="""
        import lib
        def test_flaky(): assert not first_time("../flaky")
        def test_skipped(): pytest.skip()
        def test_service(): assert not os.path.exists("../down")
        def test_value(): assert lib.value() == 1
        """,
    )
    retries = "--muster-retries=1"
    project.run(retries)
    assert project.run(retries).keys() == {"test_flaky", "test_skipped"}
    assert project.reasons["test_flaky"] == "it failed last time"

    down = suite.file("../down", "")
    project.edit("lib.py", "value(): return 1", "value(): return 22")
    assert suite.pytest("-k", "service").code == 1
    down.unlink()
    assert project.run(retries, "-k", "service") == {"test_service": "passed"}
    assert project.run(retries) == {"test_skipped": "skipped", "test_value": "failure"}


def test_a_file_that_is_edited_during_the_run(project):
    project.suite.write(
        lib="def value(): return 1",
        test_a="""
        def test_value():
            file = ROOT / "lib.py"
            broken = file.read_text()
            if first_time("../edited"):
                file.write_text("def value(): return 22")
            import lib
            file.write_text(broken)
            assert lib.value() == 22
        """,
    )
    project.record()
    assert project.run() == {"test_value": "failure"}


def test_first_runs_failures_then_affected_tests_and_keeps_groups(project):
    suite = project.suite
    suite.write(
        lib="def value(): return 1",
        test_a="""
        import lib
        @pytest.fixture(autouse=True)
        def order(request): note(request.node.name)
        def test_rest(): pass
        @pytest.mark.xdist_group("pair")
        def test_before(): pass
        @pytest.mark.xdist_group("pair")
        def test_affected(): lib.value()
        def test_failed(): assert False
        """,
    )
    project.run()
    project.edit("lib.py", "return 1", "return 22")
    suite.forget_notes()
    result = suite.pytest("--muster-affected=first", "--muster-workers=1")
    assert "muster: 3 of 4 tests affected" in result.output
    assert [name for (name,) in suite.notes()] == [
        "test_failed", "test_before", "test_affected", "test_rest",
    ]  # fmt: skip
    project.edit("lib.py", "return 22", "return 333")
    assert project.run().keys() == {"test_before", "test_affected", "test_failed"}
    assert project.reasons["test_before"] == "its group runs"


def test_snapshots_of_tests_that_are_left_out_stay(project):
    suite = project.suite
    suite.plugins.append("syrupy")
    suite.write(
        test_a="""
        def test_one(snapshot): assert snapshot == "one"
        def test_two(snapshot): assert snapshot == "two"
        """
    )
    suite.pytest("--snapshot-update")
    project.record("--snapshot-update")
    project.edit("test_a.py", '"two"', '"second"')
    assert project.run("--snapshot-update") == {"test_two": "passed"}
    assert "'one'" in (suite.root / "__snapshots__/test_a.ambr").read_text()


def test_without_a_usable_record_every_test_runs(project):
    suite = project.suite
    suite.write(test_a="def test_one(): pass")
    project.record()
    stored = suite.root / ".muster/history.sqlite3.affected"
    stored.write_bytes(stored.read_bytes()[:-9])
    project.record()
    project.record("--muster-history=test_")
    assert project.run("--muster-history=test_") == {}
    project.edit("test_a.py", "pass", "assert True")
    project.record("--muster-history=test_")
    project.record("--muster-history=off")
    assert "every test counts as affected, because the history is off" in project.result.output
    for arguments, message in [
        (["--muster-affected=only", "--muster-shard=1/2"], "--muster-shard needs a whole run"),
        (["--muster-affected=some"], "expected off, first or only"),
    ]:
        result = suite.pytest(*arguments)
        assert (result.code, message in result.output) == (4, True)

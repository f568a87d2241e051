"""The tests' own fork server must give the run that `python -m pytest` gives."""

import pytest

from support.suite import wait_until

pytestmark = pytest.mark.forked_runs


def test_a_forked_run_looks_like_a_started_one(suite):
    suite.install(library="")
    suite.write(
        conftest="""
        import __main__, library, psutil
        from pytest_muster.startup.program import is_pytest_itself
        LOADED = sorted(sys.modules)

        def pytest_sessionfinish(session):
            if not hasattr(session.config, "workerinput"):
                note(
                    sys.path, sys.argv, sys.orig_argv, dict(os.environ), os.getcwd(),
                    __main__.__file__, __main__.__spec__.name, is_pytest_itself(), LOADED,
                    os.getsid(0) == os.getpid(), [str(signal.getsignal(n))[:20] for n in range(1, 32)],
                )
        """,
        test_it="def test_it(): assert False",
    )
    arguments = "--muster", "--muster-workers=1", "--muster-history=off"
    results = suite.finish(suite.start(*arguments)), suite.pytest(*arguments)
    assert [(each.code, each.summary) for each in results] == [(1, "1 failed")] * 2
    for started, forked in zip(*suite.notes(), strict=True):
        assert forked == started


def test_what_it_leaves_behind_is_found_and_the_next_run_has_another_hash_seed(suite):
    suite.write(conftest="note(hash('a'))\nos.fork() or (wait_for('found'), os._exit(0))")
    suite.pytest()
    suite.pytest()
    assert len(set(suite.notes())) == len(suite.processes()) == 2
    suite.file("found", "")
    assert wait_until(lambda: not suite.processes())


def test_a_module_that_runs_as_python_starts_is_not_passed_over(suite):
    suite.install(sitecustomize="import sys; sys.customized = True")
    suite.write(test_it="def test_it(): assert sys.customized")
    assert suite.pytest().summary == "1 passed"

import pytest

from support.simulated_gpu import Machine

pytestmark = pytest.mark.forked_runs

LAZY = """
    import json, os
    with open("notes", "a") as notes:
        print(json.dumps(["import"]), file=notes)
    PID = os.getpid()
    DISABLED = os.environ.get("LAZY_DISABLE")
"""
USERS = """
    @pytest.mark.parametrize("number", range(4))
    def test_user(number):
        import lazy
"""
ONE_BY_ONE = "--muster-workers=1", "--muster-isolate=test"


@pytest.mark.parametrize("mode", ["fork", "preload"])
def test_a_lazy_import_is_learned_in_this_run_and_remembered_for_the_next(suite, mode):
    suite.install(lazy=LAZY)
    suite.write(test_it=USERS)
    result = suite.run(*ONE_BY_ONE, f"--muster-start={mode}", "-v")
    assert "preloaded: lazy" in result.output
    assert len(suite.notes("import")) == 2  # the first test, then the template
    suite.forget_notes()
    suite.run(*ONE_BY_ONE, f"--muster-start={mode}")
    assert len(suite.notes("import")) == 1


@pytest.mark.parametrize(("option", "imports"), [("off", 4), ("lazy", 1)])
def test_the_option_overrules_learning(suite, option, imports):
    suite.install(lazy=LAZY)
    suite.write(test_it=USERS)
    assert suite.run(*ONE_BY_ONE, f"--muster-preload={option}").code == 0
    assert len(suite.notes("import")) == imports


def test_the_projects_own_modules_are_not_learned(suite):
    suite.install(lazy=LAZY)
    suite.file("src/lazy/__init__.py", "")
    suite.write(test_it=USERS)
    suite.run(*ONE_BY_ONE)
    assert len(suite.notes("import")) == 4


SETS_FIRST = """
    def test_sets_a_variable(monkeypatch):
        monkeypatch.setenv("LAZY_DISABLE", "1")
        import lazy
        assert lazy.DISABLED
"""
EXPECTS_ABSENCE = """
    def test_is_lazy(): assert "lazy" not in sys.modules
"""


@pytest.mark.parametrize("tests", [SETS_FIRST + USERS, USERS + SETS_FIRST, USERS + EXPECTS_ABSENCE])
def test_preloading_changes_no_verdict(suite, tests):
    suite.install(lazy=LAZY)
    suite.write(test_it=tests)
    for _ in "first run", "with history":
        assert suite.run(*ONE_BY_ONE).summary == "5 passed"


def test_a_module_that_is_unsafe_to_fork_is_not_preloaded(suite, tmp_path):
    suite.env = Machine(tmp_path).environ(suite.env)
    suite.install(lazy="import simcuda; simcuda.init()")
    suite.write(test_it=USERS + "        lazy.simcuda.allocate('1GiB')")
    for _ in "first run", "with history":
        assert suite.run(*ONE_BY_ONE).summary == "4 passed"


def test_a_failure_that_mentions_sys_modules_does_not_end_the_learning(suite):
    suite.install(lazy=LAZY)
    suite.write(test_it=USERS + "    def test_wrong(): assert 'absent' in sys.modules")
    suite.run(*ONE_BY_ONE)
    suite.forget_notes()
    assert suite.run(*ONE_BY_ONE).summary == "1 failed, 4 passed"
    assert len(suite.notes("import")) == 1


def test_retries_run_without_learned_modules(suite):
    suite.install(lazy=LAZY)
    suite.write(
        test_it=USERS
        + """
    def test_flaky():
        import lazy
        note("has it", lazy.PID != os.getpid())
        assert not first_time("flaky")
    """
    )
    assert suite.run(*ONE_BY_ONE, "--muster-retries=1").code == 0
    assert suite.notes("has it") == [(True,), (False,)]


def test_a_warning_at_import_still_fails_a_strict_suite(suite):
    suite.install(lazy="import warnings; warnings.warn('old', DeprecationWarning)")
    suite.write(test_it=USERS)
    assert suite.run(*ONE_BY_ONE).code == 0
    assert suite.run(*ONE_BY_ONE, "-Werror").summary == "4 failed"

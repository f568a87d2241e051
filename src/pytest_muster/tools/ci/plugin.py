"""Applies a job's settings inside a case's pytest, which alone knows the case's ini file."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Generator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest

from pytest_muster import options
from pytest_muster.config.evidence import CASES_FILE
from pytest_muster.keys import SUITE_PROPERTIES, TYPED_ARGUMENTS
from pytest_muster.selection import marking
from pytest_muster.selection.entries import Entry
from pytest_muster.selection.opt_in import OptIns
from pytest_muster.selection.unstable import UnstableTests
from pytest_muster.tools.ci.idle_options import refuse_idle

LOADING_ARGUMENTS = ("-p", "muster", "-p", __name__)  # A case's arguments begin with these.
_VARIABLE = "MUSTER_CASE"


@dataclass(frozen=True)
class CaseSettings:
    """What a job tells the pytest run of one case, apart from its arguments."""

    properties: dict[str, str] = field(default_factory=dict)  # for the run's record
    defaults: dict[str, str] = field(default_factory=dict)  # for options that the user left unset
    workers: int | None = None  # This overrides the ini file, but not the command line.
    run_ray: bool = False
    markers: dict[str, str] = field(default_factory=dict)  # on the case's line, for all its tests
    file: str = ""
    line: int = 0
    cases_file: str = ""

    def as_variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def received(cls) -> CaseSettings:
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    config, settings = early_config, CaseSettings.received()
    given = config.known_args_namespace
    config.stash[TYPED_ARGUMENTS] = typed = _typed_arguments(config)
    if settings.workers and not options.on_command_line(config, "workers"):
        _set_workers(config, str(settings.workers))
    for name, value in settings.defaults.items():
        if options.is_set(config, name) or (name == "timeout" and _pytest_timeout_is_set(config)):
            continue
        if name == "workers":
            _set_workers(config, value)
        else:
            setattr(given, f"muster_{name}", value)
    if settings.run_ray and "ray" in OptIns(config).markers:
        given.muster_enable = [*options.read_all(config, "enable", str), "ray"]
        enabling = [f"--muster-enable={marker}" for marker in given.muster_enable]
        args[:0] = enabling
        typed[:0] = [word for word in enabling if word not in typed]
    config.stash.setdefault(SUITE_PROPERTIES, {}).update(settings.properties)
    config.stash[CASES_FILE] = settings.cases_file
    config.pluginmanager.register(_CasePlugin(settings))
    if "UNSTABLE" in settings.markers:
        config.pluginmanager.register(UnstableTests(checking=False))
    yield
    # A suite that has this flag in its conftest file skips its Ray tests without it.
    if settings.run_ray and not parser.parse_known_and_unknown_args(["--run-ray"])[1]:
        args.insert(0, "--run-ray")
        typed.insert(0, "--run-ray")


def _typed_arguments(config: pytest.Config) -> list[str]:
    """Only the job can use this plugin, and muster's own needs naming only if autoload is off."""
    is_named = os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") or getattr(
        config.known_args_namespace, "disable_plugin_autoload", False
    )
    rest = config.invocation_params.args[len(LOADING_ARGUMENTS) :]
    return ["-p", "muster", *rest] if is_named else [*rest]


def _set_workers(config: pytest.Config, count: str) -> None:
    if not getattr(config.known_args_namespace, "numprocesses", None):
        config.known_args_namespace.muster_workers = count


def _pytest_timeout_is_set(config: pytest.Config) -> bool:
    given = config.known_args_namespace
    if not hasattr(given, "timeout_method"):
        return False
    with contextlib.suppress(TypeError, ValueError):  # pytest-timeout will say what is wrong.
        return given.timeout is not None or bool(
            os.environ.get("PYTEST_TIMEOUT") or config.getini("timeout")
        )
    return True


class _CasePlugin:
    def __init__(self, settings: CaseSettings) -> None:
        self._entry = Entry("", settings.markers, None, Path(settings.file), settings.line)
        self._skipped_a_module = self._deselected = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        # The case's own ini file or a conftest file may have set what the job could not see.
        refuse_idle(parsed=session.config.option)
        return (yield)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        marking.mark(items, self._entry, ignore=["TIMEOUT"])

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        marking.note_excused(session)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._skipped_a_module |= report.skipped

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected |= bool(items)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Modules that skip themselves are a result. A filter that leaves nothing is a mistake.
        is_empty = session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
        if is_empty and self._skipped_a_module and not self._deselected:
            session.exitstatus = pytest.ExitCode.OK

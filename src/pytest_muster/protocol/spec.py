"""What a worker is started from and with, and where its output goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pytest_muster.children.records import ChildSettings
from pytest_muster.frameworks.backends.base import NodeRanks
from pytest_muster.processes.folders import restore
from pytest_muster.processes.template import Unsafe
from pytest_muster.startup.preloading import ImportList

Features = tuple[tuple[str, object], ...]  # Each is a path into a value, and what lies there.
Description = tuple[tuple[str, Features], ...]  # A test has features for each of its arguments.

NO_IMPORTS = ImportList([])


class StartRecipe(NamedTuple):
    """Where one gang comes from."""

    mode: str
    libraries: ImportList = NO_IMPORTS  # those that loading the suite imports
    learned: ImportList | None = None  # those that tests import


class ForkFailure(NamedTuple):
    """Why a gang was never forked."""

    unsafe: Unsafe | None  # None if its template still serves
    log: str


@dataclass
class WorkerSpec:
    """Everything that a gang needs in order to start."""

    mode: str
    worker_index: int
    ranks: int
    site: NodeRanks
    backend: str
    run_id: str
    environment: dict[str, str]
    resized_threads: list[str]  # Libraries have read these variables with other values.
    workerinputs: list[dict[str, Any]]
    base_temp: Path | None
    shared_temp: Path | None  # for ranks on several nodes
    gpus_per_rank: int
    visible_gpus: tuple[str, ...]
    learns: bool  # whether to report the modules that tests import
    excluded_modules: frozenset[str] = frozenset()  # These are never imported ahead.
    # By test, the modules that were imported ahead because it had imported them.
    expected_imports: dict[int, list[str]] = field(default_factory=dict)
    files: list[str] | None = None  # It is enough to collect these.
    inert_files: Sequence[str] = ()  # These need not even be imported, unless they are collected.
    earlier_results: dict[int, bool] = field(default_factory=dict)  # that later tests depend on
    children: ChildSettings = field(default_factory=ChildSettings)
    project: frozenset[str] = frozenset()  # its packages
    is_early: bool = False  # It waits for its final spec once it has loaded the suite.
    random_state: object = None


class Invocation(NamedTuple):
    """How the controller was started, and what it has collected."""

    arguments: list[str]
    argv: list[str]
    main: tuple[str | None, str | None]  # the file and the name of the module `__main__`
    coverage: bytes | None  # the settings of `coverage run`
    tests: list[str]
    deselected: list[str]
    parameters: list[Description]  # of the tests, and then of those that are deselected
    environment: dict[str, str]  # after collection
    must_match: bool = False  # A worker that collects other tests is to run none.
    is_partial: bool = False  # The controller has left out tests that `deselected` lacks.
    options: tuple[tuple[str, object], ...] = ()  # values that replace those of the arguments


class OutputFiles(NamedTuple):
    """Where one rank's output goes."""

    uncaptured: Path
    stdout: Path
    stderr: Path
    stacks: Path

    @classmethod
    def of(cls, folder: Path, rank: int) -> OutputFiles:
        restore(folder)
        return cls(*(folder / f"{name}{rank}" for name in cls._fields))

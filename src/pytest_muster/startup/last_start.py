"""Stores how a suite started in the history, so that the next run can prepare for it."""

from __future__ import annotations

import hashlib
import itertools
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_muster import keys
from pytest_muster.compat import pytest_internals
from pytest_muster.frameworks import threads
from pytest_muster.history.location import is_secret_name
from pytest_muster.history.recorder import History
from pytest_muster.machine import gpus
from pytest_muster.startup.imports import Import
from pytest_muster.startup.libraries import LeftOut, still_left_out
from pytest_muster.startup.preloading import checksum
from pytest_muster.util.text import file_of

_SELECTING_OPTIONS = (
    "file_or_dir", "keyword", "markexpr", "deselect", "lf", "stepwise", "numprocesses", "dist",
)  # fmt: skip
_OUTPUT_OPTIONS = ("muster_html", "muster_history")
_DECIDING_VARIABLES = (*gpus.VARIABLES, *threads.VARIABLES)
_LONGEST_FLAG = 4  # Values as short as "1" or "true" are not secrets.


class EarlyWorker(NamedTuple):
    """One of a run's first workers. The next run starts it during collection."""

    worker_index: int
    variables: dict[str, str]  # those that set its thread counts and its GPUs
    resized_threads: list[str]


@dataclass
class LastStart:
    imports: list[Import] = field(default_factory=list)
    left_out: dict[str, LeftOut] = field(default_factory=dict)
    workers: list[EarlyWorker] = field(default_factory=list)


def recall(history: History, config: pytest.Config) -> LastStart:
    """How the last run of these paths started. It is empty if the configuration has changed."""
    stored: Any = history.recall(_key(config))
    try:
        files = stored["files"].items()
        if any(checksum(str(config.rootpath / name)) != expected for name, expected in files):
            return LastStart()
        workers = stored["workers"] if stored["selection"] == _selection(config) else []
        return LastStart(
            [Import(str(module), dict(variables)) for module, variables in stored["imports"]],
            still_left_out(stored["left_out"]),
            [EarlyWorker._make(each) for each in workers],
        )
    except (TypeError, ValueError, LookupError, AttributeError):  # It is missing or malformed.
        return LastStart()


def remember(history: History, config: pytest.Config, start: LastStart) -> LastStart:
    """Returns the part that is fit to store."""
    files = [*pytest_internals.conftest_paths(config), *filter(None, [config.inipath])]
    imports = _without_secrets(start.imports, files)
    # If imports were dropped, each early worker would make them itself, so none is kept.
    kept = LastStart(imports, start.left_out, start.workers if imports == start.imports else [])
    checksums = {os.path.relpath(path, config.rootpath): checksum(str(path)) for path in files}
    history.remember(
        _key(config), asdict(kept) | {"files": checksums, "selection": _selection(config)}
    )
    return kept


def _without_secrets(imports: Sequence[Import], files: list[Path]) -> list[Import]:
    """The imports before the first one whose variables might hold a secret."""
    has_variables = any(each.environment for each in imports)
    existing = [path for path in files if has_variables and path.is_file()]
    source = b"".join(path.read_bytes() for path in existing)

    def is_plain(name: str, value: str | None) -> bool:
        is_public = len(value or "") <= _LONGEST_FLAG or os.fsencode(value or "") in source
        return is_public and not (value and is_secret_name(name))

    def can_be_kept(each: Import) -> bool:
        return all(itertools.starmap(is_plain, each.environment.items()))

    return list(itertools.takewhile(can_be_kept, imports))


def _key(config: pytest.Config) -> str:
    given, here = config.known_args_namespace, config.invocation_params.dir
    files = {file_of(str(each)) for each in given.file_or_dir} or {"."}
    # The value of a conftest file's option may look like a path until that file is loaded.
    paths = [here / file for file in files if given.pyargs or os.path.exists(here / file)]
    names = sorted(os.path.relpath(path, config.rootpath) for path in paths)
    return f"start of {_digest(sys.version_info[:2], names)}"


def _selection(config: pytest.Config) -> str:
    """A digest of the options. Runs with the same one probably start with the same workers."""
    given = vars(config.known_args_namespace)
    ours = sorted(name for name in given if name[:6] == "muster" and name not in _OUTPUT_OPTIONS)
    values = [given.get(name) for name in (*_SELECTING_OPTIONS, *ours)]
    variables = map(config.stash[keys.INITIAL_STATE].environment.get, _DECIDING_VARIABLES)
    return _digest(values, os.cpu_count(), *variables)


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]

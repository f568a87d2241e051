"""Coverage of launched ranks. Each one saves a data file, which is added to the project's."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_muster.tools.launch.request import LaunchError, LaunchRequest


@contextlib.contextmanager
def collected(request: LaunchRequest) -> Iterator[tuple[str, str] | None]:
    """Yield the folder in which ranks start measuring, and the arguments for `Coverage`."""
    if not (request.coverage or request.env.get("WITH_COVERAGE", "").upper() == "ON"):
        yield None
        return
    try:
        import coverage
    except ImportError:
        raise LaunchError("measuring coverage needs the package `coverage`") from None
    from pytest_muster.compat.coverage import move_into  # It imports pytest, which is slow.

    project = str(request.project)
    if current := coverage.Coverage.current():
        # Whoever measures this process combines the files, so ranks must use its settings.
        yield project, json.dumps(_arguments(current.config, request.project))
        return
    try:
        with _inside(request.project):
            config = coverage.Coverage().config
            target = Path(config.data_file).absolute()
            # Ranks measure branches, as Paddle does, unless the earlier data has none.
            with _locked(target.parent):
                earlier = coverage.CoverageData(str(target))
                earlier.read()
                config.branch = earlier.has_arcs() or not earlier.measured_files()
        with tempfile.TemporaryDirectory(prefix="muster-") as folder:
            config.data_file = f"{folder}/.coverage"
            yield project, json.dumps(_arguments(config, request.project))
            with _locked(target.parent):
                combined = coverage.CoverageData(str(target))
                combined.read()
                move_into(combined, Path(folder))
    except coverage.CoverageException as error:
        raise LaunchError(f"coverage: {error}") from None


def _arguments(config: Any, project: Path) -> dict[str, object]:
    return {
        "config_file": config.config_file or False,
        "data_file": str(project / config.data_file),
        "branch": config.branch,
        "source": config.source,
    }


@contextlib.contextmanager
def _inside(folder: Path) -> Iterator[None]:
    here = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(here)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder, because launches in other workers may be adding to the same file."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)

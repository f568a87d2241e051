"""pytest-cov and `coverage run`. Each worker saves a data file, and the controller adds them up."""

from __future__ import annotations

import contextlib
import pickle
import socket
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

_started_here: list[Any] = []  # A suite may run a measurement of its own too.


def _controller(config: pytest.Config) -> Any:
    return getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)


def running() -> Any:
    """Returns what measures this process now, if anything does."""
    control = sys.modules.get("coverage.control")
    return control and control.Coverage.current()


def settings_of_coverage_run(config: pytest.Config) -> bytes | None:
    """`coverage run` measures only the process that it starts, so workers need its settings."""
    measuring = running()
    if measuring is None or _controller(config):
        return None
    measuring._warn_no_data = measuring._warn_unimported_source = False
    return pickle.dumps(measuring.config)


def measure_this_worker(settings: bytes, run_folder: Path) -> None:
    import coverage

    measuring: Any = coverage.Coverage(config_file=False)
    measuring.config = pickle.loads(settings)
    measuring.config.data_file, measuring.config.parallel = str(run_folder / ".coverage"), True
    measuring._warn_no_data = measuring._warn_unimported_source = False
    measuring._auto_save = True
    measuring.start()
    _started_here.append(measuring)


def add_data_of_workers(run_folder: Path) -> None:
    if measuring := running():
        move_into(measuring.get_data(), run_folder)


def worker_input(config: pytest.Config) -> dict[str, object]:
    if not (controller := _controller(config)):
        return {}
    # This process may import none of the measured code. That is no cause for a warning.
    controller.cov._warn_no_data = controller.cov._warn_unimported_source = False
    return {"cov_master_host": socket.gethostname(), "cov_master_topdir": controller.topdir}


def keep_earlier_data(early_config: pytest.Config) -> None:
    """A worker that starts late would otherwise erase the files of those that have ended."""
    early_config.known_args_namespace.cov_append = True


def save(config: pytest.Config) -> None:
    controller = _controller(config)
    if measuring := controller.cov if controller else running():
        measuring._warn_no_data = measuring._warn_unimported_source = False
        measuring.save()


class Checkpoints:
    """Writes out what a worker's tests have covered so far, so that a crash does not lose it."""

    def __init__(self, config: pytest.Config) -> None:
        controller = _controller(config)
        self._measurements = [controller.cov] if controller else _started_here
        self._written: defaultdict[str, set[object]] = defaultdict(set)

    def after_test(self) -> None:
        for measuring in self._measurements:
            # A wide fixture may have mocked the disk. What is not written stays in the collector.
            with contextlib.suppress(Exception):
                self._write_if_new(measuring._collector)

    def _write_if_new(self, collector: Any) -> None:
        """`Coverage.save` would search all source folders each time, and write what is known."""
        data = collector.data.copy()
        new = {
            file: lines.copy()
            for file, lines in data.items()
            if lines and not lines <= self._written[file]
        }
        if new:
            collector.flush_data()
            for file, lines in new.items():
                self._written[file] |= lines


def is_wanted(workerinput: dict[str, Any]) -> bool:
    return "cov_master_host" in workerinput


def measure_into(folder: Path, workerinputs: list[dict[str, Any]]) -> dict[str, str]:
    """Have workers on another machine save their data there as usual. Returns their variables."""
    for each in workerinputs:
        each["cov_master_host"] = socket.gethostname()
    return {"COVERAGE_FILE": str(folder / ".coverage")}


def gather(folder: Path, map_path: Callable[[str], str]) -> bytes:
    """Returns one data file made of those in a folder, or nothing if they are empty."""
    import coverage

    whole = coverage.CoverageData(str(folder / "whole"))
    move_into(whole, folder, map_path)
    return (folder / "whole").read_bytes() if whole.measured_files() else b""


def move_into(whole: Any, folder: Path, *map_path: Callable[[str], str]) -> None:
    import coverage

    for path in list(folder.glob(".coverage*")):
        with contextlib.suppress(coverage.CoverageException):  # Its writer was killed.
            part = coverage.CoverageData(str(path))
            part.read()
            whole.update(part, *map_path)
        path.unlink(missing_ok=True)


def add_data(config: pytest.Config, data: bytes) -> None:
    controller = _controller(config)
    beside = Path(controller.topdir, controller.cov.config.data_file)
    beside.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{beside}.{uuid.uuid4().hex}").write_bytes(data)

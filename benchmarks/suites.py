"""A test suite on disk, and the ways to run it as a contender."""

from __future__ import annotations

import importlib
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks import commands, verdicts
from benchmarks.harness import Contender
from benchmarks.verdicts import FAILED, PASSED, Verdicts

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Runner:
    """One way to call pytest."""

    name: str
    options: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    launcher: Sequence[str] = ()  # Arguments of Python that come before `-m pytest`.
    ranks: int = 1  # The copies of pytest that the launcher starts. Each one is checked.
    has_history: bool = False  # It finds the history that the last run without one has left.

    def adding(self, option: str) -> Runner:
        return replace(self, name=f"{self.name} {option}", options=(*self.options, option))


def muster(workers: int = 2) -> Runner:
    return Runner("muster", ("--muster", f"--muster-workers={workers}"))


def both_runs(workers: int = 2) -> tuple[Runner, Runner]:
    """A first run, and one with the history of that. They must enter a race in this order."""
    first = muster(workers)
    return replace(first, name="first run"), replace(first, has_history=True)


def xdist(workers: int = 2) -> Runner:
    return Runner(f"-n {workers}", ("-n", str(workers)))


@dataclass(frozen=True)
class Suite:
    root: Path
    expected: Verdicts
    arguments: Sequence[str] = ()
    loopback_only: bool = False
    keep_parameters: bool = True  # Whether `expected` names tests with their [parameters].
    kept: dict[str, bytes] = field(
        default_factory=dict
    )  # the files of the last first run's history

    def write(self, files: Mapping[str, str]) -> None:
        self.root.mkdir(exist_ok=True)
        for name, text in {"pytest.ini": "[pytest]\n", **files}.items():
            (self.root / name).write_text(text, encoding="utf-8")
        self.warm()

    def warm(self) -> None:
        """Fill the bytecode caches, which a developer's checkout would have."""
        finished = self.run(Runner("collection"), "--collect-only")
        if finished.exit_code:
            raise finished.failure(f"cannot collect the tests in {self.root}")

    def run(
        self, runner: Runner, *options: str, watch: commands.Watcher | None = None
    ) -> commands.Finished:
        """Only the history, and only if the runner has one, is left of earlier runs."""
        history = self.root / ".muster"
        for state in (history, self.root / ".pytest_cache"):
            if state.exists():
                shutil.rmtree(state)
        if runner.has_history:
            history.mkdir()
            for name, content in self.kept.items():
                (history / name).write_bytes(content)
        command = [sys.executable, *runner.launcher, "-m", "pytest", "-q", "--color=no"]
        command += [*runner.options, *options, *self.arguments]
        if self.loopback_only:
            command = commands.with_loopback_only(command)
        finished = commands.run(command, self.root, runner.variables, watch=watch)
        if not runner.has_history:
            self.kept.update({file.name: file.read_bytes() for file in history.glob("*")})
        return finished

    def run_with_junit(
        self, runner: Runner, watch: commands.Watcher | None = None
    ) -> tuple[commands.Finished, list[Verdicts]]:
        with tempfile.TemporaryDirectory() as folder:
            # pytest expands the variable, which the launcher sets.
            stem = "$RANK" if runner.launcher else "0"
            finished = self.run(runner, f"--junitxml={folder}/{stem}.xml", watch=watch)
            try:
                return finished, [
                    verdicts.read(Path(folder, f"{rank}.xml"), keep_parameters=self.keep_parameters)
                    for rank in range(runner.ranks)
                ]
            except (OSError, ElementTree.ParseError) as error:
                raise finished.failure(f"no readable JUnit file: {error}") from None

    def checked_run(self, runner: Runner, watch: commands.Watcher | None = None) -> float:
        """The seconds that the whole command took to give the right verdicts."""
        finished, reports = self.run_with_junit(runner, watch)
        for found in reports:
            if wrong := verdicts.mistakes(found, self.expected):
                raise finished.failure(f"{len(wrong)} wrong verdicts: {'; '.join(wrong[:5])}")
            if finished.exit_code != (right := 1 if FAILED in found.values() else 0):
                raise finished.failure(f"the exit code is {finished.exit_code}, should be {right}")
        return finished.seconds

    def passing_run(self, runner: Runner, count: int) -> float:
        """Checked by the summary line, where writing JUnit would be a good part of the time."""
        finished = self.run(runner)
        summary, right = finished.output.rstrip().rpartition("\n")[2], f"{count} passed"
        if finished.exit_code or not re.match(rf"=* ?{right}(, \d+ warnings?)? in ", summary):
            raise finished.failure(f"the run should end with {right!r} and exit code 0")
        return finished.seconds

    def timed(self, runner: Runner) -> Contender:
        return Contender(runner.name, lambda: self.checked_run(runner))


def all_pass(module: str, count: int) -> dict[str, str]:
    return {f"{module}::test_{number}": PASSED for number in range(count)}


def numbered_tests(template: str, count: int) -> str:
    return "".join(template.format(number=number) for number in range(count))


def support(module: str) -> Any:
    """The simulations live with the tests."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    return importlib.import_module(f"support.{module}")

"""Parts of four published projects' own test suites, unmodified."""

from __future__ import annotations

import importlib.metadata
import os
import statistics
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import commands
from benchmarks.harness import Bench, CaseFailed, Figure, ratio
from benchmarks.suites import ONE_THREAD, Runner, Suite, both_runs, xdist

_PLAIN = Runner("pytest")
# With its default threads xdist is several times slower, which would flatter muster.
_XDIST = replace(xdist(), name="-n 2, one thread", variables=ONE_THREAD)


def _cache() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "pytest-muster", "benchmarks").absolute()


@dataclass(frozen=True)
class Project:
    name: str
    tests: int
    arguments: Sequence[str]
    tests_in_wheel: bool = False

    def fetch(self) -> Path:
        """The unpacked source of the installed version."""
        try:
            version = importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            raise CaseFailed(f"{self.name} is not installed; benchmarks/run sets it up") from None
        root = _cache() / f"{self.name}-{version}"
        if not root.exists():
            root.parent.mkdir(parents=True, exist_ok=True)
            # Moved into place when whole, so that an interrupted download is never used.
            with tempfile.TemporaryDirectory(dir=root.parent) as folder:
                self._download(version, Path(folder)).rename(root)
        return root

    def _download(self, version: str, folder: Path) -> Path:
        form = "--only-binary" if self.tests_in_wheel else "--no-binary"
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation"]
        finished = commands.run([*pip, form, self.name, f"{self.name}=={version}"], folder)
        if finished.exit_code:
            raise finished.failure(f"cannot download {self.name} {version}")
        (archive,) = folder.iterdir()
        unpacked = folder / "unpacked"
        if self.tests_in_wheel:
            with zipfile.ZipFile(archive) as wheel:
                wheel.extractall(unpacked)
            return unpacked
        with tarfile.open(archive) as source:
            source.extractall(unpacked, filter="data")
        (root,) = unpacked.iterdir()
        return root

    def suite(self) -> Suite:
        """The suite, expecting what an untimed run of plain pytest gives. That also warms it."""
        suite = Suite(self.fetch(), {}, self.arguments, loopback_only=True)
        finished, (found,) = suite.run_with_junit(_PLAIN)
        if finished.exit_code or len(found) != self.tests:
            raise finished.failure(
                f"plain pytest should run {self.tests} tests and exit with 0, "
                f"but ran {len(found)} and exited with {finished.exit_code}"
            )
        return replace(suite, expected=found)

    def race(self, bench: Bench) -> Iterator[Figure]:
        """Ends with two ratios: a first run over xdist, and a later one over the better peer."""
        runners = [_PLAIN, _XDIST, *both_runs()]
        plain, parallel, first, later = figures = bench.race(*map(self.suite().timed, runners))
        yield from figures
        yield ratio(first, parallel, at_most=1.0)
        yield ratio(later, plain, parallel, at_most=1.0)


PROJECTS = (
    Project(
        "linear_operator",
        1649,
        [
            "test/utils",
            "test/operators/test_block_diag_linear_operator.py",
            "test/operators/test_chol_linear_operator.py",
            "test/operators/test_dense_linear_operator.py",
            "test/operators/test_diag_linear_operator.py",
            "test/operators/test_matmul_linear_operator.py",
            "test/operators/test_root_linear_operator.py",
            "test/operators/test_sum_linear_operator.py",
            "test/operators/test_toeplitz_linear_operator.py",
        ],
    ),
    Project(
        "gpytorch",
        20,
        [
            "test/examples/test_batch_svgp_gp_regression.py",
            "test/examples/test_dspp_regression.py",
            "test/examples/test_kissgp_dkl_regression.py",
            "test/kernels/test_constant_kernel.py",
        ],
    ),
    Project(
        "pytorch-optimizer",
        534,
        [
            *("-o", "addopts=", "-k", "not compil"),
            "tests/test_optimizer_parameters.py",
            "tests/test_gradients.py",
            "tests/test_loss_functions.py",
            "tests/test_lr_schedulers.py",
            "tests/utils",
        ],
    ),
    Project(
        "optax",
        142,
        ["--rootdir=.", "optax/tree_utils", "optax/schedules/_inject_test.py"],
        tests_in_wheel=True,
    ),
)


def all_suites(bench: Bench) -> Iterator[Figure]:
    later_ratios, first_ratios, failures = [], [], []
    for project in PROJECTS:
        print(f" {project.name}", file=sys.stderr, flush=True)
        try:
            figures = list(project.race(bench))
        except CaseFailed as failure:
            failures.append(f"{project.name}: {failure}")
            continue
        *_, first, later = figures
        later_ratios.append(later.value)
        first_ratios.append(first.value)
        yield from (replace(figure, name=f"{project.name}: {figure.name}") for figure in figures)
    if failures:
        raise CaseFailed("\n".join(failures))
    yield Figure("geometric mean", statistics.geometric_mean(later_ratios), "x", at_most=0.85)
    yield Figure("geometric mean, first run / xdist", statistics.geometric_mean(first_ratios), "x")

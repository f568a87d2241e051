"""The fixtures. Every pytest run imports this, so each imports what it needs when it is used."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_muster import keys, options

if TYPE_CHECKING:
    from pytest_muster.tools.import_cost.fixture import ImportMeter
    from pytest_muster.tools.launch.fixture import Launch
    from pytest_muster.tools.orchestration.ray_fixture import RayCluster
    from pytest_muster.worker.gpu_memory import GpuMemory


def _rank_info(request: pytest.FixtureRequest) -> keys.RankInfo:
    if keys.RANK_INFO not in request.config.stash:
        pytest.fail(
            f"the fixture {request.fixturename!r} needs a test marked @pytest.mark.ranks(N)",
            pytrace=False,
        )
    return request.config.stash[keys.RANK_INFO]


@pytest.fixture(scope="session")
def rank(request: pytest.FixtureRequest) -> int:
    """This process's rank, from 0, in a test marked `ranks`."""
    return _rank_info(request).rank


@pytest.fixture(scope="session")
def world_size(request: pytest.FixtureRequest) -> int:
    """The number of ranks, in a test marked `ranks`."""
    return _rank_info(request).world_size


@pytest.fixture(scope="session")
def rank_zero_seed(request: pytest.FixtureRequest) -> int:
    """The value of --muster-seed, or 0. The same on every rank."""
    from pytest_muster.hygiene.seeds import base_seed

    return base_seed(request.config)


@pytest.fixture
def gang_tmp_path(request: pytest.FixtureRequest) -> Path:
    """A new folder that all ranks of this test share. Each rank's `tmp_path` is its own."""
    return _rank_info(request).shared_folder()


@pytest.fixture
def gpu_memory() -> Iterator[GpuMemory]:
    """The GPU memory of this process and its descendants: `.available`, `.used` and `.peak`."""
    from pytest_muster.worker.gpu_memory import watch

    with watch() as readings:
        yield readings


@pytest.fixture(scope="session")
def launch(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Launch:
    """`launch(script, *args, ranks=2)` runs a distributed script. It fails if any rank does."""
    from pytest_muster.tools.launch.fixture import Launch

    return Launch(pytestconfig, tmp_path_factory)


@pytest.fixture(scope="module")
def mpi_pool_executor(request: pytest.FixtureRequest) -> Iterator[Any]:
    """An `MPIPoolExecutor` with `.num_workers`: 2, 4 and 8, or what `mpi_pool` or ini says."""
    from pytest_muster.tools.orchestration.mpi_fixture import pool_for

    with pool_for(request) as pool:
        yield pool


def _ray_scope(fixture_name: str, config: pytest.Config) -> Any:
    scopes = options.one_of("function", "class", "module", "session")
    return options.read(config, "ray_scope", scopes, "function")


@pytest.fixture(scope=_ray_scope)
def ray_cluster(request: pytest.FixtureRequest) -> Iterator[RayCluster]:
    """A private Ray cluster on loopback, with `.address` and `.port`. This process is connected."""
    from pytest_muster.tools.orchestration.ray_fixture import cluster_for

    with cluster_for(request) as cluster:
        yield cluster


@pytest.fixture
def orchestrator() -> str:
    """The name of this variant, in a test marked `orchestrators`."""
    # The marker's parameter takes the place of this fixture.
    pytest.fail(
        "the fixture 'orchestrator' needs a test marked @pytest.mark.orchestrators(...)",
        pytrace=False,
    )


@pytest.fixture(scope="session")
def import_cost(pytestconfig: pytest.Config) -> ImportMeter:
    """`import_cost(statement)` gives its `.seconds`, `.peak_memory_bytes` and `.modules`."""
    from pytest_muster.tools.import_cost.fixture import ImportMeter

    return ImportMeter(pytestconfig)


@pytest.fixture(scope="session")
def record_metric(pytestconfig: pytest.Config) -> Callable[..., None]:
    """`record_metric(name, value, unit=None, **labels)` stores a figure in the history."""
    from pytest_muster.metrics.plugin import metrics_of

    return metrics_of(pytestconfig).record


class MetricsHook:
    """Loads the metrics plugin in a process that only receives reports, as xdist's does."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, keys.METRICS) and not self._config.pluginmanager.hasplugin(keys.METRICS):
            from pytest_muster.metrics.plugin import metrics_of

            metrics_of(self._config).pytest_runtest_logreport(report)

"""What the `launch` fixture gives a test."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import pytest

from pytest_muster.compat.coverage import running as running_coverage
from pytest_muster.tools.launch import runner
from pytest_muster.tools.launch.request import PLAN, RING, LaunchError, LaunchRequest
from pytest_muster.tools.launch.results import LaunchResult
from pytest_muster.util.files import FileError

_File = str | os.PathLike[str]


class Launch:
    def __init__(self, config: pytest.Config, folders: pytest.TempPathFactory) -> None:
        self._config = config
        self._folders = folders

    def __call__(
        self,
        script: _File,
        *args: object,
        ranks: int | None = None,
        topology: _File | None = None,
        mapping: _File | None = None,
        auto_map: bool = False,
        traffic: _File | None = None,
        host: str | None = None,
        master_port: int = LaunchRequest.master_port,
        log_dir: _File | None = None,
        timeout: float | None = None,
        max_restarts: int = 0,
        coverage: bool | None = None,
        launcher: str | None = None,
        env: Mapping[str, object] | None = None,
        cwd: _File | None = None,
        check: bool = True,
        cluster_topo_path: _File | None = None,
        rank_mapping_path: _File | None = None,
        enable_auto_mapping: bool = False,
    ) -> LaunchResult:
        __tracebackhide__ = True
        topology, mapping = topology or cluster_topo_path, mapping or rank_mapping_path
        traffic = traffic or (PLAN if enable_auto_mapping else RING)
        variables = {**os.environ, **(env or {})}
        try:
            request = LaunchRequest(
                program=[os.fspath(script), *map(str, args)],
                log_dir=Path(log_dir or self._folders.mktemp("launch")),
                cwd=Path(cwd or ".").absolute(),
                env={name: str(value) for name, value in variables.items() if value is not None},
                project=self._config.invocation_params.dir,
                ranks=ranks,
                topology=Path(topology) if topology else None,
                mapping=Path(mapping) if mapping else None,
                auto_map=auto_map or enable_auto_mapping,
                traffic=str(traffic) if traffic in (RING, PLAN) else Path(traffic),
                host=host,
                master_port=master_port,
                timeout=timeout,
                max_restarts=max_restarts,
                coverage=bool(running_coverage()) if coverage is None else coverage,
                launcher=launcher,
            )
            result = runner.run(request)
        except (LaunchError, FileError) as error:
            raise pytest.fail.Exception(f"cannot launch: {error}", pytrace=False) from None
        if check and result.failure:
            pytest.fail(result.failure, pytrace=False)
        return result

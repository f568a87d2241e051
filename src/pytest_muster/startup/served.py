"""A run's side of `muster test`: what its process came with, and its link to the server."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

import pytest

from pytest_muster import keys
from pytest_muster.compat import plugins
from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel, socket_pair
from pytest_muster.startup import code, environment, program
from pytest_muster.startup.hidden import HiddenModules, Stale
from pytest_muster.startup.imports import Import
from pytest_muster.startup.last_start import LastStart
from pytest_muster.startup.preloading import ImportList, Preloader

_MOST_LONE_IMPORTS = 12  # Each has a process, so that suites can share their first libraries.


class ImportStage(NamedTuple):
    """The imports that one branch of the server adds to its parent's."""

    wanted: ImportList
    variables: environment.Changes  # those that pytest and muster have set by then
    are_plugins: bool = False


class Forecast(NamedTuple):
    """What the next run with the same arguments will probably import."""

    plugins: Sequence[str] = ()
    variables: environment.Changes = {}  # noqa: RUF012
    start: LastStart = LastStart()
    project: frozenset[str] = frozenset()
    learned: ImportList | None = None  # what its tests import, for templates only

    def stages(self, *, with_learned: bool = False) -> list[ImportStage]:
        stages = []
        if self.plugins:
            wanted = ImportList([Import(name, {}) for name in self.plugins], self.project)
            stages.append(
                ImportStage(wanted, {"PYTEST_VERSION": pytest.__version__}, are_plugins=True)
            )
        imports, excluded = self.start.imports, self.project.union(self.start.left_out)
        groups = [[each] for each in imports[:_MOST_LONE_IMPORTS]] + [imports[_MOST_LONE_IMPORTS:]]
        stages += [
            ImportStage(ImportList(group, excluded), self.variables) for group in groups if group
        ]
        if with_learned and self.learned:
            stages.append(ImportStage(self.learned, self.variables))
        return stages

    def without_libraries(self) -> Forecast:
        return self._replace(start=replace(self.start, imports=[], workers=[]), learned=None)


class RunPytest(NamedTuple):
    """This carries the connection to the client, and the run's link to the root."""

    forecast: Forecast
    is_guess: bool  # The forecast is that of a run with other arguments.
    has_restarted: bool


class WantTemplate(NamedTuple):
    """This carries the channel that the template is to serve."""

    stages: list[ImportStage]
    run_folder: Path
    origin: keys.InitialState


class ServedRun:
    """Owns the link to the server, and hides the libraries until the suite imports them."""

    def __init__(
        self,
        link: Channel,
        client: Channel,
        preloader: Preloader,
        order: RunPytest,
        stages: list[ImportStage],
    ) -> None:
        """`stages` are the part of the forecast that the server could import."""
        self.preloader = preloader
        self.forecast, self.is_guess, self.has_restarted = order
        self.libraries = [each for s in stages if not s.are_plugins for each in s.wanted.imports]
        self.on_stale: Callable[[Stale], None] = lambda _: self.start_over()
        self.after_restart: Forecast | None = None
        self._link, self._client, self._stages = link, client, stages
        self._environment = environment.snapshot()
        self._is_checked = False
        HiddenModules(preloader, lambda stale: self.on_stale(stale))

    def require(self, config: pytest.Config, start: LastStart, project: frozenset[str]) -> None:
        """Start over in another fork, unless this one has been prepared as the run would have."""
        self._is_checked, names = True, plugins.module_names(config)
        # A plugin of the project may have prepared the ground for installed ones.
        is_clean = program.has_run_only_libraries(project)
        wanted = self.forecast._replace(
            plugins=[name for name, file in names if is_clean and _is_other_plugin(file)],
            variables=environment.changes(self._environment, environment.snapshot()),
            start=start,
            project=project,
        )
        if wanted.stages() != self.forecast.stages():
            self._ask_again(wanted._replace(learned=None), has_restarted=False)
        self.forecast = wanted._replace(learned=None) if self.is_guess else wanted

    def require_no_libraries(self, config: pytest.Config) -> None:
        """Only a controller that preloads can tell whether the suite would have imported them."""
        if not self._is_checked:
            self.require(config, LastStart(), self.forecast.project)

    def template(
        self,
        libraries: list[Import],
        learned: list[Import],
        folder: Path,
        origin: keys.InitialState,
    ) -> Channel | None:
        """Returns a template that has made some of these imports, if the server has a fit one."""
        forecast = self.forecast
        stages = forecast._replace(start=replace(forecast.start, imports=libraries)).stages()
        if learned:
            ready = list(forecast.learned.imports) if forecast.learned else []
            if not ready or stages != self._stages or ready != learned[: len(ready)]:
                return None
            stages = forecast.stages(with_learned=True)
        ours, theirs = socket_pair()
        with theirs:
            try:
                self._link.send(WantTemplate(stages, folder, origin), [theirs.fileno()])
            except OSError:
                ours.close()
                return None
        return Channel(ours)

    def prepare(self, forecast: Forecast) -> None:
        """Have the server make these imports while the user reads the results."""
        self._link.try_send(forecast)

    def start_over(self) -> NoReturn:
        self._ask_again(self.after_restart or self.forecast.without_libraries(), has_restarted=True)

    def _ask_again(self, forecast: Forecast, *, has_restarted: bool) -> NoReturn:
        sys.stdout.flush()
        tree.kill_descendants()
        self.prepare(forecast)
        self._client.try_send(("again", has_restarted))
        os._exit(0)


def _is_other_plugin(file: str) -> bool:
    return code.is_installed(file) and not code.is_internal(file)

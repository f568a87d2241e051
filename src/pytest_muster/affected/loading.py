"""Notes what the project's code does in the controller before the first test.

Any test may depend on that. The controller imports every selected file, which a worker need not,
and it alone calls hooks such as `pytest_configure_node`.
"""

from __future__ import annotations

import os

import pytest

from pytest_muster import keys
from pytest_muster.affected import marks
from pytest_muster.affected.marks import Mark
from pytest_muster.affected.observer import ProcessObserver
from pytest_muster.startup import insulation


class LoadWatch:
    """Owns the controller's observer, unless it has a recorder for its forks to inherit."""

    def __init__(self, config: pytest.Config) -> None:
        self._recorder = config.stash.get(keys.RECORDER, None)
        self._found: set[Mark] = set()
        self._earlier: set[Mark] = set()
        self._observer = None
        if self._recorder is None:
            insulation.insulate()
            self._observer = observer = ProcessObserver(os.path.realpath(config.rootpath))
            observer.inputs.is_controller = True
            # A program that calls `pytest.main` has modules that no worker will load.
            self._earlier = observer.take() | observer.inputs.lasting
            config.pluginmanager.register(observer)

    def so_far(self) -> list[Mark]:
        if self._recorder:  # The rest of what it has by now is muster's own doing.
            return [
                (subject, detail)
                for subject, detail in self._recorder.so_far()
                if detail == marks.BY_PROJECT or (marks.is_file(subject) and detail != marks.READ)
            ]
        if self._observer:
            self._found |= self._observer.take() | self._observer.inputs.lasting
        return [mark for mark in marks.inherited(self._found - self._earlier) if mark[0]]

    def stop(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer = None

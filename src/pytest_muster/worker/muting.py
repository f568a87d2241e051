"""Drops what plugins print about a test in a worker, since the controller has them print it too."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import pytest

from pytest_muster.compat import plugins
from pytest_muster.startup.fork_safety import open_descriptors
from pytest_muster.startup.preloading import flush


def mute_reporting_hooks(config: pytest.Config, uncaptured: Path) -> None:
    if hooks := plugins.reporting_hooks_of_others(config):
        terminal = _Terminal(uncaptured)
        for hook in hooks:
            plugins.around_calls(hook, lambda _: terminal)


class _Terminal:
    """A context in which nothing reaches the file that stands for the terminal."""

    def __init__(self, uncaptured: Path) -> None:
        self._identity = uncaptured.stat()
        # Capture and plugins keep copies of the standard descriptors.
        copies = (each for each, status, _ in open_descriptors() if self._is_it(status))
        self._descriptors = [1, 2, *copies]
        self._real = os.open(uncaptured, os.O_WRONLY | os.O_APPEND)
        self._null = os.open(os.devnull, os.O_WRONLY)
        self._muted: list[list[int]] = []

    def _is_it(self, status: os.stat_result) -> bool:
        return os.path.samestat(status, self._identity)

    def _leads_there(self, descriptor: int) -> bool:
        try:
            return self._is_it(os.fstat(descriptor))
        except OSError:  # A test has closed it.
            return False

    def _point(self, descriptors: list[int], target: int) -> None:
        for stream in sys.__stdout__, sys.__stderr__:
            flush(stream)
        for descriptor in descriptors:
            os.dup2(target, descriptor, inheritable=descriptor <= 2)

    def __enter__(self) -> None:
        self._muted.append(list(filter(self._leads_there, self._descriptors)))
        self._point(self._muted[-1], self._null)

    def __exit__(self, *exception: Any) -> None:
        self._point(self._muted.pop(), self._real)

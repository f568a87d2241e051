"""Gives GPU memory back around the tests that use a GPU. Other tests pay for no collection."""

from __future__ import annotations

from collections.abc import Generator
from functools import cached_property

import pytest

from pytest_muster.compat.pytest_internals import collect_garbage
from pytest_muster.frameworks import torch_cuda
from pytest_muster.markers.requests import Requests


def _holdings() -> tuple[int, int]:
    return torch_cuda.allocated(), sum(each.reserved for each in torch_cuda.allocators().values())


class GpuSweeper:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_swept = False

    @cached_property
    def _requests(self) -> Requests:
        return Requests(self._config)  # late, when every conftest file has added its hooks

    def _declares_a_gpu(self, item: pytest.Item) -> bool:
        try:
            needs = self._requests.of(item, list(item.iter_markers())).needs
        except ValueError:  # reported where the test is planned
            return False
        return bool(needs.gpus or needs.gpu_memory)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        is_declared = self._declares_a_gpu(item)
        if is_declared and not self._is_swept:
            _sweep()
        before = _holdings()
        result = yield  # only after this has pytest let go of the fixtures' values
        self._is_swept = is_declared or _holdings() != before
        if self._is_swept:
            _sweep()
        return result


def _sweep() -> None:
    collect_garbage()
    torch_cuda.empty_cache()

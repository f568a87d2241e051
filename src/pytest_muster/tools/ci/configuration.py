"""The job's pytest arguments as pytest reads them, with the ini file and PYTEST_ADDOPTS."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import pytest


class _Read(Exception):
    def __init__(self, config: pytest.Config) -> None:
        self.config = config


class _Reader:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        raise _Read(early_config)
        yield


def read_configuration(arguments: Sequence[str]) -> pytest.Config:
    """Stops pytest before it loads a conftest file, which might start a GPU, crash or hang."""
    try:
        code = pytest.main(["-p", "muster", *arguments], plugins=[_Reader()])
    except _Read as read:
        return read.config
    raise SystemExit(code)  # pytest has said why

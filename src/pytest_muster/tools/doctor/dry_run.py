"""A pytest session that loads the suite as one with `--muster` does, and stops before any test."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from pytest_muster import keys
from pytest_muster.tools.why.subject import Harmless

# muster is imported before pytest starts here, which is nothing for the suite to answer for.
_TOLERANT = ("-W", "ignore::pytest.PytestAssertRewriteWarning")


class _NoRun:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        early_config.stash[keys.IN_WORKER] = True  # keeps the controller away
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        config.option.update_snapshots = False  # syrupy would find each one unused
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        session.config.option.collectonly = True  # no sooner, as a suite may load less for it
        return result


def load(arguments: Sequence[str], folder: Path, *plugins: object) -> int:
    at = arguments.index("--") if "--" in arguments else len(arguments)
    sys.argv[:] = ["pytest", "--muster", *arguments]
    harmless = Harmless(Path(tempfile.mkdtemp(dir=folder)), serial=False)
    return pytest.main(
        ["--muster", *arguments[:at], *_TOLERANT, *arguments[at:]], [harmless, _NoRun(), *plugins]
    )

"""The pytest command line that runs a few tests of a suite, in order and in one process."""

from __future__ import annotations

import os
from collections.abc import Sequence

import pytest

from pytest_muster import options
from pytest_muster.compat.pytest_collection import without_test_paths
from pytest_muster.config.ids import bare_id


def without_shuffling(config: pytest.Config) -> list[str]:
    """Keeps the seed that pytest-randomly chose for this session, and the order given."""
    seed = getattr(config.option, "randomly_seed", None)
    is_chosen = isinstance(seed, int)
    return [f"--randomly-seed={seed}", "--randomly-dont-reorganize"] if is_chosen else []


class Commands:
    """Owns the options that every reproducing command of one suite shares."""

    def __init__(
        self, session: pytest.Session, arguments: Sequence[str], *, was_distributed: bool
    ) -> None:
        self._config = config = session.config
        self._paths = {bare_id(item): item.path for item in session.items}
        given = without_test_paths(config, arguments)
        self._options = [word for word in given if word not in ("--muster", "--")]
        is_configured = options.is_set(config) and "--muster" not in given
        if was_distributed or (is_configured and hasattr(config.option, "numprocesses")):
            self._options.append("-n0")
        elif config.getini("muster"):
            self._options += ["-o", "muster=false"]
        elif is_configured:  # It is set in addopts, which no option can undo.
            self._options += ["--muster-workers=1", "--muster-group=file"]
        self._options += without_shuffling(config)

    def file_of(self, test: str) -> str:
        return os.path.relpath(self._paths[test], self._config.invocation_params.dir)

    def other_files(self, tests: Sequence[str]) -> list[str]:
        needed = set(map(self.file_of, tests))
        one_each = {path: test for test, path in self._paths.items()}.values()
        return [file for file in map(self.file_of, one_each) if file not in needed]

    def arguments(self, tests: Sequence[str], imported: Sequence[str] = ()) -> list[str]:
        """`imported` are files to collect, and not to run."""
        here, root = self._config.invocation_params.dir, self._config.rootpath
        ids = ["::".join([self.file_of(test), *test.split("::", 1)[1:]]) for test in tests]
        left_out = [f"--deselect={os.path.relpath(here / file, root)}::" for file in imported]
        return [*imported, *ids, *left_out, *self._options]

"""Questions about a run's settings that only pytest's private parts can answer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import pytest

_STAND_IN = "muster-stand-in"


def foreign_ini(config: pytest.Config, name: str) -> str:
    """Returns the text of another plugin's ini key, whether or not that plugin is installed."""
    parser: Any = config._parser
    if name not in parser._inidict:
        parser.addini(name, "read by pytest-muster")
    return str(config.getini(name) or "")


def without_test_paths(config: pytest.Config, arguments: Sequence[str]) -> list[str]:
    """Only the parser knows whether the `tests` of `--rootdir tests` is one."""
    paths = set(map(os.fspath, config.option.file_or_dir))

    def is_test_path(index: int) -> bool:
        probe = [*arguments[:index], _STAND_IN, *arguments[index + 1 :]]
        try:
            parsed, left_over = config._parser.parse_known_and_unknown_args(probe)
        except pytest.UsageError:
            return False
        return _STAND_IN in (*parsed.file_or_dir, *left_over)

    return [
        word for index, word in enumerate(arguments) if not (word in paths and is_test_path(index))
    ]

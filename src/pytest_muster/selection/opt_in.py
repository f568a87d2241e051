"""Markers whose tests run only when asked for."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

import pytest

from pytest_muster import options

_NAME = r"[A-Za-z_]\w*"
_LINE = re.compile(rf"([A-Za-z]\w*)(?:\s*:\s*(?:when\s+({_NAME})\b\s*)?(?:set\s+(.+))?)?")
_EXPECTED = "expected MARKER, or MARKER: when VARIABLE set NAME=VALUE ... (either part or both)"
_OFF = ("", "0", "false", "f", "no", "n", "off")


@dataclass
class _OptIn:
    marker: str
    switch: str | None
    variables: dict[str, str]


def _parse(text: str) -> _OptIn:
    line = _LINE.fullmatch(text)
    settings = shlex.split(line[3] or "", comments=False) if line else []
    if not line or not all(re.match(f"{_NAME}=", setting) for setting in settings):
        raise ValueError(_EXPECTED)
    return _OptIn(line[1], line[2], dict(setting.split("=", 1) for setting in settings))


class OptIns:
    """Owns the `muster_opt_in` markers, and knows which of them this run has enabled."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._all = options.read_all(config, "opt_in", _parse)
        self.markers = {opt_in.marker for opt_in in self._all}
        asked = set().union(*options.read_all(config, "enable", self._parse_markers))
        self._enabled = asked | {
            opt_in.marker
            for opt_in in self._all
            if opt_in.switch and os.environ.get(opt_in.switch, "").strip().lower() not in _OFF
        }

    def _parse_markers(self, text: str) -> set[str]:
        markers = set(text.replace(",", " ").split())
        known = sorted(self.markers)
        if not markers.issubset(known):
            raise ValueError(
                f"expected a marker from muster_opt_in ({', '.join(known) or 'empty'})"
            )
        return markers

    def set_variables(self) -> None:
        patch = pytest.MonkeyPatch()
        self._config.add_cleanup(patch.undo)
        for opt_in in self._all:
            if opt_in.marker in self._enabled:
                for name, value in opt_in.variables.items():
                    patch.setenv(name, value)

    def register_markers(self) -> None:
        known = {re.split("[:(]", line)[0].strip() for line in self._config.getini("markers")}
        for marker in sorted(self.markers - known):
            self._config.addinivalue_line("markers", f"{marker}: needs --muster-enable={marker}")

    def skip_disabled(self, items: Iterable[pytest.Item]) -> None:
        skips = {
            opt_in.marker: pytest.mark.skip(
                reason=f"opt-in: needs --muster-enable={opt_in.marker}"
                + (f" or {opt_in.switch}=1" if opt_in.switch else "")
            )
            for opt_in in self._all
            if opt_in.marker not in self._enabled
        }
        for item in items if skips else ():
            # `item.keywords` would also match the names of parameters and folders.
            if found := next((mark for mark in item.iter_markers() if mark.name in skips), None):
                item.add_marker(skips[found.name])

"""The modules that tests import as they run, which later workers get preloaded."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from pytest_muster.startup.imports import is_within
from pytest_muster.startup.libraries import LeftOut, still_left_out


class LearnedImports:
    """Owns the modules learned for each test file, and those that must not be preloaded."""

    def __init__(self, remembered: Any) -> None:
        remembered = remembered if isinstance(remembered, dict) else {}
        self.left_out = still_left_out(remembered.get("left_out", {}))
        self.modules: dict[str, None] = {}  # for this run, in the order of import
        self._by_file: dict[str, list[str]] = dict(remembered.get("files", {}))

    def recall_for(self, files: Iterable[str]) -> None:
        for file in files:
            self.modules |= dict.fromkeys(self._allowed(self._by_file.get(file, ())))

    def learn(self, file: str, imported: list[tuple[str, bool]]) -> None:
        """`imported` has each module, and whether the variables were unchanged at its import."""
        for module in (module for module, is_clean in imported if not is_clean):
            self.leave_out(module, "follows a change of variables")
        new = [module for module in self._allowed(dict(imported)) if module not in self.modules]
        if new:
            self.modules |= dict.fromkeys(new)
            self._by_file[file] = list(dict.fromkeys([*self._by_file.get(file, ()), *new]))

    def leave_out(self, module: str, reason: str) -> None:
        self.left_out.setdefault(module, LeftOut(reason, False, time.time()))
        self.modules = dict.fromkeys(self._allowed(self.modules))

    def to_remember(self) -> dict[str, object]:
        files = {file: self._allowed(modules) for file, modules in self._by_file.items()}
        return {
            "left_out": {module: list(entry) for module, entry in self.left_out.items()},
            "files": {file: modules for file, modules in files.items() if modules},
        }

    def _allowed(self, modules: Iterable[str]) -> list[str]:
        return [module for module in modules if not is_within(module, self.left_out)]

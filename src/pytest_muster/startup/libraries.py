"""Decides which libraries a template preloads, and which ones each process imports itself."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pytest_muster.startup.imports import Import, ImportLog, is_within, loaded_libraries
from pytest_muster.startup.preloading import ImportList

# A library that was left out may be fixed later, and trying again costs only one import.
_TRY_AGAIN_AFTER = 7 * 24 * 3600


class LeftOut(NamedTuple):
    """Why a module is not preloaded."""

    reason: str  # what importing it does; empty if a left-out module merely imported it
    only_for_ranks: bool
    since: float


def still_left_out(stored: dict[str, list[object]]) -> dict[str, LeftOut]:
    entries = {module: LeftOut._make(fields) for module, fields in stored.items()}
    oldest = time.time() - _TRY_AGAIN_AFTER
    return {module: entry for module, entry in entries.items() if entry.since > oldest}


class Libraries:
    """Owns the log of the suite's imports, and the packages that must not be preloaded."""

    def __init__(self, project: set[str], left_out: dict[str, LeftOut]) -> None:
        self.project = project
        self.left_out = left_out
        self.log: ImportLog | None = None
        self.is_a_guess = False  # True if no log saw the suite load, so variables may be wrong.
        self._fixed: list[Import] | None = None

    def excluded(self, *, for_ranks: bool = False) -> frozenset[str]:
        names = (name for name, why in self.left_out.items() if for_ranks or not why.only_for_ranks)
        return frozenset({*self.project, *names})

    def watch(self, listener: Callable[[Import], None] | None = None) -> ImportLog:
        self.log = ImportLog(self.excluded(), listener, freezes=True)
        return self.log

    def stop_watching(self) -> None:
        if self.log:
            self.log.stop()

    def guess(self, variables: dict[str, str | None]) -> None:
        """Without a log, assume that the suite imported all loaded libraries with `variables`."""
        self.is_a_guess = True
        self._fixed = [Import(module, variables) for module in loaded_libraries()]

    def use(self, imports: list[Import]) -> None:
        """Use these imports instead of the log's, until one of them is left out."""
        self.is_a_guess, self._fixed = False, imports

    def leave_out(
        self, module: str, reason: str, *, only_for_ranks: bool = False, along: Iterable[str] = ()
    ) -> bool:
        """Stop preloading a module. Returns False if it was already left out."""
        known = self.left_out.get(module)
        if known and (only_for_ranks or not known.only_for_ranks):
            return False
        entry = LeftOut(reason, only_for_ranks, time.time())
        self.left_out = dict.fromkeys(along, entry._replace(reason="")) | self.left_out
        self.left_out[module] = entry
        return True

    def order(self, *, for_ranks: bool = False) -> ImportList:
        excluded = self.excluded(for_ranks=for_ranks)
        imports = [each for each in self._fixed or () if not is_within(each.module, excluded)]
        # Only the log knows what a left-out module imports.
        if self.log and imports != self._fixed:
            imports = self.log.libraries(excluded)
        return ImportList(imports, excluded)

"""Notes which libraries tests import lazily, so that later processes can have them ready."""

from __future__ import annotations

from pytest_muster.startup import environment
from pytest_muster.startup.imports import ImportLog


class Learner:
    def __init__(self, excluded: frozenset[str]) -> None:
        self._log = ImportLog(excluded)
        self._seen = 0

    def new_imports(self) -> list[tuple[str, bool]] | None:
        """Each library module, and whether it was imported under an unchanged environment."""
        if self._log.count == self._seen:
            return None
        found = [
            (module, not environment.material(changes)) for module, changes in self._log.libraries()
        ]
        self._seen = self._log.count
        self._log.clear()
        return found

"""What each kind of child has imported before. A kind is a test file's children, or a program."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_muster.startup.environment import Changes
from pytest_muster.startup.imports import Import, is_within

TRY_AGAIN_AFTER = 7 * 24 * 3600  # A library or a test may be mended meanwhile.
_MOST_CREDIT = 8


def package_of(module: str) -> str:
    return module.partition(".")[0]


@dataclass
class Lesson:
    """Owns what is known of one kind. Its fields are plain, since the history stores them."""

    imports: dict[str, Changes] = field(default_factory=dict)  # in order, with their variables
    left_out: dict[str, tuple[str, float]] = field(default_factory=dict)  # why, and since when
    was_stale: list[str] = field(default_factory=list)
    # This is how many more tests' children have used a package than have done without it.
    credit: dict[str, int] = field(default_factory=dict)
    # Importing each of these modules has loaded those, which other kinds import by name.
    brings: dict[str, list[str]] = field(default_factory=dict)
    count: int = 0  # the most children that one test has started

    def copy(self) -> Lesson:
        return Lesson(**{name: copy.copy(value) for name, value in vars(self).items()})

    def excluded(self) -> frozenset[str]:
        oldest = time.time() - TRY_AGAIN_AFTER
        return frozenset(name for name, (_, since) in self.left_out.items() if since > oldest)

    def wanted(self) -> list[Import]:
        excluded = self.excluded()
        return [
            Import(module, changes)
            for module, changes in self.imports.items()
            if self.credit.get(package_of(module), 0) >= 0 and not is_within(module, excluded)
        ]

    def leave_out(self, module: str, reason: str) -> None:
        self.left_out[module] = reason, time.time()

    def note_stale(self, module: str, reason: str) -> None:
        """The first time, the child's own variables may be all that the template had lacked."""
        if module in self.was_stale:
            self.leave_out(module, reason)
        else:
            self.was_stale.append(module)

    def note_use(self, packages: Iterable[str], change: int) -> None:
        for package in packages:
            credit = self.credit.get(package, 0) + change
            self.credit[package] = max(-_MOST_CREDIT, min(_MOST_CREDIT, credit))

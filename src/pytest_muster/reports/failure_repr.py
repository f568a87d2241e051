"""The account of a failure that muster has judged, with its evidence."""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

from pytest_muster.compat.pytest_internals import TerminalRepr


class Section(NamedTuple):
    title: str
    text: str
    is_aside: bool = False  # It is about another rank, so a terminal may fold it.
    gist: str = ""  # the line to fold it to, where the text does not give one


class FailureRepr(TerminalRepr):
    """A report's `longrepr`: a headline, then pytest's own account if any, then evidence."""

    def __init__(
        self, headline: str, inner: Any = None, sections: Iterable[tuple[str, str] | Section] = ()
    ) -> None:
        self.headline = headline
        self.inner = inner
        self.sections = [Section(*each) for each in sections if each[1].strip()]
        crash = getattr(inner, "reprcrash", None)
        cause = crash.message if crash else str(inner or "")
        repeats = not cause or headline.partition(" (")[0] in cause
        self.reprcrash = _Crash(message=headline if repeats else f"{headline}: {cause}")

    def toterminal(self, tw: Any) -> None:
        tw.line(self.headline, red=True, bold=True)
        write_account(tw, self.inner, self.sections)


def write_account(tw: Any, inner: Any, sections: Iterable[Section]) -> None:
    if hasattr(inner, "toterminal"):
        inner.toterminal(tw)
    elif inner:
        tw.line(str(inner))
    for section in sections:
        tw.sep("-", section.title)
        tw.line(section.text.rstrip("\n"))


class _Crash(SimpleNamespace):
    path = ""
    lineno = 0

    def __str__(self) -> str:
        return str(self.message)

"""Formats the stacks and output that the controller adds to a failure."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from pytest_muster.compat.pytest_internals import TerminalRepr
from pytest_muster.util.text import name_ranks

_LAST_LINES = 100
_OUR_FRAME = re.compile(
    r'  File ".*[/\\](_pytest|pluggy|pytest_muster)[/\\].*|  File "<frozen runpy>.*'
)
_THREAD = re.compile(
    r"(Current t|T)hread 0x[0-9a-f]+(?P<name> \[.*\])? \(most recent call first\):"
)


class FailureRepr(TerminalRepr):
    """A report's `longrepr`: a headline, then pytest's own account if any, then evidence."""

    def __init__(self, headline: str, inner: Any = None, sections: Iterable[tuple[str, str]] = ()):
        self._headline = headline
        self._inner = inner
        self._sections = [(title, text) for title, text in sections if text.strip()]
        crash = getattr(inner, "reprcrash", None)
        cause = crash.message if crash else str(inner or "")
        repeats = not cause or headline.partition(" (")[0] in cause
        self.reprcrash = _Crash(message=headline if repeats else f"{headline}: {cause}")

    def toterminal(self, tw: Any) -> None:
        tw.line(self._headline, red=True, bold=True)
        if hasattr(self._inner, "toterminal"):
            self._inner.toterminal(tw)
        elif self._inner:
            tw.line(str(self._inner))
        for title, text in self._sections:
            tw.sep("-", title)
            tw.line(text.rstrip("\n"))


class _Crash(SimpleNamespace):
    path = ""
    lineno = 0

    def __str__(self) -> str:
        return str(self.message)


def by_text(texts: Mapping[int, str]) -> list[tuple[str, str]]:
    """Returns each distinct text with the ranks that have it."""
    owners: dict[str, list[int]] = {}
    for rank, text in texts.items():
        if text:
            owners.setdefault(text, []).append(rank)
    return [(name_ranks(ranks), text) for text, ranks in owners.items()]


def tidy_stacks(dump: str) -> str:
    """Remove pytest's frames from faulthandler's output, and the addresses that differ by rank."""
    blocks = []
    for block in re.split(r"\n\n|\n(?=Thread 0x|Current thread 0x)", dump.strip()):
        lines = block.splitlines()
        if not lines or lines[0].startswith(("Extension modules", "Current thread's C stack")):
            continue
        if heading := _THREAD.fullmatch(lines[0]):
            # What lies outside the innermost of pytest's frames is only its machinery.
            frames = list(itertools.dropwhile(_is_ours, lines[1:]))
            frames = list(itertools.takewhile(lambda line: not _is_ours(line), frames))
            if "_watchdog" in block or not (frames := frames or lines[1:9]):
                continue
            lines = [f"Thread{heading['name'] or ''} (most recent call first):", *frames]
        blocks.append("\n".join(lines))
    return "\n\n".join(dict.fromkeys(blocks))


def _is_ours(line: str) -> bool:
    return bool(_OUR_FRAME.fullmatch(line))


def last_lines(text: str) -> str:
    lines = text.splitlines()
    return "\n".join(["[...]", *lines[-_LAST_LINES:]] if len(lines) > _LAST_LINES else lines)

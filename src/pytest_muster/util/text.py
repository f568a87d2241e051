"""Phrases that many messages share."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

_NAMES_SHOWN = 5
_COLOURS = re.compile(r"\x1b\[[0-9;:]*[mK]")
# Controls, lone surrogates, and the marks that reverse the order of what follows them.
_UNSEEN = r"\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069"
_IN_LINES, _IN_LINE = re.compile(f"[{_UNSEEN}]"), re.compile(rf"[{_UNSEEN}\t\n]")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def first_few(names: Iterable[str]) -> str:
    first = list(itertools.islice(names, _NAMES_SHOWN + 1))
    return ", ".join(first[:_NAMES_SHOWN] + ["..."] * (len(first) > _NAMES_SHOWN))


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0, 2-5"."""
    numbers = sorted(ranks)
    spans = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        span = [number for _, number in pairs]
        spans += [f"{span[0]}-{span[-1]}"] if len(span) > 2 else list(map(str, span))
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(spans)}"


def one_line(text: str) -> str:
    return text if text.isprintable() else _IN_LINE.sub(_spelled, text)


def lines(text: str) -> str:
    """Without a terminal's colours, and with each state of a progress bar on its own line."""
    return _IN_LINES.sub(_spelled, re.sub("\r\n?", "\n", _COLOURS.sub("", text)))


def _spelled(found: re.Match[str]) -> str:
    return ascii(found[0])[1:-1]

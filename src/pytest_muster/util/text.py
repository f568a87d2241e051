"""Formats counts, lists and times for messages, reads test ids, and makes text safe to show."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from datetime import datetime, timezone

_NAMES_SHOWN = 5
# pytest wraps `setUpClass`, `setup_module` and the like in fixtures with such names.
_WRAPPER = re.compile(r"_(?:unittest|xunit)_(\w+?)_fixture_(.+)")
_COLOURS = re.compile(r"\x1b\[[0-9;:]*[mK]")
# These are control characters, lone surrogates, and marks that reverse the text after them.
_UNPRINTABLE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069"
_IN_LINES = re.compile(f"[{_UNPRINTABLE}]")
_IN_ONE_LINE = re.compile(rf"[{_UNPRINTABLE}\t\n]")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def first_few(names: Iterable[str]) -> str:
    first = list(itertools.islice(names, _NAMES_SHOWN + 1))
    return ", ".join([*first[:-1], "..."] if len(first) > _NAMES_SHOWN else first)


def file_of(test: str) -> str:
    """Return the path with which a test's id, or an argument that names tests, begins."""
    return test.partition("::")[0]


def name_fixture(name: str, *, is_teardown: bool = False) -> str:
    """Return the name by which the suite's author knows it, such as `TestModel.setUpClass`."""
    if not (wrapper := _WRAPPER.fullmatch(name)):
        return name
    method, owner = wrapper.groups()
    if is_teardown:
        method = method.replace("setUp", "tearDown").replace("setup", "teardown")
    return f"{owner}.{method}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Return text such as "rank 1" or "ranks 0, 2-5"."""
    numbers = sorted(ranks)
    spans = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        span = [number for _, number in pairs]
        spans += [f"{span[0]}-{span[-1]}"] if len(span) > 2 else list(map(str, span))
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(spans)}"


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


def one_line(text: str) -> str:
    return text if text.isprintable() else _IN_ONE_LINE.sub(_escaped, text)


def lines(text: str) -> str:
    """Remove a terminal's colours, and put each state of a progress bar on its own line."""
    return _IN_LINES.sub(_escaped, re.sub("\r\n?", "\n", _COLOURS.sub("", text)))


def _escaped(found: re.Match[str]) -> str:
    return ascii(found[0])[1:-1]


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"

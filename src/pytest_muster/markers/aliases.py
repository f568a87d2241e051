"""`muster_markers`: a suite's own markers, read as `needs` and `ranks`."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pytest

from pytest_muster import options
from pytest_muster.markers.needs import Needs

_EXPECTED = "expected a line such as 'gpu2: needs(gpus=2)' or 'world_size: ranks'"


class Marker(NamedTuple):
    name: str  # "needs" or "ranks"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _parse(line: str) -> tuple[str, Marker]:
    marker, _, text = (part.strip() for part in line.partition(":"))
    try:
        node = ast.parse(text, mode="eval").body
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        name = ast.unparse(call.func)
        args = tuple(map(ast.literal_eval, call.args))
        kwargs = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(_EXPECTED) from None
    if not marker.isidentifier() or name not in ("needs", "ranks") or (name == "needs" and args):
        raise ValueError(_EXPECTED)
    if name == "needs":
        Needs().updated(kwargs)
    return marker, Marker(name, args, kwargs)


class MarkerAliases:
    def __init__(self, config: pytest.Config) -> None:
        self.meanings: dict[str, list[Marker]] = {}
        for marker, meaning in options.read_all(config, "markers", _parse):
            self.meanings.setdefault(marker, []).append(meaning)

    def translate(self, marks: Iterable[pytest.Mark]) -> Iterator[Marker]:
        """What each mark means to muster, in the same order."""
        for mark in marks:
            if mark.name in self.meanings:
                for name, args, kwargs in self.meanings[mark.name]:
                    # A marker's own arguments fill in what the mapping leaves open.
                    own_args = mark.args if name == "ranks" or not kwargs else ()
                    own_kwargs = {} if args or kwargs else dict(mark.kwargs)
                    yield Marker(name, args or own_args, kwargs | own_kwargs)
            elif mark.name in ("needs", "ranks"):
                yield Marker(mark.name, mark.args, dict(mark.kwargs))

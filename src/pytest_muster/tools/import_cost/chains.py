"""Who imported what, and where the time and memory went."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

Chain = tuple[str, ...]  # outermost import first; empty for the statement itself

_SHARE = 0.05
_MOST_CHAINS = 5
_NEGLIGIBLE = {"seconds": 0.001, "memory_bytes": 2**20}


class Import(NamedTuple):
    name: str
    importer: int  # its position, which is always an earlier one; -1 for the statement
    seconds: float  # this and the memory include the imports below it
    memory_bytes: int
    worked: bool


class Weight(NamedTuple):
    chain: Chain
    amount: float


def tidy(names: Sequence[str]) -> Chain:
    """`import a.b` loads `a` first, which is no doing of `a.b`."""
    pairs = zip_longest(names, names[1:])
    return tuple(name for name, then in pairs if not (then and name.startswith(f"{then}.")))


def chain_at(imports: Sequence[Import], position: int) -> Chain:
    names = []
    while position >= 0:
        names.append(imports[position].name)
        position = imports[position].importer
    return tidy(names[::-1])


def heaviest(
    imports: Sequence[Import], measure: Literal["seconds", "memory_bytes"], total: float
) -> list[Weight]:
    """The deepest imports that each take a share of `total`, with nothing counted twice."""
    least = max(total * _SHARE, _NEGLIGIBLE[measure])
    claimed = [0.0] * (len(imports) + 1)  # by chains below each import; the last is the statement's
    found = []
    for position, each in reversed(list(enumerate(imports))):
        rest = getattr(each, measure) - claimed[position]
        if rest >= least:
            found.append(Weight(chain_at(imports, position), rest))
            claimed[position] += rest
        claimed[each.importer] += claimed[position]
    return sorted(found, key=lambda weight: -weight.amount)[:_MOST_CHAINS]


def format_chain(chain: Chain) -> str:
    return " -> ".join(chain) or "the statement itself"

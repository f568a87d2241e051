"""What a statement costs, and which chains of imports the time and memory went to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal, NamedTuple

from pytest_muster.util.sizes import format_size
from pytest_muster.util.text import counted

Chain = tuple[str, ...]  # outermost import first; empty for the statement itself

_SHARE = 0.05
_MOST_CHAINS = 5
_NEGLIGIBLE = {"seconds": 0.001, "memory_bytes": 2**20}


class TracedImport(NamedTuple):
    name: str
    importer: int  # the position of an earlier import, or -1 for the statement
    seconds: float  # This and the memory include the imports below it.
    memory_bytes: int
    worked: bool


class Weight(NamedTuple):
    chain: Chain
    amount: float


def tidy(names: Sequence[str]) -> Chain:
    """Drop `a.b` before `a`: Python loads the package first, and `a.b` is not to blame."""
    pairs = zip_longest(names, names[1:])
    return tuple(name for name, then in pairs if not (then and name.startswith(f"{then}.")))


def chain_at(imports: Sequence[TracedImport], position: int) -> Chain:
    names = []
    while position >= 0:
        names.append(imports[position].name)
        position = imports[position].importer
    return tidy(names[::-1])


def heaviest(
    imports: Sequence[TracedImport], measure: Literal["seconds", "memory_bytes"], total: float
) -> list[Weight]:
    """The deepest imports that each take a share of `total`, with nothing counted twice."""
    least = max(total * _SHARE, _NEGLIGIBLE[measure])
    # This is the amount that chains below each import have taken. The statement's comes last.
    claimed = [0.0] * (len(imports) + 1)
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


@dataclass(frozen=True)
class Baseline:
    """A bare interpreter: the time to start and end it, and what it holds."""

    seconds: float
    peak_memory_bytes: int
    modules: frozenset[str] = field(repr=False)


@dataclass(frozen=True)
class ImportCost:
    """Time and memory are medians, net of the baseline. `modules` is all that ends up loaded."""

    statement: str
    seconds: float
    peak_memory_bytes: int
    cuda_chain: Chain | None
    baseline: Baseline = field(repr=False)
    modules: frozenset[str] = field(repr=False)
    samples: tuple[float, ...] = field(repr=False)  # the seconds of each run
    has_cuda_driver: bool = field(repr=False)
    _imports: Sequence[TracedImport] = field(repr=False)

    @property
    def started_cuda(self) -> bool:
        return self.cuda_chain is not None

    def chain_to(self, module: str) -> Chain | None:
        """The imports that led to `module` or a part of it. None if it is not loaded."""
        inside = f"{module}."
        if not any(f"{name}.".startswith(inside) for name in self.modules):
            return None
        for position, each in enumerate(self._imports):
            if each.worked and f"{each.name}.".startswith(inside):
                return chain_at(self._imports, position)
        return (module,)  # It was there from the start, or was put into sys.modules by hand.

    def slowest_chains(self) -> list[Weight]:
        return heaviest(self._imports, "seconds", self.seconds)

    def largest_chains(self) -> list[Weight]:
        return heaviest(self._imports, "memory_bytes", self.peak_memory_bytes)

    def __str__(self) -> str:
        baseline, added = self.baseline, len(self.modules - self.baseline.modules)
        lines = [
            f"{self.statement}: {self.seconds:.3f} s, {format_size(self.peak_memory_bytes)},"
            f" {counted(added, 'module')}",
            f"  beyond a bare interpreter's {baseline.seconds:.3f} s"
            f" and {format_size(baseline.peak_memory_bytes)}",
        ]
        weights = [(f"{amount:.3f} s", chain) for chain, amount in self.slowest_chains()]
        weights += [(format_size(amount), chain) for chain, amount in self.largest_chains()]
        lines += [f"{amount:>12}  {format_chain(chain)}" for amount, chain in weights]
        if self.cuda_chain is not None:
            lines.append(f"  CUDA is started by {format_chain(self.cuda_chain)}")
        return "\n".join(lines)

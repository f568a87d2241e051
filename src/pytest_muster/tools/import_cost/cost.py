"""What a statement costs, as tests and the command see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_muster.tools.import_cost.chains import (
    Chain,
    Import,
    Weight,
    chain_at,
    format_chain,
    heaviest,
)
from pytest_muster.util.sizes import format_size
from pytest_muster.util.text import counted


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
    _imports: Sequence[Import] = field(repr=False)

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
        return (module,)  # there from the start, or put into sys.modules by hand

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

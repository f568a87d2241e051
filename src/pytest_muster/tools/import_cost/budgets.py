"""Limits on what an import may cost, from the command line and from pyproject.toml."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_muster.tools.import_cost.cost import ImportCost, format_chain
from pytest_muster.tools.import_cost.measure import as_statement, is_module_name
from pytest_muster.util.sizes import format_size, parse_size

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TABLE = "tool.muster.imports"


def _parse_time(value: object) -> float:
    text = str(value).strip()
    with contextlib.suppress(ValueError):
        seconds = float(text[:-2]) / 1000 if text.endswith("ms") else float(text.removesuffix("s"))
        if 0 <= seconds < math.inf:
            return seconds
    raise ValueError(f"expected a time such as 0.5, 2s or 300ms, got {value!r:.80}")


def _parse_modules(value: object) -> tuple[str, ...]:
    texts: list[Any] = value if isinstance(value, list) else [value]
    if all(isinstance(text, str) for text in texts):
        names = tuple(name for text in texts for name in text.replace(",", " ").split())
        if all(map(is_module_name, names)):
            return names
    raise ValueError(f"expected names of modules, as they are imported, got {value!r:.80}")


def _parse_switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, got {value!r:.80}")
    return value


PARSERS: dict[str, Callable[[Any], Any]] = {
    "max-time": _parse_time,
    "max-memory": parse_size,
    "forbid": _parse_modules,
    "no-cuda": _parse_switch,
}


@dataclass(frozen=True)
class Budget:
    max_time: float | None = None
    max_memory: int | None = None
    forbid: tuple[str, ...] = ()
    no_cuda: bool = False

    def with_limits(self, limits: Mapping[str, object], source: str) -> Budget:
        """Each limit replaces this budget's own, but forbidden modules add up."""
        budget = self
        for key, value in limits.items():
            if (parse := PARSERS.get(key.replace("_", "-"))) is None:
                raise ValueError(f"{source}{key} is unknown; expected {', '.join(PARSERS)}")
            try:
                parsed = parse(value)
            except ValueError as error:
                raise ValueError(f"{source}{key}: {error}") from None
            if key == "forbid":
                parsed = tuple(dict.fromkeys(self.forbid + parsed))
            budget = replace(budget, **{key.replace("-", "_"): parsed})
        return budget

    def breaches(self, cost: ImportCost) -> list[str]:
        found = []
        if self.max_time is not None and cost.seconds > self.max_time:
            found.append(f"takes {cost.seconds:.3f} s, over the budget of {self.max_time:g} s")
        if self.max_memory is not None and cost.peak_memory_bytes > self.max_memory:
            needed, allowed = format_size(cost.peak_memory_bytes), format_size(self.max_memory)
            found.append(f"needs {needed}, over the budget of {allowed}")
        for module in self.forbid:
            if (chain := cost.chain_to(module)) is not None:
                found.append(f"loads {module}, which is forbidden: {format_chain(chain)}")
        if self.no_cuda and cost.cuda_chain is not None:
            found.append(f"starts CUDA: {format_chain(cost.cuda_chain)}")
        return found


def find_pyproject(start: Path) -> Path | None:
    candidates = (folder / "pyproject.toml" for folder in (start, *start.parents))
    return next((path for path in candidates if path.is_file()), None)


def read_budgets(pyproject: Path) -> tuple[Budget, dict[str, Budget]]:
    """The budget for any statement, and those of the statements that have a table."""
    try:
        table = tomllib.loads(pyproject.read_text(encoding="utf-8-sig"))
        for key in TABLE.split("."):
            if not isinstance(table := table.get(key, {}), dict):
                raise ValueError(f"[{TABLE}] must be a table, with a table for each module")
        common = Budget().with_limits(_limits(table), f"[{TABLE}] ")
        return common, _budgets_in(table, "", common)
    except OSError as error:
        raise ValueError(f"cannot read {pyproject}: {error.strerror}") from None
    except RecursionError:
        raise ValueError(f"{pyproject}: is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{pyproject}: {error}") from None


def _limits(table: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in table.items() if not isinstance(value, dict)}


def _budgets_in(table: Mapping[str, object], package: str, common: Budget) -> dict[str, Budget]:
    found: dict[str, Budget] = {}
    for key, inner in table.items():
        if not isinstance(inner, dict):
            continue
        # Without quotes around it, TOML makes a table within a table of `mylib.cli`.
        name, limits = package + key, _limits(inner)
        budgets = {}
        if limits or not inner:
            budgets[as_statement(name)] = common.with_limits(limits, f"[{TABLE}.{name}] ")
        budgets |= _budgets_in(inner, f"{name}.", common)
        if twice := found.keys() & budgets.keys():
            raise ValueError(f"there are two tables for `{twice.pop()}`")
        found |= budgets
    return found

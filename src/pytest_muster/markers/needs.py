"""The arguments of the `needs` marker."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from pytest_muster.util.sizes import parse_size


@dataclasses.dataclass(frozen=True)
class Needs:
    """For each rank. None means undeclared."""

    gpus: int | None = None
    gpu_memory: int | None = None  # on each GPU
    memory: int | None = None
    cpus: int | None = None
    locks: frozenset[str] = frozenset()
    exclusive: bool = False
    isolated: bool = False

    def updated(self, arguments: Mapping[str, object]) -> Needs:
        """With these arguments in place of the present ones. Locks add up."""
        values = {}
        for name, value in arguments.items():
            if name not in _PARSERS:
                raise ValueError(
                    f"needs() has no argument {name!r}; it takes {', '.join(_PARSERS)}"
                )
            if value is not None:
                try:
                    values[name] = _PARSERS[name](value)
                except ValueError as error:
                    raise ValueError(f"needs({name}={value!r}): {error}") from None
        values["locks"] = self.locks | values.get("locks", frozenset())
        return dataclasses.replace(self, **values)


def _whole_number(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise ValueError(f"expected a whole number, {least} or more")
        return value

    return parse


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected True or False")
    return value


def _locks(value: object) -> frozenset[str]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(name, str) for name in names
    ):
        raise ValueError("expected a name or a list of names")
    return frozenset(names)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "gpus": _whole_number(0),
    "gpu_memory": parse_size,
    "memory": parse_size,
    "cpus": _whole_number(1),
    "locks": _locks,
    "exclusive": _switch,
    "isolated": _switch,
}

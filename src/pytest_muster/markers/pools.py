"""The sizes of MPI pools and Ray clusters, and the cores that their tests lease."""

from __future__ import annotations

import pytest

from pytest_muster import options
from pytest_muster.compat.pytest_collection import uses_ours

POOL = "mpi_pool_executor"
RAY = "ray_cluster"
_MOST = 1024  # More processes than this on one host must be a typing mistake.
_EXPECTED = f"expected a whole number from 1 to {_MOST}"


def _parse_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MOST):
        raise ValueError(_EXPECTED)
    return int(text)


def _parse_counts(text: str) -> list[int]:
    return [_parse_count(word) for word in text.replace(",", " ").split()]


def check_pool_size(size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, int) or not 1 <= size <= _MOST:
        raise ValueError(f"{size!r} is not a size for {POOL}; {_EXPECTED}")
    return size


def pool_sizes(config: pytest.Config) -> list[int]:
    lines = options.read_all(config, "mpi_pool_sizes", _parse_counts)
    return list(dict.fromkeys(size for line in lines for size in line)) or [2, 4, 8]


def pool_size(item: pytest.Item) -> object:
    """The pool size as the test gave it, which may be invalid. None if it uses no pool."""
    if not uses_ours(item, POOL):
        return None
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return parameters[POOL] if POOL in parameters else pool_sizes(item.config)[0]


def ray_cpus(config: pytest.Config) -> int:
    return options.read(config, "ray_cpus", _parse_count, 2)


def leased_cpus(item: pytest.Item) -> int | None:
    """The default for `needs(cpus=)`: a core for each process of the test's pool or cluster."""
    size = pool_size(item)
    cpus = size if isinstance(size, int) and size > 0 else 0
    if uses_ours(item, RAY):
        cpus = max(cpus, ray_cpus(item.config))
    return cpus or None

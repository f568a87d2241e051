"""Watching and comparing environment variables."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pytest_muster.frameworks import threads

Changes = dict[str, str | None]  # None: removed
EVERY = "="  # No variable can have this name.

# These are set by pytest or by an import itself, or are applied anew in each worker.
_IMMATERIAL = frozenset({
    "PYTEST_CURRENT_TEST", "PYTEST_VERSION", "TORCHINDUCTOR_CACHE_DIR", "CUDA_VISIBLE_DEVICES",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING", "KMP_DUPLICATE_LIB_OK", *threads.VARIABLES,
})  # fmt: skip
# Native code reads these only when it starts to communicate, and never as it is loaded.
_NOT_READ_AT_LOAD = re.compile(
    r"(PYTEST|TORCHELASTIC|COVERAGE|PMIX?|OMPI|PRTE|HYDRA|MPIR|MPICH|MPIEXEC|GFORKER)_.*"
    r"|((LOCAL|ROLE|GROUP|NODE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|(GLOO|NCCL)_SOCKET_IFNAME|no_grpc_proxy"
)


@contextlib.contextmanager
def watched(
    on_read: Callable[[str], None] | None = None, on_write: Callable[[str], None] | None = None
) -> Iterator[None]:
    """Tell of each variable that is looked up, or set, through `os.environ`.

    Going through all variables is told as a read of `EVERY`.
    """
    environ: Any = os.environ
    plain = type(environ)

    def telling(listener: Callable[[str], None], method: Callable[..., object]) -> object:
        def told(self: object, *arguments: str) -> object:
            listener(arguments[0] if arguments else EVERY)
            return method(self, *arguments)

        return told

    methods = {
        "__getitem__": on_read, "__iter__": on_read,
        "__setitem__": on_write, "__delitem__": on_write,
    }  # fmt: skip
    overrides = {
        name: telling(tell, getattr(plain, name)) for name, tell in methods.items() if tell
    }
    environ.__class__ = type(plain.__name__, (plain,), overrides)
    try:
        yield
    finally:
        environ.__class__ = plain


def raw() -> dict[bytes, bytes]:
    """The live variables, undecoded: quick to compare, and unseen by `watched`."""
    environ: Any = os.environ
    variables: dict[bytes, bytes] = environ._data
    return variables


def snapshot() -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in raw().items()}


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    return {
        name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)
    }


def apply(wanted: Mapping[str, str | None]) -> Changes:
    """Set and remove variables. Returns the changes that undo it."""
    undo = {name: os.environ.get(name) for name in wanted if os.environ.get(name) != wanted[name]}
    for name in undo:
        if (value := wanted[name]) is None:
            del os.environ[name]
        else:
            os.environ[name] = value
    return undo


def material(names: Iterable[str]) -> list[str]:
    return sorted(name for name in set(names) - _IMMATERIAL if not name.startswith("MUSTER_"))


def may_be_read_natively(name: str) -> bool:
    """Python does not see native code read a variable, so any counts that is not known unread."""
    return not _NOT_READ_AT_LOAD.fullmatch(name)

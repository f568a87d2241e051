"""Watches, compares and sets environment variables."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from pytest_muster.frameworks import threads
from pytest_muster.machine import gpus

Changes = dict[str, str | None]  # None means that the variable was removed.
ALL_VARIABLES = "="  # No variable can have this name.

# A change in these makes no module stale: pytest or an import sets them, or each worker applies
# them again.
_IGNORED = frozenset({
    "PYTEST_CURRENT_TEST", "PYTEST_VERSION", "TORCHINDUCTOR_CACHE_DIR", *gpus.VARIABLES,
    "TORCH_NCCL_ASYNC_ERROR_HANDLING", "KMP_DUPLICATE_LIB_OK", *threads.VARIABLES,
})  # fmt: skip
# Native code reads these only when it starts to communicate, and never as it is loaded.
_NOT_READ_AT_LOAD = re.compile(
    r"(PYTEST|TORCHELASTIC|COVERAGE|PMIX?|OMPI|PRTE|HYDRA|MPIR|MPICH|MPIEXEC|GFORKER)_.*"
    r"|((LOCAL|ROLE|GROUP|NODE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|(GLOO|NCCL)_SOCKET_IFNAME|no_grpc_proxy"
    # These belong to the shell and its terminal.
    r"|_|(OLD)?PWD|SHLVL|COLUMNS|LINES|WINDOWID|TMUX_PANE|GPG_TTY|SSH_(CLIENT|CONNECTION|TTY)"
)


@contextlib.contextmanager
def watched(
    on_read: Callable[[str], None] | None = None,
    on_write: Callable[[str], None] | None = None,
    ignored: Container[str] = (),
) -> Iterator[None]:
    """Call the listeners with each name that is read or written through `os.environ`.

    Iterating over the environment counts as a read of `ALL_VARIABLES`.
    """
    plain = type(os.environ)

    def wrap(listener: Callable[[str], None], method: Callable[..., object]) -> object:
        def notifying(self: object, *arguments: str) -> object:
            if (name := arguments[0] if arguments else ALL_VARIABLES) not in ignored:
                listener(name)
            return method(self, *arguments)

        return notifying

    methods = {
        "__getitem__": on_read, "__iter__": on_read,
        "__setitem__": on_write, "__delitem__": on_write,
    }  # fmt: skip
    overrides = {name: wrap(call, getattr(plain, name)) for name, call in methods.items() if call}
    with _overriding(overrides):
        yield


@contextlib.contextmanager
def corrected(
    correct: Callable[[str, str], str], after_removal: Callable[[str], None]
) -> Iterator[None]:
    """Set each variable to what `correct` makes of its name and value."""
    plain = type(os.environ)

    def set_variable(self: Any, name: str, value: str) -> None:
        plain.__setitem__(self, name, correct(name, value) if isinstance(value, str) else value)

    def remove(self: Any, name: str) -> None:
        plain.__delitem__(self, name)
        after_removal(name)

    with _overriding({"__setitem__": set_variable, "__delitem__": remove}):
        yield


@contextlib.contextmanager
def _overriding(methods: dict[str, object]) -> Iterator[None]:
    environ: Any = os.environ
    plain = type(environ)
    environ.__class__ = type(plain.__name__, (plain,), methods)
    try:
        yield
    finally:
        environ.__class__ = plain


def raw() -> dict[bytes, bytes]:
    """The live variables as bytes. They are quick to compare, and `watched` does not see them."""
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


def significant(names: Iterable[str]) -> list[str]:
    return sorted(name for name in set(names) - _IGNORED if not name.startswith("MUSTER_"))


def may_be_read_natively(name: str) -> bool:
    """Python cannot see what native code reads, so only known exceptions count as unread."""
    return not _NOT_READ_AT_LOAD.fullmatch(name)

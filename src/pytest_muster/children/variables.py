"""Which variables a template and its children must have in common."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping

from pytest_muster.frameworks import threads
from pytest_muster.machine import gpus
from pytest_muster.startup import environment

_USES_OF_TEXT = (
    "__int__", "__eq__", "__hash__", "__add__", "__format__", "__str__", "__getitem__",
    "__contains__", "split", "strip", "lower",
)  # fmt: skip
COVERAGE = ("COVERAGE_PROCESS_", "COV_CORE_")  # These start a measurement as Python starts.


def of_this_process() -> dict[str, str]:
    """Returns what a new process would inherit, which has more than `os.environ` after `putenv`."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    return parse(itertools.takewhile(bool, map(entries.__getitem__, itertools.count())))


def parse(entries: Iterable[bytes]) -> dict[str, str]:
    return {name: value for name, _, value in (os.fsdecode(e).partition("=") for e in entries)}


def may_be_read_unseen(name: str) -> bool:
    """Returns whether the interpreter's start or a native library's may depend on a variable."""
    is_read_later = name in gpus.VARIABLES or name.startswith(("MUSTER_", *COVERAGE))
    return not is_read_later and environment.may_be_read_natively(name)


def may_change_a_library(name: str) -> bool:
    """Unlike a worker, a child does not apply the thread counts again after an import."""
    is_significant = name in threads.VARIABLES or bool(environment.significant([name]))
    return is_significant and may_be_read_unseen(name)


def unseen() -> set[tuple[str, str]]:
    """Returns the variables that were set behind the back of `os.environ`."""
    return of_this_process().items() - environment.snapshot().items()


def changed(before: Mapping[str, str], changes: environment.Changes) -> dict[str, str]:
    return {name: value for name, value in {**before, **changes}.items() if value is not None}


@functools.cache
def set_at_start() -> environment.Changes:
    """Python may set LC_CTYPE as it starts, and a .pth file anything. A template asks first."""
    return environment.changes(given_at_start(), environment.snapshot())


def given_at_start() -> dict[str, str]:
    with open("/proc/self/environ", "rb") as file:
        return parse(filter(None, file.read().split(b"\0")))


def at_start(given: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that a program finds in an interpreter that was given these."""
    return changed(given, set_at_start())


def use(given: Mapping[str, str]) -> None:
    environment.apply(environment.changes(environment.snapshot(), at_start(given)))


@contextlib.contextmanager
def watching_scans() -> Iterator[set[str]]:
    """Yields a set that afterwards has the variables that `os.environ.items()` has given away.

    Many libraries, tqdm among them, go through all variables in search of their own. That must not
    count as reading those that differ for every child, such as PYTEST_CURRENT_TEST.
    """
    used: set[str] = set()
    given: list[weakref.ref[object]] = []

    def noting(method: str) -> Callable[..., object]:
        def note(value: str, *arguments: object) -> object:
            used.update(environment.snapshot())
            return (
                int(str.__str__(value))
                if method == "__int__"
                else getattr(str, method)(value, *arguments)
            )

        return note

    methods = {name: noting(name) for name in _USES_OF_TEXT}
    watched = type(
        "str", (str,), {**methods, "__reduce__": lambda value: (str, (str.__str__(value),))}
    )

    def items() -> Iterable[tuple[str, str]]:
        now = environment.snapshot()
        found = {n: now[n] if may_be_read_unseen(n) else watched(now[n]) for n in os.environ}
        given.extend(weakref.ref(value) for value in found.values() if type(value) is watched)
        return found.items()

    vars(os.environ)["items"] = items
    try:
        yield used
    finally:
        del vars(os.environ)["items"]
        if any(value() is not None for value in given):
            used.update(environment.snapshot())

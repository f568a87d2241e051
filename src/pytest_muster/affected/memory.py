"""Tells whether a test has left something behind, such as a cached result or a singleton.

No tracer sees the code behind a value that an earlier test has computed. But such a value has to be
kept somewhere, so some object that the project can reach then refers to another than before.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Callable, Sequence
from itertools import compress
from time import process_time
from types import CodeType, FrameType, FunctionType, GenericAlias, ModuleType, UnionType

from pytest_muster.compat.cpython import namespace

_MOST_REFERENCES = 500_000
_POINTER = ctypes.sizeof(ctypes.c_void_p)
# The objects of these packages change with every test, or cache only what Python computes.
_MACHINERY = frozenset({
    "_abc", "_frozen_importlib", "_frozen_importlib_external", "_io", "_pytest", "logging", "os",
    "pathlib", "pluggy", "pytest", "pytest_muster", "re", "typing",
})  # fmt: skip
_LEAVES = (ModuleType, CodeType, FrameType, GenericAlias, UnionType)
_HAS_REFERENCES = 1 << 14  # Py_TPFLAGS_HAVE_GC


class Reachable:
    """Owns the addresses of all that some objects refer to. It keeps none of that alive."""

    def __init__(self, is_project: Callable[[str], object]) -> None:
        """`is_project` is given the name of a module."""
        self._is_project = is_project
        # For each distance from the roots: the addresses, and which of those objects to follow.
        self._levels: list[tuple[bytes, bytes]] | None = None
        self._attributes: list[dict[str, object]] = []  # of the functions that had none
        self._seconds = 0.0

    def has_changed(self, roots: Sequence[object]) -> bool:
        """Compare with the last call. In doubt, something has changed."""
        if self._is_as_before(roots):
            return False
        # A project that changes with every test would otherwise spend its time here.
        self._levels, began = None, process_time()
        if self._seconds < 0.1 + began / 50:
            self._levels = self._survey(roots)
            self._seconds += process_time() - began
        return True

    def _is_as_before(self, roots: Sequence[object]) -> bool:
        found = tuple(roots)
        for addresses, followed in self._levels or ():
            if _addresses(found) != addresses:
                return False
            found = tuple(gc.get_referents(*compress(found, followed)))
        return self._levels is not None and not found and not any(self._attributes)

    def _survey(self, roots: Sequence[object]) -> list[tuple[bytes, bytes]] | None:
        address = object.__hash__  # `id` would call the audit hooks.
        levels, found, count, self._attributes = [], tuple(roots), 0, []
        modules = list(sys.modules.values())
        seen = {*map(address, map(namespace, modules))}
        seen |= {address(sys.modules), address(sys.path_importer_cache)}
        kinds: dict[int, bool] = {}
        while found:
            if (count := count + len(found)) > _MOST_REFERENCES:
                return None
            followed = bytearray(len(found))
            for place, each in enumerate(found):
                kind = type(each)
                if (is_open := kinds.get(key := address(kind))) is None:
                    is_open = kinds[key] = _is_open(kind)
                if is_open and (key := address(each)) not in seen:
                    seen.add(key)
                    followed[place] = self._is_followed(each, seen)
            levels.append((_addresses(found), bytes(followed)))
            found = tuple(gc.get_referents(*compress(found, followed)))
        return levels

    def _may_change(self, value: object) -> bool:
        is_class = issubclass(type(value), type)
        return bool(self._is_project(_module_of(value))) if is_class else _is_open(type(value))

    def _is_followed(self, value: object, seen: set[int]) -> bool:
        if type(value) is tuple or type(value) is frozenset:  # Only their members can change.
            members = (each for each in value if object.__hash__(each) not in seen)
            return any(map(self._may_change, members))
        if type(value) is not FunctionType:
            return not issubclass(type(value), type) or self._may_change(value)
        if value.__code__.co_freevars not in ((), ("__class__",)):  # It may be a decorator's cache.
            return True
        if not self._is_project(str(value.__module__)):
            return False
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        if vars(value) or any(map(self._may_change, defaults)):
            return True
        self._attributes.append(
            vars(value)
        )  # Most functions are like this, which is quick to check.
        return False


def _module_of(kind: object) -> str:
    try:
        return str(vars(type)["__module__"].__get__(kind))
    except AttributeError:
        return ""


def _is_open(kind: type) -> bool:
    if not kind.__flags__ & _HAS_REFERENCES or issubclass(kind, _LEAVES):
        return False
    return _module_of(kind).partition(".")[0] not in _MACHINERY


def _addresses(objects: tuple[object, ...]) -> bytes:
    """A tuple ends with its pointers. Copying them is fifty times as fast as calling `id`."""
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * _POINTER)

"""Matches the tests that a worker collected for itself to the controller's numbers.

An id such as `config3` gives only a position, and a set has another order in each process. So a
test's parameters are described as plain data, by which another process can recognise them.
"""

from __future__ import annotations

import copyreg
import functools
import itertools
import os
import re
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

import pytest

from pytest_muster.compat.cpython import namespace
from pytest_muster.config.ids import bare_id
from pytest_muster.protocol.spec import Description, Features, Invocation

GENERATED = "<function>"  # This stands where the name of an argument would.
_MOST_PARTS = 96
_MOST_ELEMENTS = 32
_SHORT = 40
_AS_THEY_ARE = (int, bool, type(None))


def _function(test: str) -> str:
    return test.partition("[")[0]


def _without_addresses(test: str) -> str:
    return re.sub(r"0x[0-9a-f]+", "", test)


def match(
    invocation: Invocation, selected: Sequence[pytest.Item], deselected: Sequence[pytest.Item]
) -> tuple[list[pytest.Item | None], list[str]]:
    """Returns the item for each of the controller's tests, and the tests that it lacks."""
    by_id: defaultdict[str, deque[pytest.Item]] = defaultdict(deque)
    for item in *selected, *deselected:
        by_id[bare_id(item)].append(item)
    wanted = [*invocation.tests, *invocation.deselected]
    found = [by_id[test].popleft() if by_id.get(test) else None for test in wanted]

    # Ids made of addresses, times or random numbers differ in each process. Go by position.
    # On another machine, ids may differ in earnest, as when they name its devices.
    kind = _without_addresses if invocation.must_match else _function
    missing: defaultdict[str, list[int]] = defaultdict(list)
    for number, test in enumerate(wanted):
        if found[number] is None:
            missing[kind(test)].append(number)
    taken = set(found)
    spare: defaultdict[str, list[pytest.Item]] = defaultdict(list)
    for item in *selected, *deselected:
        if item not in taken:
            spare[kind(bare_id(item))].append(item)
    for function, numbers in missing.items():
        if len(numbers) == len(spare[function]):
            for number, item in zip(numbers, spare[function], strict=True):
                found[number] = item

    _follow_parameters(wanted, invocation.parameters, found)
    taken = set(found)
    return found[: len(invocation.tests)], [bare_id(item) for item in selected if item not in taken]


def _follow_parameters(
    tests: list[str], wanted: list[Description], found: list[pytest.Item | None]
) -> None:
    """Where an id stands for another object here, swap the items of that test function."""
    numbers = [number for number, item in enumerate(found) if item and wanted[number]]
    ours = dict(zip(numbers, describe(filter(None, map(found.__getitem__, numbers))), strict=True))
    differing: defaultdict[str, list[int]] = defaultdict(list)
    for number in numbers:
        if ours[number] != wanted[number]:
            function = _function(tests[number])
            is_generated = GENERATED in dict(wanted[number])
            differing[function.rpartition("::")[0] if is_generated else function].append(number)
    for group in differing.values():
        keys, our_keys = _keys([wanted[n] for n in group], [ours[n] for n in group])
        if Counter(keys) != Counter(our_keys):
            continue
        moved = [place for place, key in enumerate(keys) if key != our_keys[place]]
        by_key = defaultdict(list)
        for place in reversed(moved):
            by_key[our_keys[place]].append(found[group[place]])
        for place in moved:
            found[group[place]] = by_key[keys[place]].pop()


def _keys(*sides: list[Description]) -> list[list[tuple[object, ...]]]:
    """Returns each test's features, without those that differ between processes."""
    tables = [
        [{(name, path): value for name, each in test for path, value in each} for test in side]
        for side in sides
    ]
    paths = dict.fromkeys(path for row in tables[0] for path in row)
    columns = {p: [Counter(row.get(p) for row in table) for table in tables] for p in paths}
    steady = [path for path, (theirs, ours) in columns.items() if theirs == ours]
    return [[tuple(map(row.get, steady)) for row in table] for table in tables]


def describe(items: Iterable[pytest.Item]) -> list[Description]:
    known: dict[int, Features] = {}  # Many tests share a value, and the items keep it alive.

    def features(value: object) -> Features:
        if id(value) not in known:
            known[id(value)] = _features(value)
        return known[id(value)]

    return [tuple((name, features(value)) for name, value in _inputs(item)) for item in items]


def _inputs(item: pytest.Item) -> Iterator[tuple[str, object]]:
    if callspec := getattr(item, "callspec", None):
        yield from callspec.params.items()
    function = getattr(vars(item).get("_obj"), "__func__", vars(item).get("_obj"))
    # A test that a loop has made has its object in its closure or its defaults.
    if type(function) is FunctionType and function.__name__ != getattr(item, "originalname", ""):
        yield GENERATED, function


def _features(value: object) -> Features:
    found: list[tuple[str, object]] = []
    waiting = deque([("", value)])
    while waiting and len(found) < _MOST_PARTS:
        path, part = waiting.popleft()
        try:
            found.append((path, _summary(part)))
            inner = itertools.islice(_parts(part), _MOST_ELEMENTS)
            waiting += ((f"{path}.{name}", each) for name, each in inner)
        except Exception:  # A suite's object may refuse anything.
            continue
    return tuple(found)


def _summary(value: Any) -> object:
    """It calls no method that the suite has written, as that could do anything."""
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is str:
        return value if len(value) <= _SHORT else zlib.crc32(value.encode(errors="replace"))
    if issubclass(kind, type | BuiltinFunctionType | ModuleType):
        return namespace(value).get("__name__") or value.__qualname__
    if kind is FunctionType:
        return value.__qualname__, value.__code__.co_firstlineno
    if issubclass(kind, set | frozenset):
        return _summary(" ".join(sorted(str(_summary(each)) for each in value)))
    if issubclass(kind, list | tuple | dict | MethodType | functools.partial):
        return kind.__qualname__
    if kind.__module__.startswith("pathlib"):
        return _summary(os.fspath(value))
    if hasattr(kind, "__dlpack__"):
        return _summary(f"{value.shape} {value.dtype} {_first_elements(value)}")
    if isinstance(kind.__repr__, WrapperDescriptorType):  # It is written in C.
        return _summary(re.sub(r"0x[0-9a-f]+", "", repr(value)))
    return kind.__qualname__


def _first_elements(array: Any) -> object:
    try:
        with memoryview(array) as view:
            return zlib.crc32(view.cast("B")[:4096])
    except (TypeError, ValueError, BufferError):
        return array.reshape(-1)[:8].tolist()


def _parts(value: Any) -> Iterator[tuple[object, object]]:
    kind = type(value)
    if kind in _AS_THEY_ARE or issubclass(kind, str | type | ModuleType):
        return
    if issubclass(kind, list | tuple):
        yield from enumerate((list if issubclass(kind, list) else tuple).__iter__(value))
    elif issubclass(kind, dict):
        yield from ((_summary(key), each) for key, each in dict.items(value))
    elif kind is FunctionType:
        yield "defaults", value.__defaults__
        yield from enumerate(cell.cell_contents for cell in value.__closure__ or ())
    elif kind is MethodType:
        yield from enumerate((value.__func__, value.__self__))
    elif issubclass(kind, functools.partial):
        yield from enumerate((value.func, value.args, value.keywords))
    # Public attributes come first, as frameworks put many private ones ahead of them.
    yield from sorted(namespace(value).items(), key=lambda each: str(each[0]).startswith("_"))
    for name in vars(copyreg)["_slotnames"](kind):
        yield name, object.__getattribute__(value, name)

"""Looks up what the run collected by the names that lists use, and explains missing names."""

from __future__ import annotations

import heapq
import os
import posixpath
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatch
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_muster.config.ids import bare_id, prefix
from pytest_muster.selection.entries import Arguments, Entry
from pytest_muster.util.text import file_of

# Suggestions take a few milliseconds each, and a list that is far out of date needs thousands.
_MOST_SHOWN = 50
_CANDIDATES_EACH_SIDE = 40


class Match(NamedTuple):
    """The tests that one name of an entry stands for."""

    entry: Entry
    name: str  # as in test ids; "" is the root directory
    tests: Sequence[int]  # positions in `Collected.items`


class Unmatched(NamedTuple):
    """An entry that matches no test, and a function that suggests similar names."""

    text: str
    suggest: Callable[[], list[str]] = list


def format_unmatched(title: str, entries: Sequence[Unmatched], verbose: bool) -> list[str]:
    lines = [f"{title}: {len(entries)}"] if entries else []
    for entry in entries[:_MOST_SHOWN]:
        lines += [f"  {entry.text}", *(f"    nearest: {name}" for name in entry.suggest())]
    if rest := entries[_MOST_SHOWN:]:
        more = f"  and {len(rest)} more; -v lists them"
        lines += [f"  {entry.text}" for entry in rest] if verbose else [more]
    return lines


class Collected:
    """Owns every test, deselected or not. They are sorted by id, so a name matches one slice."""

    def __init__(self, config: pytest.Config, items: Sequence[pytest.Item]) -> None:
        self.items = sorted(items, key=bare_id)
        self.ids = [bare_id(item) for item in self.items]
        self._root = config.rootpath
        # Names may be copied from a report, or be relative to a folder that the prefix ends in.
        parts = prefix(config).split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        # Names may also be relative to where pytest started, if the ini file is below that.
        if self._root.is_relative_to(config.invocation_params.dir):
            tails.append(self._root.relative_to(config.invocation_params.dir).as_posix())
        self._prefixes = [f"{tail}/" for tail in tails if not os.path.exists(self._root / tail)]
        self._paths: dict[str, str] = {}
        self._names: dict[str, Names] = {}

    def match(self, entry: Entry, arguments: Arguments | None) -> list[Match]:
        name = self.normalize(entry.name)
        tests = self.under(name)
        # Paths and the names of non-Python tests may hold spaces, so the whole text comes first.
        if tests or arguments is None:
            return [Match(entry, name, tests)]
        names = map(self.normalize, arguments.names)
        matches = [Match(entry, name, self._filter(self.under(name), arguments)) for name in names]
        # If an entry has several paths, its options need to leave tests in only one of them.
        return [match for match in matches if match.tests or not self.under(match.name)] or matches

    def normalize(self, name: str) -> str:
        path, separator, rest = name.partition("::")
        if path not in self._paths:
            self._paths[path] = self._normalize_path(path)
        return self._paths[path] + separator + rest

    def _normalize_path(self, path: str) -> str:
        path = posixpath.normpath(path.replace("\\", "/")) + "/"
        for start in (f"{self._root.as_posix()}/", "./", *self._prefixes):
            path = path.removeprefix(start)
        return path.rstrip("/")

    def under(self, name: str) -> Sequence[int]:
        if not name:
            return range(len(self.ids))
        _, separator, rest = name.partition("::")
        first = bisect_left(self.ids, name)
        if first < len(self.ids) and self.ids[first] == name:
            return range(first, bisect_right(self.ids, name, first))
        if "[" not in rest:
            return self._starting(name + "::") or self._starting(name + ("[" if separator else "/"))
        if rest.isascii():
            return ()
        function, _, parameters = name.partition("[")  # pytest escapes non-ASCII parameters.
        escaped = f"{function}[{parameters.encode('unicode_escape').decode()}"
        return self.under(escaped) if escaped != name else ()

    def _starting(self, text: str) -> range:
        first = bisect_left(self.ids, text)
        return range(first, bisect_left(self.ids, text[:-1] + chr(ord(text[-1]) + 1), first))

    def _filter(self, tests: Sequence[int], arguments: Arguments) -> Sequence[int]:
        for flag, value in arguments.exclusions:
            name = self.normalize(value)
            if flag == "--ignore":
                excluded = set(self.under(name))
            elif flag == "--deselect":
                excluded = set(self._starting(name) if name else tests)
            else:
                paths = (path for path in self._files_and_folders if fnmatch(path, name))
                excluded = {test for path in paths for test in self.under(path)}
            tests = [test for test in tests if test not in excluded]
        for holds in arguments.expressions.values():
            tests = [test for test in tests if holds(self.items[test])]
        return tests

    def explain(self, match: Match, place: str, suggestions: int) -> Unmatched:
        if match.name != match.entry.name and self.under(match.name):
            cause = f"its options leave no test in {match.name or '.'}"
            return Unmatched(f"{place}: {match.entry.name}: {cause}")
        return Unmatched(f"{place}: {match.name}", partial(self._nearest, match.name, suggestions))

    def _nearest(self, name: str, count: int) -> list[str]:
        # Matching the file, then the function, then the parameters keeps the candidates few.
        file, separator, rest = name.partition("::")
        if not separator:
            return get_close_matches(file, self._path_names.nearest(file, count), count)
        if not self._starting(f"{file}::"):
            close = get_close_matches(file, self._path_names.nearest(file, 3))
            file = next((path for path in close if self._starting(f"{path}::")), file)
        function, bracket, parameters = rest.partition("[")
        start = f"{file}::"
        functions = [start + name for name in self._names_after(start).nearest(function, count)]
        if not bracket or not functions:
            return functions
        start = f"{functions[0]}["
        cases = self._names_after(start).nearest(parameters, count)
        return [start + case for case in cases] or functions

    def _names_after(self, start: str) -> Names:
        """The classes and functions after `file::`, or the parameters after `function[`."""
        if start not in self._names:
            names = {self.ids[test][len(start) :] for test in self._starting(start)}
            if start.endswith("::"):
                names = _with_parents({name.partition("[")[0] for name in names}, "::")
            self._names[start] = Names(names)
        return self._names[start]

    @cached_property
    def _files_and_folders(self) -> set[str]:
        return _with_parents({file_of(test) for test in self.ids}, "/")

    @cached_property
    def _path_names(self) -> Names:
        return Names(self._files_and_folders)


def _with_parents(names: set[str], separator: str) -> set[str]:
    parents = names
    while parents := {name.rpartition(separator)[0] for name in parents} - {""}:
        names = names | parents
    return names


class CollectedPaths:
    """Owns the paths that pytest visited. They show if a name is wrong or outside this run."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._root = config.rootpath
        self._visited: set[str] = set()
        self._unreadable: set[str] = set()  # those that failed to import or were skipped whole
        self._near_unreadable: dict[str, bool] = {}
        self._absent: dict[str, bool] = {}
        self._searched: dict[str, bool] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        (self._visited if report.passed else self._unreadable).add(file_of(report.nodeid))

    def saw_all_of(self, name: str) -> bool:
        """Whether the run collected every test of the file or directory that holds `name`."""
        path = file_of(name)
        if path not in self._visited or self._is_unreadable(path) or self._last_failed_only:
            return False
        if path.endswith(".py"):
            return self._is_searched(path) or self._root / path not in self._partly_named
        return self._is_searched(path) and not self._ignores

    def is_absent(self, name: str) -> bool:
        path = file_of(name)
        if path not in self._absent:
            self._absent[path] = path not in self._visited and not os.path.exists(self._root / path)
        return self._absent[path]

    def is_deleted(self, name: str) -> bool:
        """Whether the path is missing from a place where the run would have found it."""
        return self.is_absent(name) and self._is_searched(file_of(name))

    def explains_absence(self, name: str) -> bool:
        """Whether the arguments, or a module's own skip or error, explain a missing test."""
        path = file_of(name)
        if self.is_absent(name) or self.saw_all_of(name):
            return False
        has_paths = self._config.args_source == pytest.Config.ArgsSource.ARGS
        narrowed = self._last_failed_only or self._ignores or self._is_unreadable(path)
        return narrowed or (has_paths and not self._is_searched(path))

    def _is_unreadable(self, path: str) -> bool:
        if path not in self._near_unreadable:
            self._near_unreadable[path] = any(
                f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/") or not path
                for other in self._unreadable
            )
        return self._near_unreadable[path]

    def _is_searched(self, path: str) -> bool:
        if path not in self._searched:
            full = self._root / path
            self._searched[path] = not self._wholly_named.isdisjoint([full, *full.parents])
        return self._searched[path]

    @cached_property
    def _wholly_named(self) -> set[Path]:
        return {self._absolute(name) for name in self._config.args if "::" not in name}

    @cached_property
    def _partly_named(self) -> set[Path]:
        return {self._absolute(file_of(name)) for name in self._config.args if "::" in name}

    def _absolute(self, path: str) -> Path:
        return Path(os.path.abspath(self._config.invocation_params.dir / path))

    @cached_property
    def _last_failed_only(self) -> bool:
        return bool(self._config.getoption("lf", False))

    @cached_property
    def _ignores(self) -> bool:
        return bool(self._config.getoption("ignore") or self._config.getoption("ignore_glob"))


class Names:
    """Owns a set of names. A typo spares one end, so only names with a similar end are compared."""

    def __init__(self, names: Iterable[str]) -> None:
        self._forwards = sorted(names)
        self._backwards = sorted(name[::-1] for name in self._forwards)

    def nearest(self, name: str, count: int = 1) -> list[str]:
        alike_at_end = (other[::-1] for other in _neighbours(name[::-1], self._backwards))
        candidates = sorted({*_neighbours(name, self._forwards), *alike_at_end})
        columns = enumerate(zip(name, *candidates[:1], *candidates[-1:], strict=False))
        shared = next((place for place, letters in columns if len(set(letters)) > 1), 0)
        wanted = _triples(name[shared:])

        # Likeness counts shared runs of three letters, because difflib is slow on long ids.
        def likeness(candidate: str) -> tuple[float, int]:
            triples = _triples(candidate[shared:])
            common = len(wanted & triples)
            return common / (len(wanted) + len(triples) - common), -abs(len(candidate) - len(name))

        return heapq.nlargest(count, candidates, key=likeness)


def _neighbours(name: str, names: list[str]) -> list[str]:
    start = max(
        0,
        min(
            bisect_left(names, name) - _CANDIDATES_EACH_SIDE, len(names) - 2 * _CANDIDATES_EACH_SIDE
        ),
    )
    return names[start : start + 2 * _CANDIDATES_EACH_SIDE]


def _triples(text: str) -> set[tuple[str, str, str]]:
    text = f"  {text.lower()} "
    return set(zip(text, text[1:], text[2:], strict=False))

"""Compares two snapshots, and says which marks each change reaches. In doubt, it reaches all."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_muster.affected import marks
from pytest_muster.affected.outline import Difference, difference
from pytest_muster.affected.snapshot import MISSING, UNKNOWN, Snapshot, permissions
from pytest_muster.affected.store import PassStore, as_bits, read_if

EVERY_TEST = -1  # It has every bit.
# Editors and tools write these, so they count only for the tests that read them.
_LEFT_BY_TOOLS = re.compile(
    r".*(\.(log|sw[a-p])|~|/(\.coverage(\..*)?|coverage\.(xml|json|lcov)|nohup\.out|\.DS_Store"
    r"|\.#.*|#.*#|\.testmondata.*))"
)
# These differ between two terminals or commands, so they too count only for their readers.
_OF_THE_SHELL = re.compile(
    r"_|(OLD)?PWD|SHLVL|WINDOWID|STY|GPG_TTY|PYTEST_CURRENT_TEST|XDG_SESSION_ID"
    r"|(SSH|TMUX|VSCODE|ITERM|KITTY|WEZTERM|GNOME_TERMINAL|TERM_SESSION|MUSTER)(_.*)?"
)
# Python or a library may read these unseen, even if the project reads them too.
_OF_LIBRARIES = re.compile(
    r"TZ|LANG|PATH|HOME|TMPDIR|(PY|LC_|LD_|G?OMP|KMP|MKL|OPENBLAS|NPY|CU|NV|NCCL|GLOO|HIP|ROC|HSA"
    r"|TORCH|ATEN|TRITON|JAX|XLA|TF_|HF_|TRANSFORMERS|RAY|UCX|MALLOC|SSL).*"
)


class Change(NamedTuple):
    reach: int  # the bits of the marks that it reaches
    reason: str


class Changes:
    """Owns the comparisons of the present snapshot with earlier ones."""

    def __init__(self, store: PassStore, now: Snapshot, root: str, reports: set[str]) -> None:
        """`reports` are files that the run itself writes."""
        self._store = store
        self._now = now
        self._root = os.path.join(root, "")
        self._outputs = reports | store.outputs
        self._difference = functools.cache(self._compare_sources)
        self._is_in_native_code = functools.cache(self._search_native_code)

    def since(self, then: Snapshot) -> list[Change]:
        now, places = self._now, self._store.places
        found = [Change(1 << bit, why) for why, bit in places.get(marks.ALWAYS, {}).items()]
        for change in self._each(then):
            found.append(change)
            if change.reach == EVERY_TEST:
                return found
        files = _differing(then.files, now.files) + self._differing_others(then)
        edited = [path for path in files if not self._is_output(path)]
        variables = _differing(then.variables, now.variables)
        edited += [f"${name}" for name in variables if not _OF_THE_SHELL.fullmatch(name)]
        for why, bit in places.get(marks.ANY_CHANGE, {}).items() if edited else ():
            found.append(Change(1 << bit, f"{self._shown(edited[0])} has changed, and {why}"))
        return found

    def _each(self, then: Snapshot) -> Iterator[Change]:
        now = self._now
        for part in _differing(then.context, now.context):
            yield Change(EVERY_TEST, f"{part} changed")
        for name in _differing(then.variables, now.variables):
            yield Change(self._reach_of_variable(name, then), f"the variable {name} has changed")
        for path in _differing(then.files, now.files):
            old, new = then.files.get(path, MISSING), now.files.get(path, MISSING)
            yield from self._in_the_project(path, old, new, path in then.read_unseen)
        for path in self._differing_others(then):
            users = self._bits(path, self._store.places.get(path, ()))
            yield from self._in_a_file(path, then.others[path], now.others[path], users)

    def _differing_others(self, then: Snapshot) -> list[str]:
        return _differing(then.others, {path: self._now.others[path] for path in then.others})

    def _shown(self, path: str) -> str:
        return path.removeprefix(self._root)

    def _bits(self, subject: str, details: Iterable[str]) -> int:
        places = self._store.places.get(subject, {})
        return as_bits(places[detail] for detail in details if detail in places)

    def _is_output(self, path: str) -> bool:
        is_output = path in self._outputs or _LEFT_BY_TOOLS.fullmatch(path)
        return bool(is_output) and not path.endswith(".py")

    def _in_the_project(self, path: str, old: str, new: str, is_unseen: bool) -> Iterator[Change]:
        name, details = self._shown(path), self._store.places.get(path, {})
        readers = self._bits(path, details)
        # A log that this suite does not write may as well be a sample for it.
        may_be_data = path.endswith(".log") and path not in self._outputs
        is_input = is_unseen and (may_be_data or path in self._store.outputs)
        if self._is_output(path) and not is_input:
            asked = [marks.STATUS, marks.PRESENCE] if MISSING in (old, new) else [marks.STATUS]
            lookers = self._bits(marks.SOME_FILE, asked if may_be_data else [])
            yield Change(readers | lookers, f"{name} has changed")
        elif MISSING in (old, new):  # Any test may have looked for it, or listed its folder.
            yield Change(EVERY_TEST, f"{name} is {'gone' if old else 'new'}")
        elif UNKNOWN not in (old, new) and permissions(old) != permissions(new):
            yield Change(EVERY_TEST, f"the permissions of {name} have changed")
        elif path.endswith(".py"):
            yield from self._in_a_file(path, old, new, EVERY_TEST)
        elif marks.READ in details and not is_unseen:
            yield Change(readers, f"{name} has changed")
            lookers = self._bits(marks.SOME_FILE, [marks.STATUS])
            yield Change(lookers, f"{name} has changed, and the test asks for a size or a time")
        else:
            yield Change(EVERY_TEST, f"{name} has changed, and it is not known what reads it")

    def _in_a_file(self, path: str, old: str, new: str, users: int) -> Iterator[Change]:
        name = self._shown(path)
        if (found := self._difference(path, old, new)) is None:
            yield Change(users, f"{name} has changed")
            return
        details = self._store.places.get(path, {})
        for function in sorted(found.functions):
            # A closure can run in a test that has not called the function around it.
            inner = [each for each in details if each.startswith(f"{function}.<locals>.")]
            yield Change(self._bits(path, [function, *inner]), f"{function} in {name} has changed")
        yield Change(self._bits(path, [marks.READ]), f"{name} has changed")
        if found.other_tests:
            users = self._bits(path, [marks.COLLECTED, *(d for d in details if "test" in d)])
            # A new test may override one that a class in a third file has inherited until now.
            for subject, ran in self._store.places.items():
                users |= self._bits(
                    subject, (d for d in ran if d.split(".")[-1] in found.other_tests)
                )
            yield Change(users, f"{name} has other tests")

    def _compare_sources(self, path: str, old: str, new: str) -> Difference | None:
        before = self._store.source(old)
        after = None if before is None else read_if(path, new)
        if before is None or after is None or before == after:  # Its permissions have changed.
            return None
        return difference(path, before, after)

    def _reach_of_variable(self, name: str, then: Snapshot) -> int:
        readers = self._bits(f"${name}", [marks.BY_PROJECT, marks.BY_LIBRARY])
        if _OF_THE_SHELL.fullmatch(name):
            return self._bits(f"${name}", [marks.BY_PROJECT])
        # A test that copies all variables reads each of them, which shows nothing.
        ours = self._bits(f"${name}", [marks.BY_PROJECT])
        copiers = self._bits(marks.ALL_VARIABLES, [marks.BY_PROJECT, marks.BY_LIBRARY])
        records = (bits for _, passes in self._store.snapshots for bits in passes.values())
        is_ours = any(bits & ours and not bits & copiers for bits in records)
        if not is_ours or _OF_LIBRARIES.fullmatch(name) or self._is_in_native_code(name):
            return EVERY_TEST
        return readers | copiers

    def _search_native_code(self, name: str) -> bool:
        """Native code that reads a variable nearly always holds its name."""
        paths = {path for path in self._now.files if re.search(r"\.(so[.\d]*|dylib)$", path)}
        for path in paths.union(self._store.places.get(marks.NATIVE_CODE, ())):
            with (
                contextlib.suppress(OSError, ValueError),
                open(path, "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                if content.find(os.fsencode(name)) >= 0:
                    return True
        return False


def _differing(old: dict[str, str], new: dict[str, str]) -> list[str]:
    names = {name for name, _ in old.items() ^ new.items()}
    return sorted(names | {name for name, digest in old.items() if digest == UNKNOWN})

"""Imports libraries ahead of the suite, and notes all that each import depended on and did."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import io
import itertools
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any, NamedTuple

from pytest_muster.compat import cpython
from pytest_muster.frameworks.generators import Generators, native_seeds
from pytest_muster.processes.template import Unsafe
from pytest_muster.startup import code, environment, fork_safety
from pytest_muster.startup.environment import Changes
from pytest_muster.startup.imports import Import, is_within

_BYTES_COMPARED = 1 << 20


class ImportList(NamedTuple):
    """What a template is to import."""

    imports: Sequence[Import]
    forbidden: frozenset[str] = frozenset()  # modules that must not come along
    anywhere: bool = False  # The user has named them, so they need not be installed libraries.


@dataclass(eq=False)
class Step:
    """One import that was made ahead."""

    module: str
    environment: dict[str, str]  # as it began
    modules: dict[str, Any] = field(default_factory=dict)  # in the order of completion
    not_found: set[str] = field(default_factory=set)
    variables_read: set[str] = field(default_factory=set)
    files_read: dict[str, int | None] = field(default_factory=dict)  # with their checksums
    working_folder: str | None = None  # if it asked for that
    is_native: bool = False
    variables_set: Changes = field(default_factory=dict)
    warned: list[warnings.WarningMessage] = field(default_factory=list)
    filters: list[Any] = field(default_factory=list)  # for warnings
    random_state: Any = None  # of the `random` module, if the import seeded that


class _Refused(BaseException):
    """Stops an import. It is no Exception, which the library might catch."""


class Preloader:
    """Owns what a process has imported ahead. Its forks inherit this record."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.generators = Generators()
        self.files: list[io.IOBase] = []  # that libraries keep open for writing
        self.path = list(sys.path)
        self._variables_set: environment.Changes = {}

    def load(self, order: ImportList, announce: Callable[[str], object] = str) -> Unsafe | None:
        """`announce` hears of each module before it is imported."""
        was_collecting, unsafe = gc.isenabled(), None
        gc.disable()
        for module, changes in order.imports:
            if module in sys.modules:
                continue
            announce(module)
            if reason := self._load(module, changes, order):
                unsafe = Unsafe(module, reason)
                break
        self.freeze()
        if was_collecting:
            gc.enable()
        return unsafe

    def freeze(self) -> None:
        """Take what exists out of the collector's sight, or each fork would copy every page."""
        objects = gc.get_objects()
        self.generators.find_among(objects)
        self.files += writable_files(objects)
        for file in self.files:  # Each fork would write what is buffered once more.
            flush(file)
        gc.freeze()

    def _load(self, module: str, changes: environment.Changes, order: ImportList) -> str | None:
        if is_within(module, order.forbidden):
            return None
        resources, start = fork_safety.Resources.now(), environment.snapshot()
        environment.apply(self._variables_set | changes)
        step, known = Step(module, environment.snapshot()), set(sys.modules)
        seeds = native_seeds()
        with self.generators.watching() as seeding:
            reason = _Importer(step, order).run()
        if not reason and native_seeds() != seeds:
            reason = "seeds a global random generator"
        step.random_state = seeding.state
        step.modules = {name: sys.modules[name] for name in list(sys.modules) if name not in known}
        step.variables_set = environment.changes(step.environment, environment.snapshot())
        self._variables_set |= step.variables_set
        environment.apply(environment.changes(environment.snapshot(), start))
        if step.modules:
            self.steps.append(step)
        return reason or fork_safety.harm_since(resources)


class _Importer:
    """Makes the import of one step, and fills in the step's record."""

    def __init__(self, step: Step, order: ImportList) -> None:
        self._step = step
        self._order = order
        self._folders: list[str] = []

    def run(self) -> str | None:
        """Returns why the module cannot be imported ahead, if it cannot."""
        step = self._step
        sys.meta_path.append(self)
        cpython.add_import_hook(self._find)
        try:
            with (
                environment.watched(step.variables_read.add),
                warnings.catch_warnings(record=True) as warned,
                cpython.auditing(self._audit),
                self._watching_lookups(),
            ):
                warnings.simplefilter("always")
                usual = list(warnings.filters)
                if self._is_here(step.module):
                    importlib.import_module(step.module)
                step.filters = [each for each in warnings.filters if each not in usual]
        except _Refused as refusal:
            return str(refusal)
        except (Exception, SystemExit) as error:
            return f"raises {type(error).__name__}"
        finally:
            cpython.remove_import_hook(self._find)
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        step.warned = warned
        step.files_read = {path: checksum(path) for path in step.files_read}
        if any(map(os.path.exists, self._folders)):
            return "makes a temporary file or folder"  # The first fork to end would remove it.
        return None

    @contextlib.contextmanager
    def _watching_lookups(self) -> Iterator[None]:
        """Python raises no audit event for a look at the working folder or for a missing file."""
        real = sys.modules["os"]
        stat, getcwd = real.stat, real.getcwd

        def noting_stat(path: Any, **options: Any) -> Any:
            try:
                return stat(path, **options)
            except FileNotFoundError:
                if real.stat is noting_stat:  # A library may have kept this function.
                    self._file_read(os.fsdecode(path))
                raise

        def noting_getcwd() -> Any:
            if real.getcwd is noting_getcwd:
                self._step.working_folder = getcwd()
            return getcwd()

        vars(real).update(stat=noting_stat, getcwd=noting_getcwd)
        for able in real.supports_dir_fd, real.supports_fd, real.supports_follow_symlinks:
            able.add(noting_stat)
        try:
            yield
        finally:
            for name, ours, usual in ("stat", noting_stat, stat), ("getcwd", noting_getcwd, getcwd):
                if vars(real)[name] is ours:
                    vars(real)[name] = usual

    def _is_here(self, module: str) -> bool:
        """Whether it is a library on this import path. The suite may have a path of its own."""
        parent = module.rpartition(".")[0]
        if parent and parent not in sys.modules and not self._is_here(parent):
            return False
        spec = importlib.util.find_spec(module)
        return spec is not None and (self._order.anywhere or not code.is_the_projects(spec))

    def _find(self, name: str, find: cpython.Find) -> ModuleSpec | None:
        if spec := find():
            is_the_projects = code.is_the_projects(spec) and not self._order.anywhere
            if is_the_projects or name in self._order.forbidden:
                raise _Refused(f"imports {name}")
            is_extension = isinstance(spec.loader, ExtensionFileLoader)
            self._step.is_native |= is_extension and not code.is_plumbing(spec.origin)
        return spec

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """This is the last finder, so it hears of what no other has found."""
        if path is None:
            self._step.not_found.add(name)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if isinstance(path, str | os.PathLike) and not flags & (os.O_WRONLY | os.O_RDWR):
                self._file_read(os.fsdecode(path))
        elif event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
            self._folders.append(arguments[0])
        elif event == "ctypes.dlopen" and arguments[0]:
            self._step.is_native = True

    def _file_read(self, path: str) -> None:
        is_system = path.startswith(("/proc/", "/sys/", "/dev/", sys.base_prefix + "/lib"))
        if not (is_system or code.is_installed(path) or path.endswith((".py", ".pyc"))):
            self._step.files_read[path] = None


def checksum(path: str) -> int | None:
    try:
        if not os.path.isfile(path):
            return 0 if os.path.isdir(path) else None
        with open(path, "rb") as file:
            return zlib.crc32(file.read(_BYTES_COMPARED), os.path.getsize(path))
    except (OSError, ValueError):
        return None


def writable_files(objects: list[Any]) -> list[io.IOBase]:
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    # There can be millions, so the loop is left to C.
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def flush(file: Any) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        file.flush()

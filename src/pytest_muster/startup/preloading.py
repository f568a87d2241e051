"""Imports libraries before the suite does, and records what each import read and changed."""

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
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any, NamedTuple

from pytest_muster.compat import cpython
from pytest_muster.frameworks.generators import Generators, native_seeds
from pytest_muster.processes.template import Unsafe
from pytest_muster.startup import code, environment, fork_safety
from pytest_muster.startup.imports import Import, is_within

_BYTES_COMPARED = 1 << 20
_READS_OF_A_LIST = (
    "__getitem__", "__iter__", "__contains__", "__len__", "__add__", "__eq__", "__repr__", "copy",
    "count", "index",
)  # fmt: skip


class ImportList(NamedTuple):
    """What a template is to import."""

    imports: Sequence[Import]
    forbidden: frozenset[str] = frozenset()  # modules that these imports must not load
    anywhere: bool = False  # True if the user named them, so they need not be installed.


@dataclass(eq=False)
class ImportRecord:
    """What one preloading import read and changed. `hidden` checks and repeats it later."""

    module: str
    environment: dict[str, str]  # when the import began
    modules: dict[str, Any] = field(default_factory=dict)  # in the order that they finished
    not_found: set[str] = field(default_factory=set)
    variables_read: set[str] = field(default_factory=set)
    files_read: dict[str, int | None] = field(default_factory=dict)  # with their checksums
    library_data: set[str] = field(default_factory=set)  # the installed files that it read
    reads_arguments: bool = False
    working_folder: str | None = None  # None unless the import read it
    is_native: bool = False
    variables_set: dict[str, str | None] = field(default_factory=dict)
    warned: list[warnings.WarningMessage] = field(default_factory=list)
    filters: list[Any] = field(default_factory=list)  # the warning filters that it added
    random_state: Any = None  # the state of `random`, if the import seeded it


class _ImportRefused(BaseException):
    """Stops an import. It is not an Exception, because the library might catch that."""


class Preloader:
    """Owns the records of what a process has preloaded. Its forks inherit them."""

    def __init__(self) -> None:
        self.steps: list[ImportRecord] = []
        self.generators = Generators()
        self.files: list[io.IOBase] = []  # the files that libraries keep open for writing
        self.libraries: set[str] = set()  # the modules so far, but for Python's and the project's
        self.path = list(sys.path)
        self._variables_set: environment.Changes = {}

    def load(self, wanted: ImportList, announce: Callable[[str], object] = str) -> Unsafe | None:
        """Announce and import each module. Stop at the first unsafe one, and return it."""
        was_collecting, unsafe = gc.isenabled(), None
        gc.disable()
        for module, changes in wanted.imports:
            if module in sys.modules:
                continue
            announce(module)
            if reason := self._load(module, changes, wanted):
                unsafe = Unsafe(module, reason)
                break
        self.freeze()
        if was_collecting:
            gc.enable()
        return unsafe

    def freeze(self) -> None:
        """Hide existing objects from the collector, or it would make each fork copy their pages."""
        objects = gc.get_objects()
        self.generators.find_among(objects)
        self.files += writable_files(objects)
        for file in self.files:  # Otherwise each fork would write the buffered data again.
            flush(file)
        for name in sys.modules.keys() - self.libraries:
            is_own = code.is_project_module(cpython.namespace(sys.modules[name]).get("__spec__"))
            if not (is_own or name[:2] == "__" or is_within(name, sys.stdlib_module_names)):
                self.libraries.add(name)
        gc.freeze()

    def _load(self, module: str, changes: environment.Changes, wanted: ImportList) -> str | None:
        if is_within(module, wanted.forbidden):
            return None
        resources, start = fork_safety.Resources.now(), environment.snapshot()
        environment.apply(self._variables_set | changes)
        record, old = ImportRecord(module, environment.snapshot()), set(sys.modules)
        seeds = native_seeds()
        with self.generators.watching() as seeding:
            reason = _Importer(record, wanted).run()
        if not reason and native_seeds() != seeds:
            reason = "seeds a global random generator"
        record.random_state = seeding.state
        record.modules = {name: sys.modules[name] for name in list(sys.modules) if name not in old}
        record.variables_set = environment.changes(record.environment, environment.snapshot())
        self._variables_set |= record.variables_set
        environment.apply(environment.changes(environment.snapshot(), start))
        if record.modules:
            self.steps.append(record)
        return reason or fork_safety.hazard_since(resources)


class _Importer:
    """Imports one module, and fills in its record."""

    def __init__(self, record: ImportRecord, wanted: ImportList) -> None:
        self._record = record
        self._wanted = wanted
        self._folders: list[str] = []

    def run(self) -> str | None:
        """Returns why the module cannot be preloaded, or None."""
        record = self._record
        sys.meta_path.append(self)
        cpython.add_import_hook(self._find)
        try:
            with (
                environment.watched(record.variables_read.add),
                warnings.catch_warnings(record=True) as warned,
                cpython.auditing(self._audit),
                self._watching_lookups(),
                self._watching_arguments(),
            ):
                warnings.simplefilter("always")
                original = list(warnings.filters)
                if self._is_available(record.module):
                    importlib.import_module(record.module)
                record.filters = [each for each in warnings.filters if each not in original]
        except _ImportRefused as refusal:
            return str(refusal)
        except (Exception, SystemExit) as error:
            return f"raises {type(error).__name__}"
        finally:
            cpython.remove_import_hook(self._find)
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        record.warned = warned
        record.files_read = {path: checksum(path) for path in record.files_read}
        if any(map(os.path.exists, self._folders)):
            return "makes a temporary file or folder"  # The first fork to end would remove it.
        return None

    @contextlib.contextmanager
    def _watching_lookups(self) -> Iterator[None]:
        """Record `getcwd` calls and missing files, for which Python raises no audit event."""
        real = sys.modules["os"]
        stat, getcwd = real.stat, real.getcwd

        def our_stat(path: Any, **options: Any) -> Any:
            try:
                return stat(path, **options)
            except FileNotFoundError:
                if real.stat is our_stat:  # A library may have kept this function.
                    self._file_read(os.fsdecode(path))
                raise

        def our_getcwd() -> Any:
            # `inspect` makes every module's file name absolute, and keeps that to itself.
            user = sys._getframe(1).f_back
            if real.getcwd is our_getcwd and not (
                user and user.f_globals.get("__name__") == "inspect"
            ):
                self._record.working_folder = getcwd()
            return getcwd()

        vars(real).update(stat=our_stat, getcwd=our_getcwd)
        for supported in real.supports_dir_fd, real.supports_fd, real.supports_follow_symlinks:
            supported.add(our_stat)
        try:
            yield
        finally:
            for name, ours, original in ("stat", our_stat, stat), ("getcwd", our_getcwd, getcwd):
                if vars(real)[name] is ours:
                    vars(real)[name] = original

    @contextlib.contextmanager
    def _watching_arguments(self) -> Iterator[None]:
        record, argv = self._record, sys.argv

        def reading(name: str) -> Callable[..., object]:
            def read(self: list[str], *arguments: object) -> object:
                record.reads_arguments = True
                return getattr(list, name)(self, *arguments)

            return read

        sys.argv = type("list", (list,), {name: reading(name) for name in _READS_OF_A_LIST})(argv)
        watched = weakref.ref(sys.argv)
        try:
            yield
        finally:
            argv[:], sys.argv = list.copy(sys.argv), argv
            record.reads_arguments |= watched() is not None  # The library may read it later.

    def _is_available(self, module: str) -> bool:
        """Whether the module is a library on this import path, which may not be the suite's."""
        parent = module.rpartition(".")[0]
        if parent and parent not in sys.modules and not self._is_available(parent):
            return False
        spec = importlib.util.find_spec(module)
        return spec is not None and (self._wanted.anywhere or not code.is_project_module(spec))

    def _find(self, name: str, find: cpython.Find) -> ModuleSpec | None:
        if spec := find():
            is_refused = code.is_project_module(spec) and not self._wanted.anywhere
            if is_refused or name in self._wanted.forbidden:
                raise _ImportRefused(f"imports {name}")
            is_extension = isinstance(spec.loader, ExtensionFileLoader)
            self._record.is_native |= is_extension and not code.is_internal(spec.origin)
        return spec

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """This is the last finder, so it is called only for modules that no other has found."""
        if path is None:
            self._record.not_found.add(name)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if isinstance(path, str | os.PathLike) and not flags & (os.O_WRONLY | os.O_RDWR):
                self._file_read(os.fsdecode(path))
        elif event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
            self._folders.append(arguments[0])
        elif event == "ctypes.dlopen" and arguments[0]:
            self._record.is_native = True

    def _file_read(self, path: str) -> None:
        is_system = path.startswith(("/proc/", "/sys/", "/dev/", sys.base_prefix + "/lib"))
        if path.endswith((".py", ".pyc")):
            return
        if code.is_installed(path):
            self._record.library_data.add(path)
        elif not is_system:
            self._record.files_read[path] = None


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
    # There can be millions of objects, so the loop runs in C.
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def flush(file: Any) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        file.flush()

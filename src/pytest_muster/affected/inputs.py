"""Notes the files, variables and other programs that this process uses."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import resource
import sys
from _thread import get_ident
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_muster.affected import marks
from pytest_muster.affected.marks import Mark
from pytest_muster.startup import code

STARTS_A_PROCESS = (marks.ALWAYS, "it starts a process that leaves no record")
_STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.forkpty")
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_OF_TOOLS = ("/__pycache__/", "/.hypothesis/", "/.muster/", "/.coverage.")
# These read a Python file to run it or to show its lines.
_LOADERS = (
    "importlib._bootstrap", "_frozen_importlib", "_pytest.", "coverage.", "pytest_muster.",
)  # fmt: skip
_BOOKKEEPERS = ("_pytest.cacheprovider", "pytest_muster.affected", "pytest_muster.history")
_STARTERS_OF_WORKERS = ("pytest_muster.controller", "pytest_muster.processes")
_LOOKUPS = (
    "get", "getenv", "getenvb", "setdefault", "pop", "notifying", "__contains__", "__getitem__",
    "__iter__",
)  # fmt: skip


class Inputs:
    """Owns the hooks, and what they have noted since it was last taken."""

    def __init__(self, root: str, *, is_child: bool) -> None:
        self.marks: set[Mark] = set()
        self.lasting: set[Mark] = set()  # A library may keep these for later tests.
        self.opens: Counter[str] = Counter()
        self.written: set[str] = set()
        self.on_fork: Callable[[], None] = self._started
        self.starting_threads: set[int] = set()  # The process that they start will leave a record.
        self.own_folders: tuple[str, ...] = ()  # muster's
        self.is_loading = not is_child
        self.is_controller = False  # There, only what the project's code asks for counts.
        self.is_stopped = False
        self.may_have_new_libraries = True
        # A child's `inspect` is not the one that is watched, so any reading of source counts there.
        self._loaders = _LOADERS if is_child else (*_LOADERS, "linecache")
        self._root = os.path.join(root, "")
        self._reaped: tuple[int, int] | None = _work_of_children()
        self.project_file = functools.cache(self._project_file)
        self._watch_events()
        self._watch_variables()
        if not is_child:
            self._watch_sources()

    def become_a_child(self) -> None:
        self.opens.clear()
        self.on_fork = self._started
        self._reaped = _work_of_children()

    def expect_a_child(self) -> None:
        self._reaped = None

    def take(self) -> set[Mark]:
        # This also finds the processes that native code has run.
        before, self._reaped = self._reaped, _work_of_children()
        if (
            before
            and before[0] == os.getpid()
            and before != self._reaped
            and not self.is_controller
        ):
            self.marks.add(STARTS_A_PROCESS)
        if self.may_have_new_libraries and not self.is_controller:
            self.may_have_new_libraries = False
            self.lasting |= _native_code()
        taken, self.marks = self.marks, set()
        return taken

    def _counts(self) -> bool:
        if not self.is_controller:
            return True
        frame: FrameType | None = None if self.is_stopped else sys._getframe(1)
        while frame and not self.project_file(frame.f_code.co_filename):
            frame = frame.f_back
        # The program that has started pytest is above every call.
        return frame is not None and frame.f_globals.get("__name__") != "__main__"

    def _project_file(self, name: str) -> str:
        """Returns the real path, or nothing for a file of Python's, muster's or a package's."""
        if name.startswith(("<", *_NOT_FILES)) or any(map(name.count, _OF_TOOLS)):
            return ""
        if not name.startswith(self._root) and (code.is_installed(name) or code.is_internal(name)):
            return ""
        path = os.path.realpath(name)
        is_foreign = code.is_installed(os.sep + path.removeprefix(self._root))
        return "" if is_foreign or code.is_internal(path) else path

    def _path(self, given: Any) -> str:
        if isinstance(given, int):
            return ""
        name = os.fsdecode(given)
        return self.project_file(name if name[:1] == os.sep else os.path.join(os.getcwd(), name))

    def _watch_events(self) -> None:
        handlers: dict[str, Callable[..., object]] = {
            "open": self._opened,
            "os.rename": lambda old, new, *_: self.written.add(self._path(new)),
            "sqlite3.connect": lambda path: self.marks.add((self._path(path), marks.READ)),
            "os.fork": lambda: self.on_fork(),
            "ctypes.dlopen": lambda _: setattr(self, "may_have_new_libraries", True),
            "ctypes.dlsym": self._looked_up,
            **dict.fromkeys(_STARTS, self._started),
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                # The call that is being audited reports a bad argument itself.
                with contextlib.suppress(Exception):
                    if self._counts():
                        handlers[event](*arguments)

        sys.addaudithook(hook)

    def _started(self, *_: object) -> None:
        """Libraries run programs such as `uname` and `ldconfig` to learn about the machine."""
        self.expect_a_child()
        if get_ident() in self.starting_threads:
            return
        frame: FrameType | None = sys._getframe(2)
        while frame and not self.project_file(frame.f_code.co_filename):
            module = str(frame.f_globals.get("__name__"))
            is_import = frame.f_code.co_name == "<module>" and not module.endswith("__main__")
            is_import &= code.is_installed(frame.f_code.co_filename)
            is_musters = module.startswith(_STARTERS_OF_WORKERS) and self.is_loading
            if is_import or is_musters or module in ("platform", "ctypes.util"):
                return
            frame = frame.f_back
        self.marks.add(STARTS_A_PROCESS)

    def _opened(self, given: Any, mode: object, flags: int) -> None:
        if not (path := self._path(given)) or path.startswith(self.own_folders):
            return
        self.opens[path] += 1
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.written.add(path)
        is_read = not flags & (os.O_WRONLY | os.O_TRUNC)
        readers = self._loaders if path.endswith(".py") else _BOOKKEEPERS
        if is_read and not self._is_called_by(readers, sys._getframe(2)):
            is_kept = self._is_in_a_library(sys._getframe(2))
            (self.lasting if is_kept else self.marks).add((path, marks.READ))

    def _is_in_a_library(self, frame: FrameType | None) -> bool:
        while frame and not self.project_file(frame.f_code.co_filename):
            if code.is_installed(frame.f_code.co_filename):
                return True
            frame = frame.f_back
        return False

    def _is_called_by(self, modules: tuple[str, ...], frame: FrameType | None) -> bool:
        for _ in range(4):
            if frame is None or self.project_file(frame.f_code.co_filename):
                break
            if str(frame.f_globals.get("__name__")).startswith(modules):
                return True
            frame = frame.f_back
        return False

    def _looked_up(self, library: object, name: object) -> None:
        if name in ("getenv", "secure_getenv"):
            self.lasting.add((marks.ALL_VARIABLES, marks.BY_LIBRARY))

    def _watch_variables(self) -> None:
        # muster's other watches are subclasses, which hold on to the methods that they found.
        for kind in type(os.environ).__mro__:
            if "__getitem__" in vars(kind) and hasattr(kind, "copy"):
                self._watch_lookups(kind)

    def _watch_lookups(self, kind: Any) -> None:
        get, iterate, modules = kind.__getitem__, kind.__iter__, sys.modules

        def __getitem__(environ: object, name: Any) -> Any:
            __tracebackhide__ = True
            # torch.compile follows a lookup into this function, and could not follow the rest.
            is_compiling = getattr(modules.get("torch.compiler"), "is_dynamo_compiling", bool)
            if not is_compiling():
                self._read_variable(name)
            return get(environ, name)

        def __iter__(environ: object) -> Any:
            self._read_variable(marks.ALL_VARIABLES[1:])
            return iterate(environ)

        kind.__getitem__, kind.__iter__ = __getitem__, __iter__

    def _read_variable(self, name: object) -> None:
        if isinstance(name, str | bytes) and self._counts():
            frame = sys._getframe(1)
            while frame.f_back and (frame := frame.f_back).f_code.co_name in _LOOKUPS:
                pass
            subject = f"${os.fsdecode(name)}"
            if self.project_file(frame.f_code.co_filename):
                self.marks.add((subject, marks.BY_PROJECT))
            elif not str(frame.f_globals.get("__name__")).startswith("pytest_muster."):
                self.lasting.add((subject, marks.BY_LIBRARY))

    def _watch_sources(self) -> None:
        """Triton and TorchScript compile a function's source, and never call it."""
        import inspect

        usual = inspect.getsourcelines

        @functools.wraps(usual)
        def getsourcelines(object: Any) -> Any:
            with contextlib.suppress(Exception):
                if self._counts():
                    path = self._path(inspect.getfile(inspect.unwrap(object)))
                    self.lasting.add((path, marks.READ))
            return usual(object)

        vars(inspect)["getsourcelines"] = getsourcelines


def _native_code() -> set[Mark]:
    try:
        with open("/proc/self/maps", "rb") as file:
            paths = set(re.findall(rb" r-xp [^/\n]*(/.*)", file.read()))
    except OSError:
        return set()
    return {(marks.NATIVE_CODE, os.fsdecode(path)) for path in paths}


def _work_of_children() -> tuple[int, int]:
    return os.getpid(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt

"""Notes the files, variables and other programs that this process uses."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import resource
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_muster.affected import marks
from pytest_muster.affected.marks import Mark
from pytest_muster.startup import code

STARTS_A_PROCESS = (marks.ALWAYS, "it starts a process that leaves no record")
_STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.forkpty")
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
# These read a Python file to run it or to show its lines.
_LOADERS = (
    "importlib._bootstrap", "_frozen_importlib", "linecache", "_pytest.", "coverage.",
    "pytest_muster.",
)  # fmt: skip
_LOOKUPS = ("get", "getenv", "getenvb", "__contains__", "setdefault", "pop", "notifying")


class Inputs:
    """Owns the hooks, and what they have noted since it was last taken."""

    def __init__(self, root: str) -> None:
        self.marks: set[Mark] = set()
        self.lasting: set[Mark] = set()  # A library keeps these for later tests.
        self.opens: Counter[str] = Counter()
        self.written: set[str] = set()
        self._root = os.path.join(root, "")
        self._reaped: tuple[int, int] | None = _work_of_children()
        self.project_file = functools.cache(self._project_file)
        self._watch_events()
        self._watch_variables()
        self._watch_sources()

    def take(self) -> set[Mark]:
        # This also finds the processes that native code has run.
        before, self._reaped = self._reaped, _work_of_children()
        if before and before[0] == os.getpid() and before != self._reaped:
            self.marks.add(STARTS_A_PROCESS)
        taken, self.marks = self.marks, set()
        return taken

    def _project_file(self, name: str) -> str:
        """Returns the real path, or nothing for a file of Python's, muster's or a package's."""
        if name.startswith(("<", *_NOT_FILES)) or "__pycache__" in name:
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
            "os.rename": lambda old, new, *_: self.written.update(map(self._path, (old, new))),
            "os.remove": lambda path, *_: self.written.add(self._path(path)),
            "sqlite3.connect": lambda path: self.marks.add((self._path(path), marks.READ)),
            "ctypes.dlsym": self._looked_up,
            **dict.fromkeys(_STARTS, self._started),
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                # The call that is being audited reports a bad argument itself.
                with contextlib.suppress(Exception):
                    handlers[event](*arguments)

        sys.addaudithook(hook)

    def _started(self, *_: object) -> None:
        """Libraries run programs such as `uname` and `ldconfig` to learn about the machine."""
        self._reaped = None
        frame: FrameType | None = sys._getframe(2)
        while frame and not self.project_file(frame.f_code.co_filename):
            module = str(frame.f_globals.get("__name__"))
            is_import = frame.f_code.co_name == "<module>" and not module.endswith("__main__")
            if is_import or module in ("platform", "ctypes.util"):
                return
            frame = frame.f_back
        self.marks.add(STARTS_A_PROCESS)

    def _opened(self, given: Any, mode: object, flags: int) -> None:
        if not (path := self._path(given)):
            return
        self.opens[path] += 1
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.written.add(path)
        is_read = not flags & (os.O_WRONLY | os.O_TRUNC)
        if is_read and not (path.endswith(".py") and self._is_loading(sys._getframe(2))):
            self.marks.add((path, marks.READ))

    def _is_loading(self, frame: FrameType | None) -> bool:
        for _ in range(4):
            if frame is None or self.project_file(frame.f_code.co_filename):
                break
            if str(frame.f_globals.get("__name__")).startswith(_LOADERS):
                return True
            frame = frame.f_back
        return False

    def _looked_up(self, library: object, name: object) -> None:
        if name in ("getenv", "secure_getenv"):
            self.lasting.add(marks.ALL_VARIABLES)

    def _watch_variables(self) -> None:
        kind: Any = next(each for each in type(os.environ).__mro__ if each.__module__ == "os")
        get, iterate, modules = kind.__getitem__, kind.__iter__, sys.modules

        def __getitem__(environ: object, name: Any) -> Any:
            __tracebackhide__ = True
            # torch.compile follows a lookup into this function, and could not follow the rest.
            compiler = modules.get("torch.compiler")
            if not (hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling()):  # type: ignore[union-attr]
                self._read_variable(name)
            return get(environ, name)

        def __iter__(environ: object) -> Any:
            self.marks.add(marks.ALL_VARIABLES)
            return iterate(environ)

        kind.__getitem__, kind.__iter__ = __getitem__, __iter__

    def _read_variable(self, name: object) -> None:
        if isinstance(name, str | bytes):
            frame = sys._getframe(1)
            while frame.f_back and (frame := frame.f_back).f_code.co_name in _LOOKUPS:
                pass
            is_ours = self.project_file(frame.f_code.co_filename)
            reader = marks.BY_PROJECT if is_ours else marks.BY_LIBRARY
            self.marks.add((f"${os.fsdecode(name)}", reader))

    def _watch_sources(self) -> None:
        """Triton and TorchScript compile a function's source, and never call it."""
        usual = inspect.getsourcelines

        @functools.wraps(usual)
        def getsourcelines(object: Any) -> Any:
            with contextlib.suppress(Exception):
                self.lasting.add((self._path(inspect.getfile(inspect.unwrap(object))), marks.READ))
            return usual(object)

        vars(inspect)["getsourcelines"] = getsourcelines


def _work_of_children() -> tuple[int, int]:
    return os.getpid(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def has_children_at_work() -> bool:
    """Returns whether a process is alive that may serve a later test, as a pool's does."""
    started = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
    if any(getattr(each._popen, "returncode", 0) is None for each in list(started)):
        return True
    try:
        threads = os.listdir("/proc/self/task")
        pids = b" ".join(_read(f"/proc/self/task/{each}/children") for each in threads).split()
        commands = [_read(f"/proc/{int(pid)}/cmdline") for pid in pids]
    except OSError:
        return True
    helpers = b"multiprocessing.resource_tracker", b"multiprocessing.forkserver", b"muster.children"
    return any(each and not any(map(each.count, helpers)) for each in commands)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()

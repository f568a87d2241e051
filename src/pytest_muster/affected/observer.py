"""Turns what happens in a process into marks. A test's children load this, so it is light."""

from __future__ import annotations

import atexit
import contextlib
import functools
import marshal
import os
import sys
from types import CodeType
from typing import NoReturn

from pytest_muster.affected import calls, marks
from pytest_muster.affected.inputs import STARTS_A_PROCESS, Inputs
from pytest_muster.affected.marks import ALWAYS, ANY_CHANGE, Mark

# A mark without a subject is never stored. It says what to make of the others.
KEEPS_TRACES, _COMPILES, _RUNS_COMPILED, _BACKWARD, _THREAD, _PROCESS = (
    ("", str(number)) for number in range(6)
)
_COMPILED = (ANY_CHANGE, "it runs compiled code")
_NOT_WATCHED = (ANY_CHANGE, "some of its calls could not be watched")
_REMOTE = (ALWAYS, "it gives work to processes that leave no record")
# What it means when a library's function runs, by the end of its path and the start of its name.
_SIGNS = {
    "/torch/_dynamo/symbolic_convert.py": ("step", _COMPILES),
    "/torch/_dynamo/eval_frame.py": ("", _RUNS_COMPILED),
    "/torch/autograd/graph.py": ("_engine_run_backward", _BACKWARD),
    "/numba/core/dispatcher.py": ("compile", _COMPILED),
    "/jax/_src/interpreters/partial_eval.py": ("trace_to_", KEEPS_TRACES),
    "/threading.py": ("start", _THREAD),
    "/multiprocessing/process.py": ("start", _PROCESS),
    "/mpi4py/futures/pool.py": ("submit", _REMOTE),
    "/ray/remote_function.py": ("_remote", _REMOTE),
    "/ray/actor.py": ("_remote", _REMOTE),
}

# Python has no event for `os.stat`, so the names in the project's code have to show its use.
_LOOKS_AT_FILES = {
    marks.STATUS: frozenset({
        "stat", "lstat", "st_size", "st_mtime", "st_mtime_ns", "getsize", "getmtime", "getctime",
    }),
    marks.PRESENCE: frozenset({
        "exists", "lexists", "isfile", "is_file", "access", "listdir", "scandir", "iterdir", "walk",
        "glob", "iglob", "rglob",
    }),
}  # fmt: skip


class ProcessObserver:
    """Owns the watches on this process's calls and inputs."""

    def __init__(self, root: str, *, is_child: bool = False) -> None:
        self.inputs = Inputs(root, is_child=is_child)
        self.conftests: list[object] = []
        self.names: set[str] = set()  # the attributes and globals in the project's code that ran
        self._is_child = is_child
        self._imported: set[str] = set()  # the files of modules that have yet to be checked
        self._seen_loading: set[str] = set()
        self._has_compiled = False
        self._modules: tuple[int, list[str]] = 0, []
        self._about_file = functools.cache(self._describe_file)
        if early := self.project_modules():
            self.inputs.lasting.add((ANY_CHANGE, f"{early[0]} is imported before recording starts"))
        self._calls = calls.watch(lambda code: self._mark(code) is not None)

    def stop(self) -> None:
        self._calls.stop()
        self.inputs.is_stopped = True

    def pytest_plugin_registered(self, plugin: object) -> None:
        # Only the latest of the modules that are named `conftest` stays in `sys.modules`.
        if _variable_of(plugin, "__name__") == "conftest":
            self.conftests.append(plugin)
            self._imported.add(self.inputs.project_file(str(_variable_of(plugin, "__file__"))))

    def _describe_file(self, name: str) -> tuple[str, tuple[str, Mark] | None]:
        sign = next((sign for end, sign in _SIGNS.items() if name.endswith(end)), None)
        return self.inputs.project_file(name), sign

    def _mark(self, code: CodeType) -> Mark | None:
        path, sign = self._about_file(code.co_filename)
        if path:
            return path, getattr(code, "co_qualname", code.co_name)
        return sign[1] if sign and code.co_name.startswith(sign[0]) else None

    def file_of_module(self, name: str) -> str:
        """Returns nothing unless the module is the project's."""
        file = _variable_of(sys.modules.get(name), "__file__")
        if type(file) is not str or name in ("__main__", "__mp_main__"):
            return ""
        return self.inputs.project_file(file)

    def project_modules(self) -> list[str]:
        if self._modules[0] != len(sys.modules):
            self._modules = len(sys.modules), list(filter(self.file_of_module, list(sys.modules)))
            # An extension module runs no Python code that would show it.
            files = set(map(self.file_of_module, self._modules[1]))
            self.inputs.lasting |= {(file, marks.LOADED) for file in files}
            self._imported |= files
            self.inputs.may_have_new_libraries = True
        return self._modules[1]

    def take(self) -> set[Mark]:
        """Returns the marks of what has happened since the last call."""
        ran = self._calls.take()
        found = {_NOT_WATCHED} if ran is None else set(filter(None, map(self._mark, ran)))
        self._check_imports(found)
        found |= self._looks_at_files(ran or []) | self.inputs.take()
        if _COMPILED in found:  # Later calls go straight to machine code.
            self.inputs.lasting.add(_COMPILED)
        self._has_compiled |= _COMPILES in found
        if self._has_compiled and not found.isdisjoint([_COMPILES, _RUNS_COMPILED]):
            found |= {_COMPILED, (marks.ALL_VARIABLES, marks.BY_LIBRARY)}
        if _PROCESS in found and (self._is_child or self.inputs.is_loading):
            found.add(STARTS_A_PROCESS)
        if isinstance(self._calls, calls.Profilers):
            # torch has threads of its own for GPUs, and a child may import `threading` anew.
            on_gpu = _BACKWARD in found and _variable_of(
                sys.modules.get("torch.cuda"), "_initialized"
            )
            if on_gpu or (self._is_child and _THREAD in found):
                found.add(_NOT_WATCHED)
        return found

    def _check_imports(self, ran: set[Mark]) -> None:
        """A module's calls cannot be seen if its code has another file's name.

        That happens with pytest's cached bytecode after the project has moved.
        """
        self.project_modules()
        self._seen_loading.update(path for path, detail in ran if detail == marks.LOADED)
        unseen = {path for path in self._imported - self._seen_loading if path.endswith(".py")}
        self.inputs.lasting |= {(path, marks.READ) for path in unseen}
        self._imported.clear()

    def _looks_at_files(self, ran: list[CodeType]) -> set[Mark]:
        ours = (code for code in ran if self._about_file(code.co_filename)[0])
        names = {name for code in ours for name in code.co_names}
        self.names |= names
        return {(marks.SOME_FILE, what) for what, signs in _LOOKS_AT_FILES.items() if signs & names}

    def report_at_exit(self, path: str) -> None:
        """Leave a record for the parent, unless this process is killed or replaced."""
        pid, usual, open_file, rename = os.getpid(), os._exit, open, os.rename
        self._is_child = True
        self.inputs.become_a_child()
        # The parent of a fork has these.
        self._check_imports(set(filter(None, map(self._mark, self._calls.take() or []))))

        def report() -> None:
            with contextlib.suppress(Exception):
                if os.getpid() == pid:
                    inputs = self.inputs
                    found = self.take() | inputs.lasting, dict(inputs.opens), set(inputs.written)
                    with open_file(f"{path}.part", "wb") as file:
                        file.write(marshal.dumps(found))
                    rename(f"{path}.part", path)

        def _exit(status: int) -> NoReturn:
            report()
            usual(status)

        atexit.register(report)
        vars(sys.modules["os"])["_exit"] = _exit


def _variable_of(module: object, name: str) -> object:
    """Asking the module itself would make a lazy one load."""
    try:
        return object.__getattribute__(module, "__dict__").get(name)
    except AttributeError:
        return None

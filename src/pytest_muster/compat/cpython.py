"""The interpreter's private parts: the import system, the stack and the way a process ends."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import importlib
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

Find = Callable[[], "ModuleSpec | None"]
ImportHook = Callable[[str, Find], "ModuleSpec | None"]

_bootstrap: Any = importlib._bootstrap
_find_spec = _bootstrap._find_spec
_import_hooks: list[ImportHook] = []


def add_import_hook(hook: ImportHook) -> None:
    """Let `hook` choose the spec of each module that is imported. The newest hook goes first.

    A finder on `sys.meta_path` would not do: others insert themselves ahead of it, and it cannot
    tell an import from a call of `importlib.util.find_spec`.
    """
    _import_hooks.append(hook)
    _bootstrap._find_spec = _find_spec_through_hooks


def remove_import_hook(hook: ImportHook) -> None:
    if hook in _import_hooks:
        _import_hooks.remove(hook)
    if not _import_hooks:
        _bootstrap._find_spec = _find_spec


def _find_spec_through_hooks(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
    __tracebackhide__ = True
    find: Find = functools.partial(_find_spec, name, path, target)
    if target is None:  # A reload has a target, and is no import.
        for hook in _import_hooks:
            find = functools.partial(hook, name, find)
    return find()


def namespace(module: object) -> dict[str, Any]:
    """Returns a module's variables. Asking the module itself would make a lazy one load."""
    try:
        variables: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return variables


def is_running_its_body(spec: ModuleSpec) -> bool:
    return bool(getattr(spec, "_initializing", False))


def interpreter_flags() -> list[str]:
    flags: list[str] = vars(subprocess)["_args_from_interpreter_flags"]()
    return flags


@contextlib.contextmanager
def auditing(listener: Callable[[str, tuple[Any, ...]], None]) -> Iterator[None]:
    """Pass audit events to `listener` for the length of the block."""
    _audit_hook().__setstate__((listener, (), {}, None))
    try:
        yield
    finally:
        # An audit hook cannot be removed, so it becomes a C function that does nothing.
        _audit_hook().__setstate__((slice, (), {}, None))


@functools.cache
def _audit_hook() -> Any:
    hook = functools.partial(slice)
    sys.addaudithook(hook)
    return hook


class Unwind(BaseException):
    """This exception passes through all of the program's frames."""


def leave_program_for(main: Callable[[], object]) -> NoReturn:
    """Unwind the whole stack, and call `main` with nothing above it. `main` must exit."""
    usual = sys.excepthook

    def at_the_top(*exception: Any) -> None:
        sys.excepthook = usual
        forget_last_exception()
        exception[1].__traceback__ = None
        main()

    sys.excepthook = at_the_top
    raise Unwind


def forget_last_exception() -> None:
    for name in "last_type", "last_value", "last_traceback", "last_exc":
        vars(sys).pop(name, None)


def run_exit_handlers() -> None:
    """Wait for threads and call what `atexit` holds, as an interpreter does first when it ends."""
    if threading := sys.modules.get("threading"):
        vars(threading)["_shutdown"]()  # gevent replaces it, and our copy would hang.
    atexit._run_exitfuncs()


def skip_teardown(modules: Iterable[str]) -> None:
    """Keep the interpreter from taking these modules apart as it ends, which is slow for torch."""
    keep_for_ever([sys.modules.pop(name, None) for name in list(modules)])


def keep_for_ever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def forget_folders(is_wanted: Callable[[str], bool] = lambda _: True) -> None:
    """Drop what the import system remembers of these folders."""
    for folder in list(filter(is_wanted, sys.path_importer_cache)):
        del sys.path_importer_cache[folder]


def skip_native_destructors_so_far() -> bool:
    """The destructors of torch's static objects take 0.2 s at exit, and only free memory."""
    libc = ctypes.CDLL(None)
    with contextlib.suppress(AttributeError):  # Only glibc has `on_exit`.
        libc.on_exit(libc._exit, None)  # Handlers run in reverse order, and this gets the status.
        libc["__cxa_atexit"](libc.fflush, None, None)
        return True
    return False

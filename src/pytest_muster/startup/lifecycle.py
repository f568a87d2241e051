"""Makes a forked process begin and end as a new interpreter would."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import logging
import os
import random
import signal
import stat
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from pytest_muster.compat import cpython
from pytest_muster.frameworks import runtimes
from pytest_muster.frameworks.backends import mpi
from pytest_muster.startup import code
from pytest_muster.startup.fork_safety import open_descriptors
from pytest_muster.startup.preloading import Preloader, flush, writable_files


def reset_after_fork(preloader: Preloader, random_state: Any = None) -> None:
    """A fork reseeds `random`, so pass its state as `random_state` if the suite seeded it."""
    _reopen_files()
    if cpython.skip_native_destructors_so_far():
        runtimes.keep_operators_at_exit()
    preloader.generators.reseed()
    if random_state:
        random.setstate(random_state)


def renew_standard_modules() -> None:
    """These have noted things about the template that a fork does not correct."""
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()
    if process := sys.modules.get("multiprocessing.process"):
        vars(process)["ORIGINAL_DIR"] = os.getcwd()
        process.current_process().authkey = os.urandom(32)
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None


def forget_exit_handlers() -> None:
    """Drop the inherited exit handlers, which would delete what the controller still uses."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    atexit.register(logging.shutdown)
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        sys.modules["multiprocessing.process"]._children.clear()
        atexit.register(multiprocessing._exit_function)


def _reopen_files() -> None:
    """Reopen read-only files, such as `numpy.load`'s, or all forks would share one position."""
    for descriptor, status, flags in open_descriptors():
        if stat.S_ISREG(status.st_mode) and not flags & (os.O_WRONLY | os.O_RDWR):
            with contextlib.suppress(OSError):
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


@contextlib.contextmanager
def never_returning() -> Iterator[None]:
    """Exit after the block, so that a fork never returns into the controller's frames."""
    try:
        yield
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    os._exit(1)


def end_interpreter(preloader: Preloader, status: int) -> NoReturn:
    """Exit as usual, but skip the slow teardown of the preloaded libraries."""
    _run_exit_handlers(preloader)
    _flush_files(preloader)
    if "torch.distributed" in sys.modules:
        runtimes.let_process_groups_settle()
    cpython.skip_teardown(preloader.libraries)
    raise SystemExit(status)


def end_by_interrupt(preloader: Preloader) -> NoReturn:
    """An interpreter that a KeyboardInterrupt has ended dies of the signal."""
    _run_exit_handlers(preloader)
    _flush_files(preloader)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
    os._exit(128 + signal.SIGINT)


def end_rank(preloader: Preloader, status: int) -> NoReturn:
    """Exit without native destructors, since a process group's threads would abort in them."""
    _run_exit_handlers(preloader)
    # Even a look at the libraries' modules would copy their pages.
    for module in reversed([name for name in list(sys.modules) if name not in preloader.libraries]):
        variables = cpython.namespace(sys.modules.get(module))
        if code.is_project_module(variables.get("__spec__")):
            names = [name for name, value in variables.items() if _may_have_a_finalizer(value)]
            variables.update(dict.fromkeys(name for name in names if not name.startswith("__")))
    gc.collect()
    end_at_once(preloader, status)


def _may_have_a_finalizer(value: object) -> bool:
    """Modules, functions, classes and constants are kept, as a finalizer may need them."""
    return not issubclass(type(value), (ModuleType, FunctionType, type, str, int, PurePath))


def end_inherited_session(preloader: Preloader, status: int) -> NoReturn:
    _run_exit_handlers(preloader)
    end_at_once(preloader, status)


def end_at_once(preloader: Preloader, status: int) -> NoReturn:
    _flush_files(preloader)
    ctypes.CDLL(None).fflush(None)
    os._exit(status)


def _run_exit_handlers(preloader: Preloader) -> None:
    if threading.active_count() > 1:  # A thread may hang the exit until this process is killed.
        _flush_files(preloader)
    cpython.run_exit_handlers()
    mpi.finalize()


def _flush_files(preloader: Preloader) -> None:
    streams = (
        sys.stdout,
        sys.stderr,
    )  # An interpreter does these first, and other files may add more.
    for file in *streams, *writable_files(gc.get_objects()), *preloader.files, *streams:
        flush(file)

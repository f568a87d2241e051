"""Has the Python processes that a test starts record themselves, and collects their records."""

from __future__ import annotations

import contextlib
import functools
import marshal
import multiprocessing.process
import multiprocessing.spawn
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from pytest_muster.affected.inputs import STARTS_A_PROCESS
from pytest_muster.affected.marks import Mark
from pytest_muster.affected.observer import ProcessObserver
from pytest_muster.children import commands, variables
from pytest_muster.processes.python import PACKAGE_PARENT

_INSIDE = os.path.join(os.path.dirname(__file__), "inside")
# A child must not find modules imported that it would not have had. If this fails, it runs anyway.
_START = """import sys
path, modules = sys.path[:], set(sys.modules)
try:
    sys.path[:] = [*filter(None, path), {parent!a}]
    from pytest_muster.affected.observer import ProcessObserver
    ProcessObserver({root!a}, is_child=True).report_at_exit({record!a})
except Exception:
    pass
sys.path[:] = path
for name in set(sys.modules) - modules:
    package, _, last = name.rpartition(".")
    if package in modules:
        vars(sys.modules[package]).pop(last, None)
    del sys.modules[name]"""
_FOLDER, _VARIABLES, _SHELL = 5, 6, 9  # These are places among the arguments of `_execute_child`.


class _RunsWhenUnpickled:
    def __init__(self, source: str) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._source, {})


class Offspring:
    """Owns the hooks, and the names of the records that children still owe."""

    def __init__(
        self, observer: ProcessObserver, root: str, folder: str, *, are_warm: bool
    ) -> None:
        """With `are_warm`, subprocesses come from templates, which have started already."""
        self._observer = observer
        self._inputs = observer.inputs
        self._root = root
        self._folder = folder
        self._pid = os.getpid()
        self._owed: list[str] = []
        self._count = 0
        self._forking: dict[int, str] = {}
        self._inputs.on_fork = self._before_fork
        os.register_at_fork(after_in_child=self._after_fork, after_in_parent=self._take_fork)
        self._hook_multiprocessing()
        if not are_warm:
            self._hook_subprocess()

    def collect(self) -> set[Mark]:
        found: set[Mark] = set()
        while self._owed:
            try:
                with open(record := self._owed.pop(), "rb") as file:
                    used, opens, written = marshal.load(file)
                os.unlink(record)
            except OSError:  # It was killed, or is still at work.
                used, opens, written = {STARTS_A_PROCESS}, {}, set()
            found |= used
            self._inputs.opens.update(opens)
            self._inputs.written |= written
        return found

    def _new_record(self) -> str:
        self._count += 1
        self._owed.append(record := os.path.join(self._folder, f"record-{os.urandom(8).hex()}"))
        self._inputs.expect_a_child()
        return record

    def _source(self) -> str:
        return _START.format(parent=PACKAGE_PARENT, root=self._root, record=self._new_record())

    def _before_fork(self) -> None:
        self._forking[threading.get_ident()] = self._new_record()

    def _take_fork(self) -> str | None:
        return self._forking.pop(threading.get_ident(), None)

    def _after_fork(self) -> None:
        if record := self._take_fork():
            self._observer.report_at_exit(record)

    def _hook_multiprocessing(self) -> None:
        spawn: Any = multiprocessing.spawn
        process: Any = multiprocessing.process.BaseProcess
        prepare, begin = spawn.get_preparation_data, process.start

        @functools.wraps(prepare)
        def get_preparation_data(name: str) -> dict[str, object]:
            # The fork server's own start asks too, and it is no child of a test's.
            if os.getpid() != self._pid or name == "ignore":
                return dict(prepare(name))
            return {"recording": _RunsWhenUnpickled(self._source()), **prepare(name)}

        @functools.wraps(begin)
        def start(child: object) -> None:
            __tracebackhide__ = True
            count = self._count
            begin(child)
            if count == self._count:  # A library, such as loky, has its own way to start them.
                self._inputs.marks.add(STARTS_A_PROCESS)

        spawn.get_preparation_data, process.start = get_preparation_data, start

    def _hook_subprocess(self) -> None:
        popen: Any = subprocess.Popen
        usual = popen._execute_child

        def _execute_child(process: object, *given: Any) -> None:
            __tracebackhide__ = True
            changed = None
            with contextlib.suppress(Exception):  # `Popen` reports a bad argument itself.
                changed = self._variables_for(given)
            if changed is None:
                usual(process, *given)
            else:
                with self._accounted_for():
                    usual(process, *given[:_VARIABLES], changed, *given[_VARIABLES + 1 :])

        popen._execute_child = _execute_child

    @contextlib.contextmanager
    def _accounted_for(self) -> Iterator[None]:
        self._inputs.starting_threads.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._inputs.starting_threads.discard(thread)

    def _variables_for(self, given: tuple[Any, ...]) -> dict[str, str] | None:
        """Returns None unless the command is this Python, and will load `sitecustomize`."""
        if os.getpid() != self._pid or given[_SHELL] or not isinstance(given[0], list | tuple):
            return None
        words = list(map(os.fsdecode, given[0]))
        found = variables.of_this_process() if given[_VARIABLES] is None else given[_VARIABLES]
        found = {os.fsdecode(name): os.fsdecode(value) for name, value in found.items()}
        program = os.fsdecode(given[1] or words[0])
        folders = [""] if os.sep in program else os.get_exec_path(found)
        folder = os.path.join(os.getcwd(), os.fsdecode(given[_FOLDER] or ""))
        command = commands.parse([os.path.join(each, program) for each in folders], words, folder)
        if command is None or "pytest_muster." in command.program:
            return None
        if any(flag[1] not in "WX" and {"E", "I"} & {*flag} for flag in command.flags):
            return None
        path = found.get("PYTHONPATH")
        found["MUSTER_RECORDING"] = self._source() + ("" if path is None else f"\n\n{path}")
        return found | {"PYTHONPATH": os.pathsep.join(filter(None, [_INSIDE, path]))}


def are_at_work() -> bool:
    """Returns whether a process is alive that may serve a later test, as a pool's does."""
    started = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
    if any(getattr(each._popen, "returncode", 0) is None for each in list(started)):
        return True
    try:
        threads = os.listdir("/proc/self/task")
        pids = b" ".join(_read(f"/proc/self/task/{each}/children") for each in threads).split()
        lines = [_read(f"/proc/{int(pid)}/cmdline") for pid in pids]
    except OSError:
        return True
    helpers = b"multiprocessing.resource_tracker", b"multiprocessing.forkserver", b"muster.children"
    return any(each and not any(map(each.count, helpers)) for each in lines)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()

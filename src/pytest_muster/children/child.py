"""Turns a template's fork into the interpreter that a command would have started."""

from __future__ import annotations

import contextlib
import faulthandler
import glob
import importlib
import linecache
import os
import site
import stat
import sys
import textwrap
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NoReturn

from pytest_muster.children import effects, records, variables
from pytest_muster.children.commands import FORK_SERVER, PythonCommand
from pytest_muster.children.loading import ChildLoader, ChildModules
from pytest_muster.children.records import ChildRequest
from pytest_muster.children.starter import Starter
from pytest_muster.compat import cpython
from pytest_muster.frameworks import generators
from pytest_muster.history.location import is_secret_name
from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel
from pytest_muster.startup import bytecode, code, descriptors, lifecycle
from pytest_muster.startup.imports import Import, ImportLog
from pytest_muster.startup.preloading import flush

_LONGEST_FLAG = 16  # A longer value may be a secret, so it goes neither to a file nor the history.


def take_its_place(request: ChildRequest, client: Channel, name: str) -> None:
    """Become what the client may see of its own child as soon as it has the id."""
    os.chdir(request.folder)
    if request.group is None:
        os.setsid()
    else:
        os.setpgid(0, request.group)
    while request.is_adopted and os.getppid() != request.parent:
        if client.readable(0.001):  # The client has given up.
            raise EOFError
    tree.rename(name)
    client.send(os.getpid())
    client.close()


def run(
    request: ChildRequest, received: list[int], loader: ChildLoader, *, has_first_entry: bool
) -> NoReturn:
    command, preloader = request.command, loader.preloader
    loader.graph.stop()
    variables.use(request.environment)
    if not descriptors.place(request.descriptors or (), received):
        reason = "a library has a file open under the number of one of their descriptors"
        records.log(request.context.folder, "cold", request.kind, reason)
        os.execve(command.executable, command.words, request.environment)
    descriptors.reopen_streams()
    effects.redirect_copies(loader.streams)
    lifecycle.reset_after_fork(preloader)
    lifecycle.renew_standard_modules()
    sys.argv, sys.orig_argv = command.argv, command.words
    cpython.forget_folders(lambda folder: code.is_suite(folder + os.sep))
    cpython.keep_for_ever(loader)
    _show_stacks(request.context.stack_signal)
    if command.is_launcher and request.context.mode == "all":
        Starter(request.context, is_launcher=True).install()
    main = _new_main()
    _hide_modules(request, loader)
    bytecode.distrust_outdated()
    if has_first_entry:
        sys.path.insert(0, _first_entry(command))
    status: Any = 0
    try:
        _run_program(command, main)
    except SystemExit as stop:
        status = stop.code
    except BaseException as error:
        _show_error(error)
        if type(error) is KeyboardInterrupt:
            lifecycle.end_by_interrupt(preloader)
        status = 1
    if not isinstance(status, int | None):
        print(status, file=sys.stderr)
        status = 1
    lifecycle.end_interpreter(preloader, status or 0)


def _new_main() -> dict[str, Any]:
    """The collector passes over the template's module, so its objects would not be finalized."""
    old, main = sys.modules["__main__"], ModuleType("__main__")
    cpython.keep_for_ever(old)
    vars(main).update({name: value for name, value in vars(old).items() if name.startswith("__")})
    sys.modules["__main__"] = main
    return vars(main)


def _run_program(command: PythonCommand, main: dict[str, Any]) -> None:
    if command.form == "-m":
        importlib.import_module("runpy")._run_module_as_main(command.program)
        return
    try:
        exec(_compile(command, main), main)
    finally:
        if command.form == "script":
            flush(sys.stderr)
            flush(sys.stdout)


def _show_stacks(stack_signal: int) -> None:
    """A pipe's reader may expect certain output, so a crash is described only in a file."""
    faulthandler.register(stack_signal, 2)
    if stat.S_ISREG(os.fstat(2).st_mode) and not faulthandler.is_enabled():
        faulthandler.enable(2)


def _hide_modules(request: ChildRequest, loader: ChildLoader) -> None:
    def log(name: records.EventName, *details: object) -> None:
        records.log(request.context.folder, name, request.kind, *details)

    def note_import(step: Import) -> None:
        names = filter(variables.may_change_a_library, step.environment)
        changes = {name: step.environment[name] for name in names}
        if any(len(v or "") > _LONGEST_FLAG or is_secret_name(n) for n, v in changes.items()):
            log("unsafe", step.module, "follows a change of variables")
        else:
            log("imported", step.module, changes)

    def note_first_of_project(name: str, find: cpython.Find) -> ModuleSpec | None:
        __tracebackhide__ = True
        if code.is_project_module(spec := find()) and os.getpid() not in at_work:
            at_work.add(os.getpid())
            log("working", os.getpid())
        return spec

    def begin_fork() -> None:
        """Without a template, this fork would be the first to import what is still hidden."""
        if os.getppid() == server:
            if modules.packages():
                loader.preloader.generators.reseed(modules.is_hidden)
            modules.random_state = generators.python_state()
            log("began", os.getpid(), modules.packages())

    starters = _coverage_starters() if _is_measured(request) else []
    modules = ChildModules(
        loader, lambda stale: log("stale", *stale[:2]), lambda name: log("used", name, os.getpid())
    )
    for folder, name in starters:
        site.addpackage(folder, name, set())
    # coverage is imported before multiprocessing sets the arguments, and reads them.
    ImportLog(request.excluded | {"coverage"}, note_import)
    server, at_work = os.getpid(), set[int]()
    if request.command.multiprocessing_part:  # A pool's worker may never be given a task.
        cpython.add_import_hook(note_first_of_project)
    else:
        log("working", server)
    if request.command.multiprocessing_part == FORK_SERVER:
        os.register_at_fork(after_in_child=begin_fork)
    else:
        log("began", server, modules.packages())


def _is_measured(request: ChildRequest) -> bool:
    return any(name.startswith(variables.COVERAGE) for name in request.environment)


def _coverage_starters() -> list[tuple[str, str]]:
    """Returns the .pth files that would have started coverage, had the template its variables."""
    found = []
    for folder in sys.path:
        for name in (
            glob.glob("*.pth", root_dir=folder) if code.is_installed(folder + os.sep) else ()
        ):
            with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                text = os.fsdecode(file.read())
                found += [(folder, name)] if any(map(text.count, variables.COVERAGE)) else []
    return found


def _first_entry(command: PythonCommand) -> str:
    if command.form == "script":
        return os.path.dirname(os.path.realpath(command.program))
    return os.getcwd() if command.form == "-m" else ""


def _compile(command: PythonCommand, main: dict[str, Any]) -> CodeType:
    if command.form == "-c":
        source = command.program + "\n"
        source = textwrap.dedent(source) if sys.version_info >= (3, 14) else source
        compiled = compile(source, "<string>", "exec", dont_inherit=True)
        if register := getattr(linecache, "_register_code", None):  # Tracebacks show these lines.
            register(compiled, source, "<string>")
        return compiled
    path = os.path.join(os.getcwd(), command.program)
    main.update(__file__=path, __loader__=SourceFileLoader("__main__", path))
    if sys.version_info < (3, 15):
        main["__cached__"] = None
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def _show_error(error: BaseException) -> None:
    """Report an exception that has ended the program, without our frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    error.with_traceback(frames)
    vars(sys).update(last_type=type(error), last_value=error, last_traceback=frames)
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    sys.excepthook(type(error), error, frames)

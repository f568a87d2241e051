"""A template for children. It is a new interpreter, and so has a hash seed of its own.

No import can be taken back, so each is made in a fork, a *branch*. A request goes down to the
branch that has imported what it wants and nothing more, and the branches that are missing are made.
"""

from __future__ import annotations

import contextlib
import glob
import os
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import NoReturn

from pytest_muster.children import child, records, variables
from pytest_muster.children.graph import ImportGraph
from pytest_muster.children.lessons import package_of
from pytest_muster.children.loading import ChildLoader
from pytest_muster.children.records import ChildRequest, TemplateReady, TemplateRefuses
from pytest_muster.compat import cpython
from pytest_muster.processes import tree
from pytest_muster.processes.channel import Channel, Socket, accept, adopt, socket_pair
from pytest_muster.processes.template import Unsafe
from pytest_muster.startup import code, fork_safety, insulation
from pytest_muster.startup.imports import Import, is_within
from pytest_muster.startup.preloading import ImportRecord, checksum
from pytest_muster.util.clock import monotonic

_MOST_BRANCHES = 6  # of each process
_WORTH_SHARING = 0.3  # A branch ends after so many seconds, so that other kinds can start from it.


def serve(graph: ImportGraph, at_start: Collection[str], path: list[str]) -> NoReturn:
    """`at_start` and `path` are the modules and the import path that the interpreter began with."""
    has_first_entry = path[:1] == [""] and not getattr(sys.flags, "safe_path", False)
    sys.path[:] = path[has_first_entry:]
    listener, name = adopt(int(sys.argv[1])), tree.rename(tree.TEMPLATE_NAME)
    insulation.insulate()
    variables.set_at_start()
    loader = ChildLoader(graph, at_start)
    loader.preloader.freeze()
    request, descriptors = _Template(loader, at_start, name).accept(listener)
    child.run(request, descriptors, loader, has_first_entry=has_first_entry)


_Born = tuple[ChildRequest, list[int]]  # This is returned only in the child.


@dataclass(eq=False)
class _Branch:
    channel: Channel
    imports: list[Import]  # those that it has added

    def takes(self, request: ChildRequest, client: Channel) -> bool:
        try:
            self.channel.send(request, [client.socket.fileno()])
            return bool(self.channel.receive()[0])
        except (OSError, EOFError):
            return False


class _Template:
    """Owns one process of the tree: its own imports, and the branches below it."""

    def __init__(self, loader: ChildLoader, at_start: Collection[str], name: str) -> None:
        self._loader = loader
        self._at_start = at_start
        self._name = name  # what `ps` shows for a child
        self._branches: list[_Branch] = []  # The most recently used is last.
        self._sockets: list[Socket | Channel] = []  # those that a fork must close
        self._own: list[ImportRecord] = []
        self._tried: set[str] = set()
        self._unsafe: dict[str, str] = {}
        self._files = _states(sys.path)

    def accept(self, listener: Socket) -> _Born:
        self._sockets, hooks = [listener], _start_hooks()
        while True:
            client = Channel(accept(listener))
            with contextlib.suppress(OSError, EOFError):
                if (request := client.receive()[0]) is None:
                    os._exit(0)
                if _start_hooks() != hooks:  # Only a new interpreter would run the new ones.
                    listener.close()
                    client.try_send(TemplateRefuses("a .pth file had changed"))
                    os._exit(0)
                if (files := _states(sys.path)) != self._files:  # A package has come or gone.
                    self._files, self._unsafe = files, {}
                    self._drop_branches(keep=0)
                    cpython.forget_folders()
                if reason := self._why_unfit(request):
                    client.send(TemplateRefuses(reason))
                elif born := self._handle(request, client):
                    return born
            client.close()

    def _why_unfit(self, request: ChildRequest) -> str:
        for name in set(self._at_start) - {"__main__"}:
            if code.is_project_module(cpython.namespace(sys.modules.get(name)).get("__spec__")):
                return f"every interpreter runs {name}, which is no library"
        is_measured = any(name.startswith(variables.COVERAGE) for name in request.environment)
        if sys.gettrace() or sys.getprofile() or (is_measured and "coverage" in self._at_start):
            return "every interpreter is traced from its start"
        return "every interpreter starts a thread" if len(fork_safety.running_threads()) > 1 else ""

    def _serve_branch(self, parent: Channel) -> _Born:
        self._sockets = [parent]
        while True:
            try:
                request, (descriptor,) = parent.receive()
            except EOFError:
                os._exit(0)
            client = Channel(adopt(descriptor))
            if fits := self._fits(request):
                with contextlib.suppress(OSError, EOFError):
                    if born := self._handle(request, client):
                        return born
            client.close()
            parent.try_send(fits)

    def _fits(self, request: ChildRequest) -> bool:
        start = request.environment, request.folder, request.argv
        return all(_state(path) == state for path, state in self._files.items()) and all(
            self._loader.fits(record, *start)
            and record.modules.keys().isdisjoint(request.excluded)
            and all(
                checksum(os.path.join(request.folder, path)) == expected
                for path, expected in record.files_read.items()
            )
            for record in self._own
        )

    def _handle(self, request: ChildRequest, client: Channel) -> _Born | None:
        tree.reap()
        asked: set[_Branch] = set()
        while missing := self._missing(request):
            useful = [
                b
                for b in self._branches
                if b not in asked and _suits(b.imports, missing, request.implied)
            ]
            branch = max(useful, key=lambda each: len(each.imports), default=None)
            if is_new := branch is None:
                made = self._grow(request, client, missing)
                if isinstance(made, tuple):
                    return made
                branch = made
            if branch and branch.takes(request, client):
                self._branches.sort(key=lambda each: each is branch)
                return None
            if branch:
                asked.add(branch)
            if branch and is_new:
                self._unsafe[branch.imports[-1].module] = "changes a file that it reads"
        for each in request.imports:
            if reason := self._unsafe.get(each.module):
                records.log(request.context.folder, "unsafe", request.kind, each.module, reason)
        return self._start(request, client) if request.descriptors is not None else None

    def _missing(self, request: ChildRequest) -> list[Import]:
        excluded = request.excluded.union(self._unsafe)
        return [
            each
            for each in request.imports
            if each.module not in sys.modules and each.module not in self._tried
            if not is_within(each.module, excluded) and _is_installed(package_of(each.module))
        ]

    def _grow(
        self, request: ChildRequest, client: Channel, missing: list[Import]
    ) -> _Branch | _Born | None:
        """Returns a new branch, or None if an import was unsafe."""
        self._drop_branches(keep=_MOST_BRANCHES - 1)
        ours, theirs = map(Channel, socket_pair())
        if not tree.fork_quietly():
            self._close(ours, client)
            try:
                theirs.send(result := self._load(request, missing, theirs))
            except BaseException:
                os._exit(1)
            return os._exit(0) if isinstance(result, Unsafe) else self._serve_branch(theirs)
        theirs.close()
        answer: object = missing[0].module
        try:
            while isinstance(answer, str):
                culprit, answer = answer, ours.receive()[0]
        except EOFError:
            answer = Unsafe(culprit, "ends the process")
        if isinstance(answer, list):
            self._branches.append(_Branch(ours, answer))
            return self._branches[-1]
        assert isinstance(answer, Unsafe)
        self._unsafe[answer.module] = answer.reason
        ours.close()
        return None

    def _load(
        self, request: ChildRequest, missing: list[Import], parent: Channel
    ) -> list[Import] | Unsafe:
        variables.use(request.environment)
        os.chdir(request.folder)
        sys.argv = list(request.argv)
        steps, made, began = self._loader.preloader.steps, [], monotonic()
        count, excluded = len(steps), request.excluded.union(self._unsafe)
        for each in missing:
            if each.module not in sys.modules and monotonic() - began < _WORTH_SHARING:
                parent.send(each.module)  # If the import ends the process, this names the culprit.
                if unsafe := self._loader.load(each, excluded):
                    return unsafe
                made.append(each)
        self._tried.update(each.module for each in made)
        self._own = steps[count:]
        for record in self._own:
            names = request.of_others.intersection(record.modules) - {record.module}
            brought = [name for name in names if package_of(name) == package_of(record.module)]
            records.log(request.context.folder, "brought", request.kind, record.module, brought)
        modules = (module for record in self._own for module in record.modules.values())
        files = (cpython.namespace(module).get("__file__") for module in modules)
        self._files = _states(file for file in files if isinstance(file, str))
        return made

    def _start(self, request: ChildRequest, client: Channel) -> _Born | None:
        """The process in between ends at once, so that the client can adopt the child."""
        self._loader.prepare_for_children()
        client.send(TemplateReady())
        _, descriptors = client.receive()
        try:
            between = tree.fork_quietly()
        except OSError:
            between = -1
        if not between:
            self._close()
            with contextlib.suppress(BaseException):
                if not (pid := tree.fork_quietly()):
                    child.take_its_place(request, client, self._name)
                    return request, descriptors
                if not request.is_adopted:
                    _close_all(descriptors)
                    client.send(os.waitpid(pid, 0)[1])
            os._exit(1)  # This is the child's status too, if it was interrupted so early.
        _close_all(descriptors)
        return None

    def _drop_branches(self, keep: int) -> None:
        while len(self._branches) > keep:
            self._branches.pop(0).channel.close()

    def _close(self, *others: Channel) -> None:
        self._drop_branches(keep=0)
        for each in *self._sockets, *others:
            each.close()


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _suits(made: list[Import], wanted: list[Import], implied: frozenset[str]) -> bool:
    """Returns whether all that was imported is wanted, and in that order, or is loaded anyway."""
    rest = iter(wanted)
    others = [each for each in made if package_of(each.module) not in records.HARMLESS_PACKAGES]
    return bool(others or made[0] in wanted) and all(
        (each.module in implied and not each.environment) or each in rest for each in others
    )


def _is_installed(package: str) -> bool:
    spec = PathFinder.find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(map(code.is_installed, places))


def _start_hooks() -> dict[str, object]:
    folders = (glob.escape(each) for each in sys.path if code.is_installed(each + os.sep))
    return _states(file for folder in folders for file in glob.glob(f"{folder}/*.pth"))


def _states(paths: Iterable[str]) -> dict[str, object]:
    """Only what is installed counts, since tests write files in the project's folders."""
    return {path: _state(path) for path in paths if code.is_installed(path + os.sep)}


def _state(path: str) -> object:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns

"""The templates on one machine, which its gangs are forked from."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_muster import keys
from pytest_muster.compat import cpython
from pytest_muster.processes import output, python
from pytest_muster.processes.channel import Channel
from pytest_muster.processes.supervisor import Supervisor, Template
from pytest_muster.protocol.spec import ForkFailure, StartRecipe
from pytest_muster.startup import serving
from pytest_muster.startup.imports import Import
from pytest_muster.startup.preloading import ImportList, Preloader
from pytest_muster.startup.served import ServedRun
from pytest_muster.worker import main


@dataclass(eq=False)
class _Loaded:
    template: Template
    imports: list[Import]
    parent: Template | None = None  # of a branch


class Templates:
    def __init__(
        self,
        supervisor: Supervisor,
        origin: keys.InitialState,
        folder: Path,
        hash_seed: str,
        main: str = main.__name__,
    ) -> None:
        """New interpreters start in `folder`, as `origin` did, and call `serve` in `main`."""
        self.supervisor = supervisor
        self.served: ServedRun | None = None  # It asks the server of `muster test` for templates.
        self._origin = origin
        self._folder = folder
        self._hash_seed = hash_seed
        self._main = main
        self._of_session: Template | None = None
        self._entries: list[_Loaded] = []

    def fork_clean(self, preloader: Preloader, imports: list[Import]) -> None:
        """Make a template of this process, which has run none of the user's code."""
        forked = self.supervisor.fork_template()
        if isinstance(forked, Channel):
            folder, origin = self.supervisor.folder, self._origin
            cpython.leave_program_for(
                functools.partial(main.serve_forked, forked, folder, preloader, origin)
            )
        self._entries.append(_Loaded(forked, list(imports)))

    def fork_session(self, session: pytest.Session, preloader: Preloader) -> None:
        """Make a template of this process, with the suite loaded."""
        preloader.freeze()
        forked = self.supervisor.fork_template()
        if isinstance(forked, Channel):
            main.serve_session(forked, self.supervisor.folder, preloader, session)
        self._of_session = forked

    def get(self, recipe: StartRecipe) -> Template:
        base = self._of_session if recipe.mode == "fork" else self._with(recipe.libraries, None)
        assert base
        return self._with(recipe.learned, base) if recipe.learned else base

    def _with(self, order: ImportList, parent: Template | None) -> Template:
        """Returns a template that has made exactly these imports, as none can be taken back."""
        wanted = list(order.imports)
        usable = (
            entry
            for entry in self._entries
            if entry.parent is parent and entry.imports == wanted[: len(entry.imports)]
        )
        entry = max(usable, key=lambda each: len(each.imports), default=None)
        if entry is None:
            template = self._from_server(order, parent)
            template = template or (self.supervisor.branch(parent) if parent else self._start())
            entry = _Loaded(template, [], parent)
            self._entries.append(entry)
        if missing := wanted[len(entry.imports) :]:
            entry.template.load(order._replace(imports=missing))
            entry.imports += missing
        return entry.template

    def _from_server(self, order: ImportList, parent: Template | None) -> Template | None:
        """The server may have made only some of the imports, so they are all ordered again."""
        if self.served is None or order.anywhere:
            return None
        base = next((each.imports for each in self._entries if each.template is parent), None)
        libraries, learned = (order.imports, ()) if base is None else (base, order.imports)
        folder = self.supervisor.log.parent
        if channel := self.served.template(list(libraries), list(learned), folder, self._origin):
            template = self.supervisor.add_template(channel, None)
            if base:
                template.load(order._replace(imports=base))
            return template
        return None

    def discard_all(self) -> None:
        """Call this only while no gang is alive."""
        for entry in self._entries:
            entry.template.kill()
        self._entries = []

    def fault(self, template: Template) -> ForkFailure:
        entry = next((each for each in self._entries if each.template is template), None)
        if entry and entry.parent and entry.parent.trouble() and not template.has_served():
            template = entry.parent
        if unsafe := template.trouble():
            self._entries = [e for e in self._entries if template not in (e.template, e.parent)]
            culprit = unsafe.module or serving.last_import(self.supervisor.folder, template.pid)
            unsafe = unsafe._replace(module=culprit)
        return ForkFailure(unsafe, output.tail(self.supervisor.log))

    def _start(self) -> Template:
        env = dict(self._origin.environment)
        if env.get("PYTHONHASHSEED", "random") == "random":
            env |= {"PYTHONHASHSEED": self._hash_seed, serving.OUR_HASH_SEED: "1"}
        path, flags = self._origin.path, cpython.interpreter_flags()
        command = python.command(
            self._main, "serve", self.supervisor.folder, path=path, flags=flags
        )
        return self.supervisor.start_template(command, env, self._folder)

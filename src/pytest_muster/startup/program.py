"""Tells whether the running pytest process can become a template, and restarts its command."""

from __future__ import annotations

import atexit
import os
import sys
import traceback
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any, NoReturn

import pytest

from pytest_muster import keys
from pytest_muster.compat import coverage, cpython, pytest_internals
from pytest_muster.processes import tree
from pytest_muster.startup import code, fork_safety
from pytest_muster.startup.imports import is_within

_HAS_RESTARTED = "MUSTER_COLD_START"
_RUN_BY_EVERY_INTERPRETER = ("__main__", "sitecustomize", "usercustomize")
_KNOWN_PACKAGES = ("_pytest", "pytest", "pluggy", "pytest_muster", "xdist")
_CO_NEWLOCALS = 2  # Functions have this flag. The bodies of modules and classes do not.


def is_pytest_itself() -> bool:
    """Whether the program is `pytest` or `python -m pytest`, and not one that calls pytest."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    names = [str(frame.f_globals.get("__name__")) for frame in frames]
    others = [name for name in names if not is_within(name, (*_KNOWN_PACKAGES, "runpy"))]
    script = os.path.basename(cpython.namespace(sys.modules["__main__"]).get("__file__") or "")
    is_ours = script in ("pytest", "py.test") or "runpy" in names
    is_console = any(frame.f_code.co_name.endswith("console_main") for frame in frames)
    return others == ["__main__"] and is_ours and is_console and not sys.flags.inspect


def is_clean(project: Collection[str]) -> bool:
    """Whether this process has run only libraries so far, and is safe to fork."""
    at_start = fork_safety.Resources.at_start
    return has_run_only_libraries(project) and fork_safety.hazard_since(at_start()) is None


def has_run_only_libraries(project: Collection[str]) -> bool:
    if sys.gettrace() or sys.getprofile() or coverage.running():
        return False
    for name, module in list(sys.modules.items()):
        spec: Any = cpython.namespace(module).get("__spec__")
        if name in _RUN_BY_EVERY_INTERPRETER or not getattr(spec, "has_location", False):
            continue
        if code.is_internal(spec.origin) or is_within(name, _KNOWN_PACKAGES):
            continue
        if code.is_suite(spec.origin) or is_within(name, project):
            return False
        if code.is_rewritten(spec) and _reads_identity_as_it_loads(spec.origin):
            return False
    return True


def _reads_identity_as_it_loads(path: str) -> bool:
    """Whether a plugin reads xdist's variables at import. No hook saw that, so read its source."""

    def constants(body: CodeType) -> Iterator[object]:
        for each in body.co_consts:
            is_class = isinstance(each, CodeType) and not each.co_flags & _CO_NEWLOCALS
            yield from constants(each) if is_class else [each]

    with open(path, "rb") as file:
        source = file.read()
    return b"PYTEST_XDIST_" in source and any(
        isinstance(each, str) and each.startswith("PYTEST_XDIST_")
        for each in constants(compile(source, path, "exec"))
    )


class _Restarting(KeyboardInterrupt):
    """Ends the session. pytest and its plugins clean up properly after a KeyboardInterrupt."""


class Restart:
    """Runs the command again if the imports that the history suggested turn out to be wrong."""

    def __init__(self, config: pytest.Config, environment: dict[str, str]) -> None:
        """`environment` is the one that the command was started with."""
        self._served = served = config.stash.get(keys.SERVED_RUN, None)
        self.has_happened = bool(os.environ.pop(_HAS_RESTARTED, served and served.has_restarted))
        self._config = config
        self._environment = environment | {_HAS_RESTARTED: "1"}
        self._is_due = False
        atexit.register(self._at_exit)  # It runs after the handlers that the suite registers.

    @property
    def is_due(self) -> bool:
        return self._is_due

    def now(self) -> NoReturn:
        """Replace this process at once. No code of the user's may be running."""
        if self._served:
            self._served.start_over()
        tree.kill_descendants()
        os.chdir(self._config.invocation_params.dir)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._environment)

    def after_this_session(self, reason: str) -> NoReturn:
        if not self._is_due:
            self._is_due = True
            # Without the reason, a second header would look like a fault.
            reporter = self._config.pluginmanager.get_plugin("terminalreporter")
            if reporter and self._config.get_verbosity() >= 0:
                reporter.write_line(f"muster: starting over, because {reason}")
            pytest_internals.mute_reporter(self._config)
            sys.excepthook = lambda *_: None
        raise _Restarting

    def raise_if_due(self) -> None:
        """Raise again if a restart is due, because the suite may have caught the exception."""
        if self._is_due:
            raise _Restarting

    def _at_exit(self) -> None:
        if self._is_due:
            sys.stdout.flush()
            self.now()

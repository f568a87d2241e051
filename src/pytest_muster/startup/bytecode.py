"""Makes every edit count, however soon it follows the last.

Python trusts a .pyc file if its source has the same size, and the same time in whole seconds.
"""

from __future__ import annotations

import contextlib
import glob
import os
from importlib.machinery import ModuleSpec
from pathlib import Path

from pytest_muster.compat import cpython
from pytest_muster.startup import code

_TO_COMPILE = 0.25  # A source may change in the seconds between its reading and the file's writing.


def distrust_outdated() -> None:
    """From now on, a module of the project loses each .pyc file that is not newer than it."""
    cpython.remove_import_hook(_find)
    cpython.add_import_hook(_find)


def _find(name: str, find: cpython.Find) -> ModuleSpec | None:
    __tracebackhide__ = True
    spec = find()
    if spec and code.is_project_module(spec) and spec.cached not in (None, spec.origin):
        with contextlib.suppress(OSError):
            changed = os.stat(str(spec.origin)).st_ctime
            for file in _compiled(spec):
                if os.stat(file).st_mtime < changed + _TO_COMPILE:
                    os.unlink(file)
    return spec


def _compiled(spec: ModuleSpec) -> list[str]:
    cached = Path(str(spec.cached))
    if not code.is_rewritten(spec):
        return [str(cached)]
    stem = cached.with_name(Path(str(spec.origin)).stem)
    return glob.glob(f"{glob.escape(str(stem))}.*-pytest-*.pyc")

"""Keeps a suite's mocks away from muster's own code, which runs in the same process."""

from __future__ import annotations

import builtins
import sys
from types import ModuleType, SimpleNamespace

# Suites patch these modules. `sys` is not copied, as muster needs its current attributes.
_COPIED = frozenset({
    "_thread", "atexit", "ctypes", "faulthandler", "functools", "gc", "itertools", "os", "pickle",
    "posixpath", "re", "resource", "select", "selectors", "shutil", "signal", "socket", "threading",
    "time", "traceback",
})  # fmt: skip
_copies: dict[str, SimpleNamespace] = {}


def insulate() -> None:
    """Give muster's loaded modules private copies of the standard modules that they import."""
    for name, module in list(sys.modules.items()):
        if name.startswith("pytest_muster."):
            variables = vars(module)
            variables.setdefault("open", builtins.open)
            variables.update({key: _copy(value) for key, value in variables.items()})


def _copy(value: object) -> object:
    if type(value) is not ModuleType or value.__name__ not in _COPIED:
        return value
    if value.__name__ not in _copies:
        copy = _copies[value.__name__] = SimpleNamespace()
        vars(copy).update({key: _copy(each) for key, each in vars(value).items()})
    return _copies[value.__name__]

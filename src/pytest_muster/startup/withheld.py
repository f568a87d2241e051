"""Makes it an error to read a secret that has stayed on the controller's machine.

A stand-in takes the secret's place, so that a subprocess finds the variable set, as it would
without a cluster, and so that fixtures can save and restore it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterator
from types import FrameType
from typing import Any, TypeVar

import pytest

_Report = TypeVar("_Report", pytest.TestReport, pytest.CollectReport)
_PASS_READS_ON = ("os", "collections.abc", "_collections_abc", "pytest_muster.startup.environment")
_ONLY_SAVE = ("_pytest.monkeypatch", "unittest.mock", "pytest_muster.")
_read: set[str] = set()  # It is kept for the next report, because the suite may catch the error.
_twins: list[str] = []


class WithheldVariableError(Exception):
    pass


def stand_in(name: str) -> str:
    return f"withheld:see--muster-ray-env={name}"


def _explain(name: str) -> str:
    return (
        f"the suite read {name}, which looks like a secret and was not sent to this node; "
        f"send it with --muster-ray-env={name}, or unset it where pytest starts"
    )


def guard() -> None:
    """Watch this process and its forks."""
    if names := [name for name, value in os.environ.items() if value == stand_in(name)]:
        # With a twin interned, none of these objects can become the one behind a literal.
        _twins.extend(sys.intern(name.encode(errors="replace").decode()) for name in names)
        _guard(os.environ, names)
        _guard(os.environb, list(map(os.fsencode, names)))


def _guard(environ: Any, names: list[Any]) -> None:
    plain = type(environ)
    # A copy of all variables asks with the very objects that it got by iterating, and is no read.
    listed = {name: name for name in names}

    def iterate(self: Any) -> Iterator[Any]:
        return (listed.get(name, name) for name in plain.__iter__(self))

    def get(self: Any, key: Any) -> Any:
        __tracebackhide__ = True
        value = plain.__getitem__(self, key)
        if listed.get(key, key) is not key:
            name = os.fsdecode(key)
            if os.fsdecode(value) == stand_in(name) and not _only_saves(sys._getframe(1)):
                _read.add(name)
                raise WithheldVariableError(_explain(name))
        return value

    environ.__class__ = type(plain.__name__, (plain,), {"__iter__": iterate, "__getitem__": get})


def _only_saves(frame: FrameType) -> bool:
    while frame.f_back and frame.f_globals.get("__name__") in _PASS_READS_ON:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(_ONLY_SAVE)


def _failed_for_reads(report: _Report) -> _Report:
    if _read:
        report.outcome, report.longrepr = "failed", "\n".join(map(_explain, sorted(_read)))
        vars(report).pop("wasxfail", None)
    return report


class WithheldReads:
    """This plugin fails whatever has read a withheld variable."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        return _failed_for_reads((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = _failed_for_reads((yield))
        _read.clear()
        return report

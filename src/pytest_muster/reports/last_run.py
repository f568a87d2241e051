"""Keeps an earlier run's reports from passing for those of a run that ends without any."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from pytest_muster import options
from pytest_muster.util.outputs import JUNIT, check_output, is_stream

_UNFINISHED = "this run could not start, was killed, or is still going; its log says which"


def replace_reports(config: pytest.Config, *, has_workers: bool, junit: Path | None = None) -> None:
    """Call this before anything else can fail. A bad path for one report spares no other."""
    given = config.known_args_namespace
    runs_tests = options.runs_tests(given)
    try:
        replace_junit(config, junit or getattr(given, "xmlpath", None), runs_tests)
    finally:
        if runs_tests and options.is_set(config, "html"):
            from pytest_muster.reports.page.plugin import replace_last_page

            replace_last_page(config, has_workers=has_workers)


def replace_junit(config: pytest.Config, given: str | Path | None, runs_tests: bool) -> None:
    """pytest writes its report only at the end, and over any file."""
    if not given:
        return
    path = config.invocation_params.dir / os.path.expanduser(os.path.expandvars(given))
    if is_stream(path) or not os.path.isfile(path):
        return
    try:
        check_output(path, JUNIT)
        if runs_tests:
            _write_notice(path)
    except OSError as error:
        raise pytest.UsageError(f"--junitxml: cannot write {path}: {error.strerror}") from None


def _write_notice(path: Path) -> None:
    from pytest_muster.reports.junit.suites import write_error_report

    try:
        write_error_report(path, "run", _UNFINISHED)
    except OSError:
        # pytest writes in place, which also works in a read-only folder or a mounted file.
        path.write_bytes(b"")

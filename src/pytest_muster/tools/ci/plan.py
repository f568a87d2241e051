"""Turns a job's flags and files into the pytest run of each case."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from pytest_muster import options
from pytest_muster.config.ids import prefix
from pytest_muster.config.settings import MOST_WORKERS
from pytest_muster.history.arguments import arguments_to_show
from pytest_muster.history.records import CASE
from pytest_muster.selection.platforms import Platform
from pytest_muster.selection.plugin import files_of
from pytest_muster.selection.waives import Waives
from pytest_muster.tools.ci.cases import Case, read_cases
from pytest_muster.tools.ci.factors import ParallelFactors
from pytest_muster.tools.ci.idle_options import refuse_idle
from pytest_muster.tools.ci.plugin import CaseSettings
from pytest_muster.util.text import file_of

RETRIES = 1
TIMEOUT = 2400
OVERRIDE = "LLM_TEST_PARALLEL_OVERRIDE"


@dataclass(frozen=True)
class CasePlan:
    case: Case
    arguments: Sequence[str]
    settings: CaseSettings
    report_name: str
    note: str


class JobPlanner:
    """Owns what all cases of a job share. It raises FileError or UsageError for bad input."""

    def __init__(self, config: pytest.Config, arguments: Sequence[str]) -> None:
        self.notes: list[str] = []
        self._config = config
        self._arguments = arguments
        self._platform = Platform(config)
        self._override = _override()

    def cases(self, file: Path | None) -> list[Case]:
        checking = options.is_set(self._config, "waives-check")
        waives = Waives(files_of(self._config, "waives"), self._platform, checking, bool(file))
        if file:
            return read_cases(file, self._platform, [] if checking else waives.entries, self.notes)
        return [Case(shlex.join(arguments_to_show(self._plain_arguments())) or ".")]

    def _plain_arguments(self) -> Iterator[str]:
        """The arguments without muster's options and their values."""
        words, parsed = iter(self._arguments), vars(self._config.known_args_namespace)
        for word in words:
            if not word.startswith("--muster"):
                yield word
            elif isinstance(parsed.get(word[2:].replace("-", "_")), str | list):
                next(words, None)

    def plan(
        self, case: Case, factors: ParallelFactors | None, cap: int, run_ray: bool
    ) -> CasePlan:
        refuse_idle(case.words, self._config.known_args_namespace)
        limit = case.time_limit
        defaults = {"retries": str(RETRIES), "timeout": str(TIMEOUT if limit is None else limit)}
        note = f"{OVERRIDE} gives {self._override} slots" if self._override else ""
        if factors and not self._override:
            gpu = self._platform.value("gpu") or ""
            factor = factors.get(case.name, gpu) or factors.get(_other_name(case), gpu)
            if factor:
                defaults["workers"] = str(min(factor, cap, MOST_WORKERS))
                capped = f", capped at {cap}" if factor > cap else ""
                note = f"the profile gives {factor} slots{capped}"
            else:
                machine = gpu or "a machine without GPUs"
                note = f"not in the profile for {machine}, so it is measured"
        settings = CaseSettings(
            {CASE: case.name} if case.entry else {}, defaults, self._override, run_ray
        )
        if case.entry:
            settings = replace(settings, cases_file=str(case.entry.file))
        if entry := case.marked_by:
            settings = replace(
                settings, markers=dict(entry.markers), file=str(entry.file), line=entry.line
            )
        arguments = [*self._arguments, *case.words]
        return CasePlan(
            case, arguments, settings, self._report_name(case, arguments, run_ray), note
        )

    def _report_name(self, case: Case, arguments: Sequence[str], run_ray: bool) -> str:
        """The name differs among stages and shards, and is the same when a job is repeated."""
        stage, shard = prefix(self._config), options.read(self._config, "shard", str, "")
        identity = [stage, shard, run_ray, *(a for a in arguments if a != "--muster-resume")]
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", f"{stage} {case.name}")[:100].strip("-")
        return f"{readable or 'tests'}-{digest[:16]}.xml"


def _other_name(case: Case) -> str:
    """The case's line as typed, or else the name under which the history exports the run."""
    if case.entry:
        return case.entry.name
    words = shlex.split(case.name)
    return shlex.join(word for word in words if os.path.exists(file_of(word))) or "."


def _override() -> int | None:
    text = os.environ.get(OVERRIDE, "").strip()
    if text and not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= MOST_WORKERS):
        cause = f"expected a whole number from 1 to {MOST_WORKERS}"
        raise pytest.UsageError(f"{OVERRIDE}={text}: {cause}")
    return int(text) if text else None


class _ConfigRead(Exception):
    def __init__(self, config: pytest.Config) -> None:
        self.config = config


class _StopBeforeConftests:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        raise _ConfigRead(early_config)
        yield


def read_configuration(arguments: Sequence[str]) -> pytest.Config:
    """The arguments as pytest reads them, with the ini file and PYTEST_ADDOPTS.

    pytest is stopped before it loads a conftest file, which might start a GPU, crash or hang.
    """
    try:
        code = pytest.main(["-p", "muster", *arguments], plugins=[_StopBeforeConftests()])
    except _ConfigRead as read:
        return read.config
    raise SystemExit(code)  # pytest has printed the reason.

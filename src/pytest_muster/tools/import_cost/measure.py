"""Measures a statement in new interpreters."""

from __future__ import annotations

import inspect
import marshal
import mmap
import os
import signal
import statistics
import sys
import tempfile
import textwrap
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_muster.machine import cuda
from pytest_muster.processes.child import Child
from pytest_muster.processes.tree import describe_exit
from pytest_muster.tools.import_cost import probe
from pytest_muster.tools.import_cost.cost import Baseline, ImportCost, TracedImport, tidy

RUNS = 5
MOST_RUNS = 100
TIMEOUT = 300.0
# This variable names those that the controller has set, which could hide that CUDA is started.
ADDED_VARIABLES = "MUSTER_DEFAULTS"
_TRACING = ("COV_CORE_", "COVERAGE_PROCESS_", "PYTHONINSPECT")
_BASELINE_RUNS = 3
_OUTPUT_SHOWN = 4_000


class ImportFailedError(Exception):
    """The statement raised, crashed or hung. The text has the evidence."""


def is_module_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def as_statement(text: str) -> str:
    """A module's name stands for importing it."""
    statement = textwrap.dedent(text).strip()
    if not statement:
        raise ValueError("expected a module or a statement, such as mylib or 'import mylib'")
    statement = f"import {statement}" if is_module_name(statement) else statement
    try:
        compile(statement, "<statement>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{text!r:.80} is neither a module nor a statement: {error}") from None
    return statement


def measure(
    statement: str, *, runs: int = RUNS, timeout: float = TIMEOUT, path: Sequence[str] | None = None
) -> ImportCost:
    """`path` replaces the interpreters' `sys.path`. `timeout` is for each of them."""
    if not (isinstance(runs, int) and 1 <= runs <= MOST_RUNS):
        raise ValueError(f"runs must be a whole number from 1 to {MOST_RUNS}")
    if not 0 < timeout < threading.TIMEOUT_MAX:
        raise ValueError("timeout must be a number of seconds above 0")
    # Watching for CUDA takes time and modules, so the warm-up does it.
    warm_up = _run(statement, path, timeout, inspect.getsource(cuda))
    timed = sorted((_run(statement, path, timeout) for _ in range(runs)), key=_seconds)
    bare = [_run("pass", path, TIMEOUT) for _ in range(_BASELINE_RUNS)]
    baseline = Baseline(
        statistics.median(run["lifetime"] for run in bare),
        _peak(bare),
        frozenset(bare[0]["modules"]),
    )
    return ImportCost(
        statement=statement,
        # The probe times itself, which leaves out the interpreter's start and its noise.
        seconds=statistics.median(map(_seconds, timed)),
        peak_memory_bytes=max(0, _peak(timed) - baseline.peak_memory_bytes),
        cuda_chain=None if warm_up["cuda_chain"] is None else tidy(warm_up["cuda_chain"]),
        baseline=baseline,
        modules=frozenset(name for run in timed for name in run["modules"]),
        samples=tuple(map(_seconds, timed)),
        has_cuda_driver=warm_up["has_cuda_driver"],
        _imports=[
            TracedImport(name, importer, seconds, pages * mmap.PAGESIZE, worked)
            for name, importer, seconds, pages, worked in timed[(runs - 1) // 2]["imports"]
        ],
    )


def _seconds(run: dict[str, Any]) -> float:
    return float(run["seconds"])


def _peak(runs: Sequence[dict[str, Any]]) -> int:
    return round(statistics.median(int(run["peak"]) for run in runs))


def _environment() -> dict[str, str]:
    ours = os.environ.get(ADDED_VARIABLES, "").split()
    return {
        name: value
        for name, value in os.environ.items()
        if name not in ours and not name.startswith(_TRACING)
    }


def _run(
    statement: str, path: Sequence[str] | None, timeout: float, cuda_source: str = ""
) -> dict[str, Any]:
    folder = Path(tempfile.mkdtemp(prefix="muster-import-"))
    entries = None if path is None else [str(entry) for entry in path]
    (folder / "request").write_bytes(marshal.dumps((statement, entries, cuda_source)))
    # `processes.python` would import muster, and the modules that it loads would look free.
    command = [sys.executable, "-u", "-Xfaulthandler", "-c", inspect.getsource(probe), str(folder)]
    with Child(command, folder, _environment()) as child:
        if (ended := child.wait(timeout)) is None:
            child.dump_stacks(signal.SIGABRT)
        try:
            result: dict[str, Any] = marshal.loads((folder / "result").read_bytes())
        except (FileNotFoundError, EOFError):
            cause = ended and f"the interpreter {describe_exit(ended.code)}"
            result = {"error": cause or f"it took over {timeout:g} s"}
        if "error" not in result:
            return result | {"lifetime": ended.seconds if ended else timeout}
        output = child.last_output(_OUTPUT_SHOWN).strip()
    evidence = result["error"].rstrip() + (f"\nIts last output:\n{output}" if output else "")
    raise ImportFailedError(f"{statement} failed:\n{evidence}")

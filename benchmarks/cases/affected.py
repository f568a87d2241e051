"""What recording costs, how few tests an edit reaches, and whether any failure is missed."""

from __future__ import annotations

import ast
import copy
import random
import resource
import shutil
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import commands, verdicts
from benchmarks.cases.real import PROJECTS, Project
from benchmarks.harness import Bench, CaseFailed, Figure, ratio
from benchmarks.suites import Suite, muster, numbered_tests

_ONLY = ("--muster-affected=only", "--muster-workers=1", "-pno:pytest-testmon")
_TESTMON = ("--testmon",)
_PLAIN = ("-pno:pytest-testmon",)
# The tests that are left out assert how long they take.
_MUTATED = Project("sqlparse", 0, ["tests", "--ignore=tests/test_dos_prevention.py"])
_SWAPS: dict[type, type] = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.And: ast.Or, ast.Or: ast.And,
    ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE,
    ast.GtE: ast.Gt, ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.In: ast.NotIn, ast.NotIn: ast.In,
}  # fmt: skip
_TABLES = "keywords.py"  # Its thousand words would draw most of the mutants.
_ENDLESS = 12  # seconds


def recording(bench: Bench) -> Iterator[Figure]:
    """Both runs have a history, and the one that records finds no earlier record."""
    without = replace(muster(), has_history=True)
    with_it = without.adding("--muster-affected=first")
    ratios = []
    for project in PROJECTS:
        print(f" {project.name}", file=sys.stderr, flush=True)
        suite = project.suite()
        suite.checked_run(muster())
        plain, recorded = bench.race(suite.timed(without), suite.timed(with_it))
        cost = ratio(recorded, plain, at_most=1.15 if sys.version_info >= (3, 12) else None)
        ratios.append(cost.value)
        yield from (replace(f, name=f"{project.name}: {f.name}") for f in (plain, recorded, cost))
    yield Figure("geometric mean", statistics.geometric_mean(ratios), "x")


def one_edit(bench: Bench) -> Iterator[Figure]:
    functions = numbered_tests("def f{number}(x):\n    return x + {number}\n", 50)
    tests = numbered_tests("def test_{number}():\n    assert lib.f{number}(0) == {number}\n", 50)
    Suite(bench.folder, {}).write({"lib.py": functions, "test_lib.py": f"import lib\n{tests}"})
    _pytest(bench.folder, *_ONLY)
    (bench.folder / "lib.py").write_text(functions.replace("x + 25", "x + 250"), encoding="utf-8")
    run = _pytest(bench.folder, *_ONLY)
    if run.failures != {"test_lib::test_25"}:
        raise CaseFailed(f"only the edited function's test should fail, not {run.failures}")
    yield Figure("other tests that ran", run.tests - 1, at_most=2)


class Outcome(NamedTuple):
    is_red: bool
    failures: set[str]
    tests: int
    cpu_seconds: float


def _pytest(root: Path, *arguments: str, limit: float = 120) -> Outcome:
    report = root / ".muster" / "junit.xml"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", f"--junitxml={report}", *arguments]
    before = _cpu_seconds()
    code = commands.run(commands.with_loopback_only(command), root, limit=limit).exit_code
    found = verdicts.read(report) if report.exists() else {}
    failures = {test for test, verdict in found.items() if verdict == verdicts.FAILED}
    # testmon exits with 5 when it selects nothing.
    return Outcome(code not in (0, 5), failures, len(found), _cpu_seconds() - before)


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _mutant_of(node: ast.AST) -> ast.expr | None:
    match copy.copy(node):
        case ast.Constant(bool(value)):
            return ast.Constant(not value)
        case ast.Constant(int(value)):
            return ast.Constant(value + 1)
        case ast.Constant(str(value)) if node.lineno == node.end_lineno and len(value) < 20:  # type: ignore[attr-defined]
            return ast.Constant(f"X{value}")
        case ast.UnaryOp(ast.Not(), operand):
            return operand
        case ast.BinOp(op=op) | ast.BoolOp(op=op) as changed if type(op) in _SWAPS:
            changed.op = _SWAPS[type(op)]()
            return changed
        case ast.Compare(left, [first, *rest], others):
            return ast.Compare(left, [_SWAPS[type(first)](), *rest], others)
    return None


def _mutants(library: Path) -> Iterator[tuple[Path, int, bytes]]:
    """Yield each file and line that can be mutated, with the file's new content."""
    for file in sorted(each for each in library.rglob("*.py") if each.name != _TABLES):
        lines = file.read_bytes().splitlines(keepends=True)
        nodes = [n for n in ast.walk(ast.parse(b"".join(lines))) if isinstance(n, ast.expr)]
        texts = {part for n in nodes if isinstance(n, ast.JoinedStr) for part in ast.walk(n)}
        for node in nodes:
            if node not in texts and (mutant := _mutant_of(node)):
                first, last = node.lineno - 1, node.end_lineno or 0
                parts = [
                    *lines[:first], lines[first][: node.col_offset],
                    f"({ast.unparse(mutant)})".encode(),
                    lines[last - 1][node.end_col_offset :], *lines[last:],
                ]  # fmt: skip
                yield file, node.lineno, b"".join(parts)


class Selector:
    """Owns a copy of the suite, and the record that a tool has made of it before any mutation."""

    def __init__(self, name: str, root: Path, options: tuple[str, ...]) -> None:
        self.name = name
        self.runs: list[Outcome] = []
        self._root = shutil.copytree(_MUTATED.fetch(), root)
        self._arguments = (*options, *_MUTATED.arguments)
        for _ in range(2):  # The first run fills the caches.
            for file in self._record():
                file.unlink()
            self.whole = _pytest(root, *self._arguments)
        if self.whole.is_red or not self.whole.tests:
            raise CaseFailed(f"the suite does not pass under {name}")
        self._kept = {file: file.read_bytes() for file in self._record()}

    def _record(self) -> list[Path]:
        return [*self._root.glob(".testmondata*"), *self._root.glob(".muster/history*")]

    def try_mutant(self, name: Path, content: bytes, limit: float = 120) -> Outcome:
        file = self._root / name
        original = file.read_bytes()
        for each in self._record():
            each.unlink()
        for each, kept in self._kept.items():
            each.write_bytes(kept)
        shutil.rmtree(self._root / ".pytest_cache", ignore_errors=True)
        self._write(file, content)
        try:
            self.runs.append(_pytest(self._root, *self._arguments, limit=limit))
        finally:
            self._write(file, original)
        return self.runs[-1]

    def _write(self, file: Path, content: bytes) -> None:
        file.write_bytes(content)
        for compiled in file.parent.glob(f"__pycache__/{file.stem}.*"):
            compiled.unlink()


def mutation(bench: Bench) -> Iterator[Figure]:
    """Times are CPU seconds. A saving is over plain pytest, unless its name says otherwise."""
    source = _MUTATED.fetch()
    random.Random(0).shuffle(mutants := list(_mutants(source / _MUTATED.name)))
    whole, *tools = [
        Selector(name, bench.folder / name, options)
        for name, options in [("pytest", _PLAIN), ("muster", _ONLY), ("testmon", _TESTMON)]
    ]
    for file, line, content in mutants:
        name = file.relative_to(source)
        if len(whole.runs) == bench.scaled(100):
            break
        try:
            runs = [whole.try_mutant(name, content, limit=_ENDLESS)]
        except CaseFailed:  # The mutant loops for ever, so another takes its place.
            continue
        runs += [tool.try_mutant(name, content) for tool in tools]
        shown = (f"{len(r.failures)} of {r.tests} fail in {r.cpu_seconds:.1f} s" for r in runs)
        print(f"  {name}:{line}: {', '.join(shown)}", file=sys.stderr, flush=True)
    yield Figure("mutants that fail the whole run", sum(run.is_red for run in whole.runs))
    for tool in tools:
        pairs, target = (
            list(zip(whole.runs, tool.runs, strict=True)),
            0 if tool is tools[0] else None,
        )
        missed = sum(full.is_red and not run.is_red for full, run in pairs)
        yield Figure(f"{tool.name}: mutants missed", missed, at_most=target)
        left_out = sum(len(full.failures - run.failures) for full, run in pairs)
        yield Figure(f"{tool.name}: failing tests left out", left_out, at_most=target)
        counts = [sum(run.tests for run in runs) for runs in zip(*pairs, strict=True)]
        yield Figure(f"{tool.name}: tests saved", 100 - 100 * counts[1] / counts[0], "%")
        seconds = [sum(run.cpu_seconds for run in runs) for runs in zip(*pairs, strict=True)]
        yield Figure(f"{tool.name}: time saved", 100 - 100 * seconds[1] / seconds[0], "%")
        share = seconds[1] / len(pairs) / tool.whole.cpu_seconds
        yield Figure(f"{tool.name}: time saved over its own whole run", 100 - 100 * share, "%")

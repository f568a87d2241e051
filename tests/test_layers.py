"""What each part of the package may import and call."""

import ast
from collections import Counter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src/pytest_muster"

# A package imports only from the rows above its own. docs/architecture.md shows the same table.
LAYERS = (
    "util keys options hookspecs",
    "processes scheduling machine",
    "compat frameworks history",
    "sharing",
    "config",
    "markers startup",
    "children",
    "affected",
    "protocol selection metrics hygiene",
    "worker reports",
    "node",
    "cluster",
    "controller",
    "server",
    "tools.ci tools.import_cost tools.launch tools.orchestration tools.watch tools.why",
    "tools.doctor",
    "cli fixtures xdist_fixtures",
    "plugin",
)
LAYER_OF = {package: row for row, names in enumerate(LAYERS) for package in names.split()}
FRAMEWORKS = ("jax", "jaxlib", "mlflow", "mpi4py", "numpy", "paddle", "psycopg", "ray", "torch")
ADAPTERS = (
    "cluster/", "frameworks/", "history/store/postgresql.py", "hygiene/", "tools/launch/",
    "tools/orchestration/",
)  # fmt: skip
# Each is loaded only once its framework is wanted, so others import it inside a function.
BUILT_ON = {
    "cluster/actor.py": "ray",
    "cluster/relay.py": "ray",
    "history/store/postgresql.py": "psycopg",
    "tools/orchestration/mpi_pool.py": "mpi4py",
}
PURE = (
    "__future__", "abc", "bisect", "collections", "dataclasses", "enum", "functools", "heapq",
    "itertools", "math", "operator", "typing", "pytest_muster.scheduling",
)  # fmt: skip
# A clock cannot be reached without an import, but these can.
IMPURE_BUILTINS = {"__import__", "breakpoint", "eval", "exec", "input", "open", "print"}


def within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def imports(node, file, at_load=True):
    """Each module that is imported below this node, and whether loading the file does it."""
    match node:
        case ast.Import(names):
            yield from ((each.name, at_load) for each in names)
        case ast.ImportFrom(module, names, level):
            parents = ["pytest_muster", *file.split("/")][:-level] if level else []
            yield from (
                (".".join(filter(None, [*parents, module, n.name])), at_load) for n in names
            )
        case ast.Call(ast.Name(call) | ast.Attribute(_, call), [ast.Constant(str(module)), *_]):
            if call in ("__import__", "import_module"):
                yield module, at_load
    for child in ast.iter_child_nodes(node):
        in_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
        is_put_off = in_function or (for_types and child in node.body)
        yield from imports(child, file, at_load and not is_put_off)


def framework_of(module):
    for file, framework in BUILT_ON.items():
        if within(module, [f"pytest_muster.{file.removesuffix('.py').replace('/', '.')}"]):
            return framework
    return module.partition(".")[0] if within(module, FRAMEWORKS) else None


def package_of(module):
    """The entry of LAYERS that holds one of muster's modules."""
    (package,) = (name for name in LAYER_OF if within(module, [f"pytest_muster.{name}"]))
    return package


def breaches(file, source):
    tree = ast.parse(source)
    for module, at_load in imports(tree, file):
        if within(module, ["pytest_muster"]):
            ours = package_of(f"pytest_muster.{file.removesuffix('.py').replace('/', '.')}")
            theirs = package_of(module)
            if theirs != ours and LAYER_OF[theirs] >= LAYER_OF[ours]:
                yield f"{file} imports {module}, which is not in a lower layer"
                continue
        if within(module, FRAMEWORKS) and not file.startswith(ADAPTERS):
            yield f"{file} imports {module}, and is no adapter"
        elif at_load and framework_of(module) not in (None, BUILT_ON.get(file)):
            yield f"{file} imports {module} as it loads"
        if file.startswith("scheduling/") and not within(module, PURE):
            yield f"{file} imports {module}, which is not known to be pure"
        knows_pytest = within(
            module, ["_pytest", "pluggy", "pytest", "pytest_muster.keys", "xdist"]
        )
        if file.startswith(("util/", "processes/", "history/")) and knows_pytest:
            yield f"{file} imports {module}, and must not know of pytest"
        if file == "controller/gang.py" and within(module, ["os", "time", "pytest_muster.util"]):
            yield f"{file} imports {module}, and must do no I/O and read no clock"
    if file.startswith("scheduling/"):
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        yield from (f"{file} uses {name}" for name in sorted(names & IMPURE_BUILTINS))


def test_the_package_keeps_to_its_layers():
    sources = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    assert {"scheduling/scheduler.py", "processes/supervisor.py"} <= sources.keys()
    assert [each for file in sources for each in breaches(file, sources[file].read_bytes())] == []


def test_no_class_name_has_two_meanings():
    trees = [ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert [name for name, count in Counter(n.name for n in nodes).items() if count > 1] == []


@pytest.mark.parametrize(
    ("file", "source", "breach"),
    [
        ("scheduling/a.py", "from time import monotonic", "not known to be pure"),
        ("scheduling/a.py", "def f():\n import os.path", "not known to be pure"),
        ("scheduling/a.py", "from ..util import clock", "not known to be pure"),
        ("controller/gang.py", "from ..util.clock import monotonic", "read no clock"),
        ("node/a.py", "def f():\n from pytest_muster.controller import plan", "lower layer"),
        ("worker/a.py", "if TYPE_CHECKING:\n import pytest_muster.reports.trace", "lower layer"),
        ("tools/why/a.py", "from ..doctor import findings", "lower layer"),
        ("scheduling/a.py", "def f(): print(1)", "uses print"),
        ("scheduling/a.py", "read = open", "uses open"),
        ("controller/a.py", "def f():\n import torch.cuda", "no adapter"),
        ("controller/a.py", "def f(): importlib.import_module('ray')", "no adapter"),
        ("controller/a.py", "from pytest_muster.history.store import postgresql", "as it loads"),
        ("frameworks/a.py", "try:\n from jax import numpy\nfinally: pass", "as it loads"),
        ("frameworks/a.py", "if TYPE_CHECKING: pass\nelse:\n import numpy", "as it loads"),
        ("cluster/actor.py", "import ray, torch", "imports torch as it loads"),
        ("processes/a.py", "def f():\n from _pytest import config", "know of pytest"),
        ("processes/a.py", "from pytest_muster import keys", "know of pytest"),
    ],
)
def test_each_kind_of_breach_is_found(file, source, breach):
    (found,) = breaches(file, source)
    assert breach in found

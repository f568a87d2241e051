import json
from dataclasses import replace

import pytest

from pytest_muster.history.location import DEFAULT
from pytest_muster.tools.import_cost.measure import measure
from pytest_muster.tools.import_cost.recorded import Earlier, as_metrics, earlier_cost, regressions
from support.recording import stored_metrics
from support.repository import commit, git
from support.simulated_gpu import Machine

CHAIN = "lib -> lib.models -> lib.kernels"


def imports(suite, *arguments):
    result = suite.muster("imports", "--runs=1", *arguments)
    print(result.stdout, result.stderr)
    return result


@pytest.fixture
def deep(suite, tmp_path):
    """A package whose third-level import sleeps 300 ms and starts CUDA, as torch decides to."""
    suite.env = Machine(tmp_path / "gpu").environ(suite.env)
    suite.file("lib/__init__.py", "import lib.models")
    suite.file("lib/models.py", "import ctypes, lib.kernels")
    suite.file(
        "lib/kernels.py",
        """
        import ctypes, os, time
        time.sleep(0.3)
        if not os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK"):
            ctypes.CDLL("libcuda.so.1").cuInit(0)
        """,
    )
    return suite


def test_the_command_prints_the_chain_that_is_slow_and_starts_cuda(deep):
    result = imports(deep, "lib", "--max-time=0.2", "--no-cuda", "--forbid", "ctypes")
    assert result.returncode == 1
    assert f" s  {CHAIN}\n" in result.stdout
    assert "over the budget of 0.2 s" in result.stdout
    assert f"FAILED import lib starts CUDA: {CHAIN}\n" in result.stdout
    assert "loads ctypes, which is forbidden: lib -> lib.models -> ctypes\n" in result.stdout


def test_loading_the_driver_is_not_starting_it(deep):
    load = "import ctypes; cuda = ctypes.CDLL('libcuda.so.1')"
    result = imports(deep, load, "--no-cuda", f"{load}; cuda.cuInit(0)", "--json")
    loaded, started = json.loads(result.stdout)["imports"]
    assert (loaded["ok"], loaded["has_cuda_driver"]) == (True, True)
    assert started["problems"] == ["starts CUDA: the statement itself"]


@pytest.mark.parametrize("mode", ["-q", "--muster"])
def test_the_fixture_prints_the_chain_and_records_the_cost(deep, mode):
    deep.file("src/light.py", "")
    deep.ini("pythonpath = src")
    deep.write(
        test_a="""
        def test_cuda(import_cost):
            assert not import_cost("import lib", runs=1).started_cuda
        def test_light(import_cost):
            cost = import_cost("light", runs=1)
            assert "pytest" not in cost.modules and cost.peak_memory_bytes < 1e6
        def test_absent(import_cost):
            import_cost("import absent")
        """
    )
    result = deep.pytest(mode)
    assert result.summary == "2 failed, 1 passed"
    assert f"CUDA is started by {CHAIN}" in result.output
    assert "No module named 'absent'" in result.text("test_absent")
    assert sorted((m.labels["statement"], m.unit) for m in stored_metrics(deep.root / DEFAULT)) == [
        (f"import {name}", unit) for name in ("lib", "light") for unit in ("bytes", "s")
    ]


def test_budgets_come_from_pyproject_and_a_failed_import_stops_no_other(suite):
    suite.file("big.py", "data = b'x' * 20_000_000")
    suite.file("pyproject.toml", "[tool.muster.imports]\nabsent = {}\nbig = {max-memory = '10MB'}")
    result = imports(suite, "--json", "--history=off")
    absent, big = json.loads(result.stdout)["imports"]
    assert (result.returncode, "ModuleNotFoundError" in absent["error"]) == (1, True)
    assert "over the budget of 9.5 MiB" in big["problems"][0]
    assert not (suite.root / ".muster").exists()
    assert imports(suite, "big", "--max-memory=30MB").returncode == 0


def test_against_uses_only_what_was_measured_on_a_clean_tree(suite):
    suite.file("lib.py", "")
    git(suite.root, "init", "-q")
    git(suite.root, "add", "lib.py")
    commit(suite.root)
    git(suite.root, "tag", "-a", "-m", "release", "v1")
    assert imports(suite, "lib").returncode == 0
    suite.file("lib.py", "data = b'x' * 20_000_000")
    for _ in range(2):
        result = imports(suite, "lib", "--against=v1", "--json")
        (item,) = json.loads(result.stdout)["imports"]
        assert (result.returncode, item["against"]["peak_memory_bytes"] < 1e6) == (1, True)
        assert item["problems"][-1].startswith("needs ")
    assert "no figures for `import os`" in imports(suite, "os", "--against=v1").stderr


def test_noise_is_not_a_regression(tmp_path):
    cost = replace(measure("pass", runs=1), seconds=1.0, peak_memory_bytes=100_000_000)
    here = as_metrics(cost, tmp_path)
    elsewhere = [replace(metric, host="other", value=1.0) for metric in here] * 2
    assert earlier_cost("pass", elsewhere) == Earlier(1.0, 1, False)
    earlier = earlier_cost("pass", here + elsewhere)
    noisy = replace(cost, seconds=1.5, samples=(1.1, 1.5, 1.9), peak_memory_bytes=105_000_000)
    assert regressions(noisy, earlier, "main") == []
    assert regressions(replace(noisy, samples=(1.2, 1.5, 1.9)), earlier, "main") == [
        "takes 1.500 s, up from 1.000 s at main"
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a module"),
        (["import"], "neither a module nor a statement"),
        (["os", "--max-time=soon"], "--max-time: expected a time"),
        (["os", "--runs=0"], "--runs must be"),
        (["os", "--against=nowhere"], "git knows no commit"),
    ],
)
def test_errors_name_their_cause(suite, arguments, cause):
    result = imports(suite, *arguments)
    assert (result.returncode, cause in result.stderr) == (4, True)


@pytest.mark.slow
def test_a_statement_that_uses_torch(suite):
    pytest.importorskip("torch")
    result = imports(suite, "import torch; torch.cuda.device_count()", "--json")
    (item,) = json.loads(result.stdout)["imports"]
    assert (item["ok"], "torch.cuda" in item["modules"]) == (True, True)
    assert item["largest_chains"][0]["chain"][0] == "torch"

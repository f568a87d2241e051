import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_example_suite_passes(suite):
    shutil.copytree(ROOT / "examples", suite.root, dirs_exist_ok=True)
    suite.env["CUDA_VISIBLE_DEVICES"] = ""
    result = suite.run()
    assert (result.code, result.summary.split(", ")[:2]) == (0, ["9 passed", "1 skipped"])
    assert "start by preload" in result.output


def test_the_wheel_works_away_from_the_checkout(suite, start, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    installed = tmp_path / "site-packages"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        files = {path for path in (ROOT / "src").rglob("*") if path.is_file()}
        wanted = {str(f.relative_to(ROOT / "src")) for f in files if "__pycache__" not in f.parts}
        assert wanted - set(wheel.namelist()) == set()
        wheel.extractall(installed)
    suite.env["PYTHONPATH"] = str(installed)
    suite.write(
        test_it=f"""
        @pytest.mark.ranks(2, backend="env")
        def test_it():
            assert sys.modules["pytest_muster"].__file__.startswith({str(installed) + os.sep!r})
    """
    )
    assert suite.run(start).summary == "1 passed"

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


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder that holds what the wheel does."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        files = {path for path in (ROOT / "src").rglob("*") if path.is_file()}
        wanted = {str(f.relative_to(ROOT / "src")) for f in files if "__pycache__" not in f.parts}
        assert wanted - set(wheel.namelist()) == set()
        wheel.extractall(folder / "site-packages")
    return folder / "site-packages"


@pytest.fixture
def away(suite, installed):
    """A suite that passes only with the wheel's code."""
    suite.env["PYTHONPATH"] = str(installed)
    suite.write(
        test_it=f"""
        @pytest.mark.ranks(2, backend="env")
        def test_it():
            assert sys.modules["pytest_muster"].__file__.startswith({str(installed) + os.sep!r})
    """
    )
    return suite


def test_the_wheel_works_away_from_the_checkout(away, start):
    assert away.run(start).summary == "1 passed"


def test_the_wheel_serves_muster_test_and_writes_the_page(away):
    away.env["XDG_RUNTIME_DIR"] = str(away.root.parent)
    try:
        for _ in range(2):  # The first run starts the server.
            done = away.muster("test", "-pmuster", "--muster-html=page.html")
            assert "1 passed" in done.stdout, done.stdout + done.stderr
    finally:
        stopped = away.muster("server", "stop")
    assert "stopped" in stopped.stdout
    assert "test_it" in (away.root / "page.html").read_text()

"""Which columns `muster history` shows."""

import pytest

from pytest_muster.cli.history import main
from support.recording import GIB, passed, record_run


@pytest.mark.parametrize(
    ("gpu", "columns"),
    [({}, "RAM test"), ({"gpu_model": "A", "gpu_memory": (GIB,)}, "GPU RAM test")],
)
def test_the_gpu_column_needs_a_measurement(tmp_path, capfd, gpu, columns):
    path = tmp_path / "history.sqlite3"
    record_run(path, passed("a", memory=GIB), passed("b", memory=GIB, **gpu))
    main(["largest", f"--history={path}"])
    assert capfd.readouterr().out.splitlines()[1].split() == columns.split()

"""What the doctor suggests installing."""

import pytest

from pytest_muster.cli import doctor
from pytest_muster.tools.doctor.findings import Findings, MachineSummary

BACKENDS = {"env": None, "mpi": "install mpi4py", "jax": "install jax"}


@pytest.mark.parametrize(
    ("used", "hints"), [([], []), (["env"], []), (["mpi"], ["  install mpi4py"])]
)
def test_only_what_the_suite_uses(used, hints):
    findings = Findings(MachineSummary(1, 1, 1, 1, [], None, BACKENDS), backends_used=used)
    assert [line for line in doctor._as_text(findings) if "install" in line] == hints

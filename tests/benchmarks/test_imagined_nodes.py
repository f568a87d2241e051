"""The stand-in for a large cluster speaks the controller's present protocol."""

import importlib.util
from pathlib import Path

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
def test_a_controller_gets_a_verdict_from_them_for_each_test(suite):
    suite.write(test_it="@pytest.mark.parametrize('n', range(8))\ndef test_it(n): pass")
    suite.env |= {"IMAGINED": "2 2 0.01", "PYTHONPATH": str(Path(__file__).parents[2])}
    options = "-pbenchmarks.imagined_nodes", "--muster-ray=auto", "--muster-ray-tree=shared"
    result = suite.pytest(*options)
    assert (result.code, result.summary) == (0, "8 passed")

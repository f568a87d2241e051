"""Narrows the fixture `start`."""

import pytest

# Under `spawn`, each worker costs an interpreter. It differs from `preload` in how a worker begins
# and ends, so a test of what the controller makes of its workers gains nothing from it.
without_spawn = pytest.mark.parametrize("start", ["preload", "fork"], indirect=True)

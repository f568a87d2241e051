"""What the fixture `import_cost` gives a test."""

from __future__ import annotations

import sys

import pytest

from pytest_muster.metrics.plugin import metrics_of
from pytest_muster.tools.import_cost.cost import ImportCost
from pytest_muster.tools.import_cost.measure import (
    RUNS,
    TIMEOUT,
    ImportFailedError,
    as_statement,
    measure,
)
from pytest_muster.tools.import_cost.recorded import as_metrics


class ImportMeter:
    def __init__(self, config: pytest.Config) -> None:
        self._root = config.rootpath
        self._metrics = metrics_of(config)

    def __call__(self, statement: str, *, runs: int = RUNS, timeout: float = TIMEOUT) -> ImportCost:
        __tracebackhide__ = True
        try:
            cost = measure(as_statement(statement), runs=runs, timeout=timeout, path=sys.path)
        except ImportFailedError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        print(cost)  # pytest shows the chains if the test goes on to fail.
        for metric in as_metrics(cost, self._root):
            self._metrics.add(metric)
        return cost

import pytest

from pytest_muster.history.records import Metric
from pytest_muster.metrics.rounding import distinct_figures
from pytest_muster.metrics.trends import trend_rows


@pytest.mark.parametrize(
    ("values", "unit", "figures"),
    [
        ([0.123456, 2], "s", ["0.1235 s", "2 s"]),
        ([0.1 + 0.2, 0.3], "", ["0.30000000000000004", "0.29999999999999999"]),
        ([99999.6, 100000], "", ["99,999.6", "100,000"]),
        ([-1e300, 1e-300], "", ["-1e+300", "1e-300"]),
        ([512, 2**30, 2**30 + 1], "bytes", ["512 B", "1 GiB", "1.000000001 GiB"]),
    ],
)
def test_different_values_never_look_alike(values, unit, figures):
    assert list(distinct_figures(values, unit).values()) == figures


def test_the_table_of_trends_tells_close_values_apart():
    metrics = [Metric("steps", value, "", {}, 0, "ci") for value in (10_000_001, 10_000_002)]
    assert trend_rows(metrics, 5)[0][:4] == ("10,000,002", "+1e-05%", "10,000,001", "10,000,002")

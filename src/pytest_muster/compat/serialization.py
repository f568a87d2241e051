"""Reports as they travel. The later ones of a test leave out what its first has said already."""

from __future__ import annotations

from typing import Any, cast

import pytest

from pytest_muster.compat import plugins

_REPEATED = ("nodeid", "location", "keywords")
_REPEATED_ATTRIBUTES = ("_id", *_REPEATED)  # pytest has `_id` from 9.2, and `nodeid` before.


def abridge(data: dict[str, Any], first: dict[str, Any] | None) -> dict[str, Any]:
    if first is None or any(data.get(name) != first.get(name) for name in _REPEATED):
        return data
    return {name: value for name, value in data.items() if name not in _REPEATED}


class Reviver:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_pytests_own = not plugins.of_others(config, "pytest_report_from_serializable")

    def __call__(self, data: dict[str, Any], earlier: list[pytest.TestReport]) -> pytest.TestReport:
        """`earlier` are the reports that the same process has made of this test."""
        report: pytest.TestReport
        if "nodeid" not in data:
            is_plain = data.get("$report_type") == "TestReport" and data["longrepr"] is None
            if is_plain and self._is_pytests_own:  # The hook would be a tenth of a quick test.
                report, first = object.__new__(pytest.TestReport), vars(earlier[0])
                vars(report).update(
                    {n: first[n] for n in _REPEATED_ATTRIBUTES if n in first}, **data
                )
                return report
            data |= {name: getattr(earlier[0], name) for name in _REPEATED}
        hook = self._config.hook.pytest_report_from_serializable
        return cast(pytest.TestReport, hook(config=self._config, data=data))

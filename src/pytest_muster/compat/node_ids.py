"""What selection needs of pytest's private parts: node ids, -k and -m, and JUnit's properties."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pytest
from _pytest.junitxml import xml_key
from _pytest.mark import KeywordMatcher, MarkMatcher, _parse_expression


def _same_kind(old: Any, text: str) -> Any:
    # Ids are text up to pytest 9.1, and `NodeId` objects from 9.2.
    return text if isinstance(old, str) else type(old).parse(text)


def set_node_id(item: pytest.Item, node_id: str) -> None:
    attribute = "_id" if hasattr(item, "_id") else "_nodeid"
    setattr(item, attribute, _same_kind(getattr(item, attribute), node_id))


def rename_remembered_failures(config: pytest.Config, rename: Callable[[str], str]) -> None:
    """Change the ids that --last-failed and --stepwise hold in memory."""
    if plugin := config.pluginmanager.get_plugin("lfplugin"):
        plugin.lastfailed = {
            _same_kind(old, rename(str(old))): value for old, value in plugin.lastfailed.items()
        }
    plugin = config.pluginmanager.get_plugin("stepwiseplugin")
    if plugin and (old := plugin.cached_info.last_failed):
        plugin.cached_info.last_failed = _same_kind(old, rename(str(old)))


def expression_filter(flag: str, text: str) -> Callable[[pytest.Item], bool]:
    """Returns pytest's filter for `-k TEXT` or `-m TEXT`, or raises ValueError."""
    try:
        expression = _parse_expression(text, f"bad {flag} expression")
    except pytest.UsageError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError(f"the {flag} expression is nested too deeply") from None
    if flag == "-k":
        return lambda item: expression.evaluate(KeywordMatcher.from_item(item))
    return lambda item: expression.evaluate(MarkMatcher.from_markers(item.iter_markers()))


def add_suite_properties(config: pytest.Config, properties: Mapping[str, str]) -> None:
    """The fixture `record_testsuite_property` does the same, but not under xdist."""
    if report := config.stash.get(xml_key, None):
        for name, value in properties.items():
            report.add_global_property(name, value)

"""The prefix of reported test ids. It is added after selection, which only sees bare ids."""

from __future__ import annotations

from collections.abc import Generator, Iterable

import pytest

from pytest_muster import options
from pytest_muster.compat import pytest_collection

_BARE_ID = pytest.StashKey[str]()


def _parse(text: str) -> str:
    if "::" in text or "[" in text or not text.isprintable():
        raise ValueError("expected printable text without '::' or '[', which divide a test id")
    return text.strip("/")


def prefix(config: pytest.Config) -> str:
    return options.read(config, "prefix", _parse, "")


def bare_id(item: pytest.Item) -> str:
    # `stash.get` would raise and catch an exception for each test without a prefix.
    if _BARE_ID in item.stash:
        return item.stash[_BARE_ID]
    return item.nodeid


def xdist_groups(item: pytest.Item) -> set[str]:
    return {
        str(mark.args[0] if mark.args else mark.kwargs.get("name", "default"))
        for mark in item.iter_markers("xdist_group")
    }


def ignore_group_suffixes(items: Iterable[pytest.Item]) -> None:
    """Keep out of the bare ids the "@group" that xdist before 3.9 adds for --dist=loadgroup."""
    for item in items:
        if groups := xdist_groups(item):
            item.stash[_BARE_ID] = item.nodeid.removesuffix("@" + "_".join(sorted(groups)))


class Prefixer:
    def __init__(self, text: str) -> None:
        self._start = f"{text}/"

    def rename(self, items: Iterable[pytest.Item]) -> None:
        for item in items:
            if _BARE_ID not in item.stash:
                item.stash[_BARE_ID] = item.nodeid
            pytest_collection.set_node_id(item, self._start + item.nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        # pytest's cache keeps bare ids, so that --lf works under any prefix, or none.
        config = session.config
        pytest_collection.rename_remembered_failures(config, lambda name: self._start + name)
        try:
            return (yield)
        finally:
            pytest_collection.rename_remembered_failures(
                config, lambda name: name.removeprefix(self._start)
            )

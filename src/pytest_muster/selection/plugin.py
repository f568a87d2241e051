"""Applies lists, waives, opt-in markers, the shard and the prefix to a run, in that order."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pytest

from pytest_muster import keys, options
from pytest_muster.compat.pytest_collection import add_suite_properties
from pytest_muster.config.ids import Prefixer, bare_id, ignore_group_suffixes, prefix
from pytest_muster.config.run_notes import record_notes
from pytest_muster.history.records import CASE, RunNote
from pytest_muster.keys import ORDER_IS_FIXED, SUITE_PROPERTIES, is_unstable
from pytest_muster.selection.collected import Collected, CollectedPaths
from pytest_muster.selection.lists import Lists, in_list_order
from pytest_muster.selection.marking import note_excused
from pytest_muster.selection.opt_in import OptIns
from pytest_muster.selection.platforms import Platform
from pytest_muster.selection.shards import ShardSpec, parse_shard, read_durations, take_shard
from pytest_muster.selection.unstable import UnstableTests
from pytest_muster.selection.waives import Waives
from pytest_muster.util.files import FileError

_SUMMARY = "muster_selection"


@dataclass
class _Summary:
    """The result of selection. Workers send it to xdist's controller, which collects nothing."""

    notes: list[str] = field(default_factory=list)
    properties: dict[str, str] = field(default_factory=dict)
    may_be_empty: bool = False


def files_of(config: pytest.Config, name: str) -> list[Path]:
    base = config.invocation_params.dir
    if config.inipath and not options.on_command_line(config, name):
        base = config.inipath.parent
    return [base / os.path.expanduser(text) for text in options.read_all(config, name, str)]


def register(config: pytest.Config) -> None:
    try:
        config.pluginmanager.register(Selection(config), "muster-selection")
    except FileError as error:
        raise pytest.UsageError(str(error)) from None


class Selection:
    """A plugin that owns the run's lists, waives and shard, and applies them to its tests."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._summary: _Summary | None = None
        self._checking = options.is_set(config, "waives-check")
        platform = Platform(config)
        lists, waives = files_of(config, "list"), files_of(config, "waives")
        if self._checking and not waives:
            raise pytest.UsageError("--muster-waives-check needs --muster-waives=FILE")
        self._lists = Lists(lists, platform) if lists else None
        self._case = config.stash.get(SUITE_PROPERTIES, {}).get(CASE, "")
        self._waives = (
            Waives(waives, platform, self._checking, bool(self._case)) if waives else None
        )
        self._opt_ins = OptIns(config)
        self._opt_ins.register_markers()
        self._opt_ins.set_variables()  # A conftest file may have enabled another marker.

        self._shard: ShardSpec | None = options.read(config, "shard", parse_shard, None)
        self._durations: dict[str, float] = {}
        for file in files_of(config, "durations") if self._shard else ():
            self._durations = read_durations(file)

        self._paths = CollectedPaths(config)
        self._unstable = UnstableTests(self._checking)
        self._prefixer = Prefixer(prefix(config)) if prefix(config) else None
        if lists or waives:
            config.pluginmanager.register(self._paths)
            config.pluginmanager.register(self._unstable)
        if self._prefixer:
            config.pluginmanager.register(self._prefixer)
        if lists:
            config.stash[ORDER_IS_FIXED] = True

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        if self._lists and self._config.getoption("stepwise", False):
            # --stepwise drops the tests before the last failure, so it must see the list's order.
            collected = Collected(self._config, items)
            listed = in_list_order(items, self._lists.match(collected), collected)
            items[:] = _unique([*listed, *items])
        everything = list(items)
        # Other plugins go first, because they reorder tests and add markers that entries may use.
        yield
        if self._config.getoption("loadgroup", False):
            ignore_group_suffixes(everything)
        try:
            self._summary = self._select(items, everything)
        except pytest.UsageError:
            items.clear()  # Otherwise xdist would hand these out while its workers exit.
            raise

    def _select(self, items: list[pytest.Item], everything: list[pytest.Item]) -> _Summary:
        summary = _Summary()
        if self._lists or self._waives:
            collected = Collected(self._config, _unique([*everything, *items]))
            verbose = self._config.get_verbosity() > 0
            if self._lists:
                matches = self._lists.match(collected)
                summary.notes += self._lists.apply(matches, collected, self._paths, verbose)
                self._keep(items, in_list_order(items, matches, collected))
            if self._waives:
                summary.notes += self._waives.apply(collected, self._paths, verbose)
                stale = (RunNote("stale-waive", each.text) for each in self._waives.stale)
                record_notes(self._config, stale)
        if self._checking:
            summary.may_be_empty = bool(items)
            self._keep(items, list(filter(is_unstable, items)))
        self._opt_ins.skip_disabled(items)
        return summary

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        # Only here is it certain that no plugin, --lf included, has tests left to deselect.
        if self._summary and self._shard:
            self._take_shard(session.items, self._shard, self._summary)
        if self._summary and self._prefixer:
            self._prefixer.rename(_unique(session.items))
        if keys.HISTORY in self._config.stash:
            note_excused(session)
        return (yield)

    def _take_shard(self, items: list[pytest.Item], shard: ShardSpec, summary: _Summary) -> None:
        group = options.read(self._config, "group", options.one_of("test", "class", "file"), "test")
        kept, summary.properties = take_shard(items, shard, group, self._durations, self._case)
        if self._prefixer:
            summary.properties["muster.prefix"] = prefix(self._config)
        note = f"shard {shard.number}/{shard.total}: {len(kept)} of {len(items)} tests"
        if options.is_set(self._config, "durations"):
            known = sum(bare_id(item) in self._durations for item in items)
            note += f"; the durations cover {known}"
        summary.notes.append(note)
        summary.may_be_empty |= bool(items)
        self._config.stash.setdefault(SUITE_PROPERTIES, {}).update(summary.properties)
        self._keep(items, kept)

    def _keep(self, items: list[pytest.Item], kept: list[pytest.Item]) -> None:
        kept_ids = set(map(id, kept))
        if dropped := [item for item in items if id(item) not in kept_ids]:
            self._config.hook.pytest_deselected(items=dropped)
        items[:] = kept

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sent = getattr(node, "workeroutput", {}).get(_SUMMARY)
        if sent and self._summary is None:
            self._summary = _Summary(**sent)
            self._config.stash.setdefault(SUITE_PROPERTIES, {}).update(self._summary.properties)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._summary is None:
            return
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_SUMMARY] = asdict(self._summary)
        add_suite_properties(self._config, self._summary.properties)
        passing = self._unstable.passing_again()
        record_notes(self._config, (RunNote("passing-waive", *each) for each in passing))
        if self._summary.may_be_empty and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        notes = self._summary.notes if self._summary else []
        if not self._config.getoption("collectonly"):
            notes = notes + self._unstable.notes()
        if notes:
            terminalreporter.section("muster selection")
            terminalreporter.line("\n".join(notes))


def _unique(items: Sequence[pytest.Item]) -> list[pytest.Item]:
    return list({id(item): item for item in items}.values())

"""Applies lists, waives, opt-in markers, the shard and the prefix to a run, in that order."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pytest

from pytest_muster import keys, options
from pytest_muster.compat.node_ids import add_suite_properties
from pytest_muster.config.ids import Prefixer, bare_id, ignore_group_suffixes, prefix
from pytest_muster.config.run_notes import record_notes
from pytest_muster.history.records import CASE, RunNote
from pytest_muster.keys import ORDER_IS_FIXED, SUITE_PROPERTIES, is_unstable
from pytest_muster.selection.collected import Collected
from pytest_muster.selection.durations import read_durations
from pytest_muster.selection.facts import Facts
from pytest_muster.selection.lists import Lists, in_list_order
from pytest_muster.selection.marking import note_excused
from pytest_muster.selection.opt_in import OptIns
from pytest_muster.selection.scope import Scope
from pytest_muster.selection.shards import Shard, parse_shard, take_shard
from pytest_muster.selection.unstable import UnstableTests
from pytest_muster.selection.waives import Waives
from pytest_muster.util.files import FileError

_FINDINGS = "muster_selection"


@dataclass
class _Findings:
    """What collection showed. xdist's controller collects nothing, so its workers send this."""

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
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._findings: _Findings | None = None
        self._checking = options.is_set(config, "waives-check")
        facts = Facts(config)
        lists, waives = files_of(config, "list"), files_of(config, "waives")
        if self._checking and not waives:
            raise pytest.UsageError("--muster-waives-check needs --muster-waives=FILE")
        self._lists = Lists(lists, facts) if lists else None
        self._case = config.stash.get(SUITE_PROPERTIES, {}).get(CASE, "")
        self._waives = Waives(waives, facts, self._checking, bool(self._case)) if waives else None
        self._opt_ins = OptIns(config)
        self._opt_ins.register_markers()
        self._opt_ins.set_variables()  # again, since a conftest file may have switched one on

        self._shard: Shard | None = options.read(config, "shard", parse_shard, None)
        self._durations: dict[str, float] = {}
        for file in files_of(config, "durations") if self._shard else ():
            self._durations = read_durations(file)

        self._scope = Scope(config)
        self._unstable = UnstableTests(self._checking)
        self._prefixer = Prefixer(prefix(config)) if prefix(config) else None
        if lists or waives:
            config.pluginmanager.register(self._scope)
            config.pluginmanager.register(self._unstable)
        if self._prefixer:
            config.pluginmanager.register(self._prefixer)
        if lists:
            config.stash[ORDER_IS_FIXED] = True

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        if self._lists and self._config.getoption("stepwise", False):
            # It drops whatever comes before the last failure, so it must see the list's order.
            collected = Collected(self._config, items)
            listed = in_list_order(items, self._lists.match(collected), collected)
            items[:] = _unique([*listed, *items])
        everything = list(items)
        # Other plugins go first: they add markers that entries may ask for, and reorder.
        yield
        if self._config.getoption("loadgroup", False):
            ignore_group_suffixes(everything)
        try:
            self._findings = self._select(items, everything)
        except pytest.UsageError:
            items.clear()  # or xdist would hand these out while its workers exit
            raise

    def _select(self, items: list[pytest.Item], everything: list[pytest.Item]) -> _Findings:
        findings = _Findings()
        if self._lists or self._waives:
            collected = Collected(self._config, _unique([*everything, *items]))
            verbose = self._config.get_verbosity() > 0
            if self._lists:
                matches = self._lists.match(collected)
                findings.notes += self._lists.apply(matches, collected, self._scope, verbose)
                self._keep(items, in_list_order(items, matches, collected))
            if self._waives:
                findings.notes += self._waives.apply(collected, self._scope, verbose)
                stale = (RunNote("stale-waive", each.text) for each in self._waives.stale)
                record_notes(self._config, stale)
        if self._checking:
            findings.may_be_empty = bool(items)
            self._keep(items, list(filter(is_unstable, items)))
        self._opt_ins.skip_disabled(items)
        return findings

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        # Only here is it certain that no plugin, --lf included, has tests left to deselect.
        if self._findings and self._shard:
            self._take_shard(session.items, self._shard, self._findings)
        if self._findings and self._prefixer:
            self._prefixer.rename(_unique(session.items))
        if keys.HISTORY in self._config.stash:
            note_excused(session)
        return (yield)

    def _take_shard(self, items: list[pytest.Item], shard: Shard, findings: _Findings) -> None:
        group = options.read(self._config, "group", options.one_of("test", "class", "file"), "test")
        kept, findings.properties = take_shard(items, shard, group, self._durations, self._case)
        if self._prefixer:
            findings.properties["muster.prefix"] = prefix(self._config)
        note = f"shard {shard.number}/{shard.total}: {len(kept)} of {len(items)} tests"
        if options.is_set(self._config, "durations"):
            known = sum(bare_id(item) in self._durations for item in items)
            note += f"; the durations cover {known}"
        findings.notes.append(note)
        findings.may_be_empty |= bool(items)
        self._config.stash.setdefault(SUITE_PROPERTIES, {}).update(findings.properties)
        self._keep(items, kept)

    def _keep(self, items: list[pytest.Item], kept: list[pytest.Item]) -> None:
        kept_ids = set(map(id, kept))
        if dropped := [item for item in items if id(item) not in kept_ids]:
            self._config.hook.pytest_deselected(items=dropped)
        items[:] = kept

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sent = getattr(node, "workeroutput", {}).get(_FINDINGS)
        if sent and self._findings is None:
            self._findings = _Findings(**sent)
            self._config.stash.setdefault(SUITE_PROPERTIES, {}).update(self._findings.properties)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._findings is None:
            return
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_FINDINGS] = asdict(self._findings)
        add_suite_properties(self._config, self._findings.properties)
        passing = self._unstable.passing_again()
        record_notes(self._config, (RunNote("passing-waive", *each) for each in passing))
        if self._findings.may_be_empty and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        notes = self._findings.notes if self._findings else []
        if not self._config.getoption("collectonly"):
            notes = notes + self._unstable.notes()
        if notes:
            terminalreporter.section("muster selection")
            terminalreporter.line("\n".join(notes))


def _unique(items: Sequence[pytest.Item]) -> list[pytest.Item]:
    return list({id(item): item for item in items}.values())

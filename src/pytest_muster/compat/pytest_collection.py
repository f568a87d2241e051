"""pytest's private parts that choosing tests depends on: options, ids, variants and fixtures."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest
from _pytest.junitxml import xml_key
from _pytest.mark import KeywordMatcher, MarkMatcher, _parse_expression
from _pytest.unittest import TestCaseFunction

_STAND_IN = "muster-stand-in"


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


def forget_new_failures(config: pytest.Config, tests: dict[str, str]) -> None:
    """Have --last-failed keep its earlier view of `tests`, which maps reported ids to bare ones."""
    if plugin := config.pluginmanager.get_plugin("lfplugin"):
        earlier = config.cache.get("cache/lastfailed", {})
        new = {reported for reported, bare in tests.items() if bare not in earlier}
        plugin.lastfailed = {k: v for k, v in plugin.lastfailed.items() if str(k) not in new}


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


def is_parametrized(metafunc: pytest.Metafunc, name: str) -> bool:
    return any(name in call.params for call in metafunc._calls)


def is_unittest(node: object) -> bool:
    return isinstance(node, TestCaseFunction)


class SizedTestCase(TestCaseFunction):
    """A unittest method at one size. pytest cannot parametrize these."""

    world_size: int

    @classmethod
    def of(cls, item: Any, size: int) -> SizedTestCase:
        sized = cls.from_parent(item.parent, name=f"{item.name}[{size}]", originalname=item.name)
        sized.world_size = size
        set_node_id(sized, f"{item.nodeid}[{size}]")
        return sized

    def _getinstance(self) -> Any:
        parent: Any = self.parent
        return parent.obj(self.originalname)


def at_sizes(item: Any, sizes: Sequence[int]) -> list[pytest.Item]:
    """Returns a collected test once for each `world_size`, with all that hooks have put on it."""
    variants: list[Any]
    if is_unittest(item):
        variants = [SizedTestCase.of(item, size) for size in sizes]
    else:
        variants = _parametrized(item, sizes)
    for variant in variants:
        variant.own_markers[:] = item.own_markers
        variant.keywords.update({mark.name: mark for mark in item.own_markers})
        variant.extra_keyword_matches.update(item.extra_keyword_matches)
        variant.user_properties[:] = item.user_properties
        variant.stash._storage.update(item.stash._storage)
        for name in vars(item).keys() - vars(variant).keys() - {"_instance", "_obj", "location"}:
            setattr(variant, name, vars(item)[name])
    return variants


def _parametrized(item: Any, sizes: Sequence[int]) -> list[Any]:
    info = dataclasses.replace(
        item._fixtureinfo,
        names_closure=list(dict.fromkeys([*item.fixturenames, "world_size"])),
        name2fixturedefs=dict(item._fixtureinfo.name2fixturedefs),
    )
    metafunc = pytest.Metafunc(item, info, item.config, item.cls, item.module, _ispytest=True)
    metafunc._calls = [item.callspec] if hasattr(item, "callspec") else []
    metafunc.parametrize("world_size", sizes, scope="session")
    # A hook may have wrapped a function. A method needs a new instance for each test.
    function = {} if item.cls else {"callobj": item.obj}
    return [
        type(item).from_parent(
            item.parent, name=f"{item.originalname}[{call.id}]", callspec=call, fixtureinfo=info,
            keywords={call.id: True}, originalname=item.originalname, **function,
        )
        for call in metafunc._calls
    ]  # fmt: skip


class FailedVariants:
    """`--last-failed` drops a test as it is collected, before it has been given its sizes."""

    def __init__(self, variants: Mapping[pytest.Item, Sequence[pytest.Item]]) -> None:
        self._ids = {_id(item): list(map(_id, made)) for item, made in variants.items()}

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if plugin := session.config.pluginmanager.get_plugin("lfplugin"):
            for test, variants in self._ids.items():
                plugin.lastfailed.pop(test, None)
                if any(each in plugin.lastfailed for each in variants):
                    plugin.lastfailed[test] = True


def _id(item: pytest.Item) -> object:
    return getattr(item, "_id", item.nodeid)


def before_tear_down(item: Any, meet: Callable[[BaseException | None], None]) -> None:
    """Call `meet`, with any exception so far, ahead of `tearDown`, which unittest runs itself."""
    case = item.instance
    tear_down = case.tearDown

    def meet_and_tear_down() -> None:
        meet(item._excinfo[0].value if item._excinfo else None)
        tear_down()

    case.tearDown = meet_and_tear_down


def uses_ours(node: pytest.Item, name: str) -> bool:
    """Whether a test gets muster's fixture, and not one of the same name from the suite."""
    info = getattr(node, "_fixtureinfo", None)
    for definition in reversed(info.name2fixturedefs.get(name, ()) if info else ()):
        if getattr(definition.func, "__module__", None) == "pytest_muster.fixtures":
            return True
        if name not in definition.argnames:
            break
    return False


def foreign_ini(config: pytest.Config, name: str) -> str:
    """Returns the text of another plugin's ini key, whether or not that plugin is installed."""
    parser: Any = config._parser
    if name not in parser._inidict:
        parser.addini(name, "read by pytest-muster")
    return str(config.getini(name) or "")


def without_test_paths(config: pytest.Config, arguments: Sequence[str]) -> list[str]:
    """Only the parser knows whether the `tests` of `--rootdir tests` is one."""
    paths = set(map(os.fspath, config.option.file_or_dir))

    def is_test_path(index: int) -> bool:
        probe = [*arguments[:index], _STAND_IN, *arguments[index + 1 :]]
        try:
            parsed, left_over = config._parser.parse_known_and_unknown_args(probe)
        except pytest.UsageError:
            return False
        return _STAND_IN in (*parsed.file_or_dir, *left_over)

    return [
        word for index, word in enumerate(arguments) if not (word in paths and is_test_path(index))
    ]

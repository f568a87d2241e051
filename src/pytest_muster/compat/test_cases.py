"""pytest's private parts that give a test one variant for each number of ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest
from _pytest.unittest import TestCaseFunction

from pytest_muster.compat.node_ids import set_node_id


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

"""Passes the orchestrator's name to the constructors that `muster_orchestrator_keywords` names."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest


class KeywordTarget(NamedTuple):
    owner: str
    keyword: str

    def error(self, text: str) -> ValueError:
        return ValueError(f"muster_orchestrator_keywords={self.owner}:{self.keyword}: {text}")


def parse(text: str) -> KeywordTarget:
    if not (line := re.fullmatch(r"(\w+(?:\.\w+)+)\s*:\s*(\w+)", text)):
        raise ValueError("expected MODULE.CLASS:KEYWORD, such as mylib.LLM:orchestrator_type")
    return KeywordTarget(line[1], line[2])


def inject(
    patch: pytest.MonkeyPatch, target: KeywordTarget, current: Callable[[], str | None]
) -> None:
    """Change the class itself, so that the name under which a test imports it cannot matter."""
    owner = _resolve(target)
    original = owner.__init__
    position = _position(target, original)

    @functools.wraps(original)
    def construct(*args: object, **kwargs: object) -> None:
        if (name := current()) is not None:
            # None counts as not given, because subclasses and factories pass it on by default.
            if position is not None and position < len(args):
                if args[position] is None:
                    args = (*args[:position], name, *args[position + 1 :])
            elif kwargs.get(target.keyword) is None:
                kwargs[target.keyword] = name
        original(*args, **kwargs)

    try:
        patch.setattr(owner, "__init__", construct)
    except TypeError as error:
        raise target.error(str(error)) from None


def _resolve(target: KeywordTarget) -> Any:
    try:
        owner = pkgutil.resolve_name(target.owner)
    except (ImportError, AttributeError, ValueError) as error:
        raise target.error(str(error)) from None
    if not isinstance(owner, type):
        raise target.error("that is not a class")
    return owner


def _position(target: KeywordTarget, constructor: Callable[..., None]) -> int | None:
    """The keyword's index as a positional argument, counting `self`. None if it cannot be one."""
    has_none = constructor is object.__init__
    parameters = () if has_none else inspect.signature(constructor).parameters.values()
    for position, parameter in enumerate(parameters):
        if parameter.name == target.keyword and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            return position
        if parameter.name == target.keyword and parameter.kind is parameter.KEYWORD_ONLY:
            return None
        if parameter.kind is parameter.VAR_KEYWORD:
            return None
    raise target.error(f"its __init__ has no keyword {target.keyword!r}")

"""What passes from the root of a server down to its branches."""

from __future__ import annotations

from typing import NamedTuple

from pytest_muster.startup.served import ImportStage, RunPytest, WantTemplate


class Command(NamedTuple):
    """How the client was started."""

    argv: list[str]
    environment: dict[str, str]
    folder: str


class TellImports(NamedTuple):
    """This carries the connection to the client."""


class Order(NamedTuple):
    command: Command
    stages: list[ImportStage]  # those that are still to be imported
    purpose: RunPytest | WantTemplate | TellImports | None  # None if they are all that is wanted
    done: tuple[ImportStage, ...] = ()

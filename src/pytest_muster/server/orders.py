"""What passes from the root of a server down to its branches."""

from __future__ import annotations

from typing import NamedTuple

from pytest_muster.startup.served import Forecast, Stage, WantTemplate


class Command(NamedTuple):
    """How the client was started."""

    argv: list[str]
    environment: dict[str, str]
    folder: str


class RunPytest(NamedTuple):
    """This carries the connection to the client, and the run's link to the root."""

    forecast: Forecast
    is_guess: bool
    has_restarted: bool


class TellImports(NamedTuple):
    """This carries the connection to the client."""


class Order(NamedTuple):
    command: Command
    stages: list[Stage]  # those that are still to be imported
    purpose: RunPytest | WantTemplate | TellImports | None  # None if they are all that is wanted
    done: tuple[Stage, ...] = ()

"""What passes from the root of a server down to its branches."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from pytest_muster.compat import cpython
from pytest_muster.startup import code, environment
from pytest_muster.startup.served import ImportStage, RunPytest, WantTemplate


class Command(NamedTuple):
    """How the client was started."""

    argv: list[str]
    environment: dict[str, str]
    folder: str

    def adopt(self) -> None:
        """Make this process look as if it had been started so."""
        os.chdir(self.folder)
        environment.apply(environment.changes(environment.snapshot(), self.environment))
        sys.argv, sys.orig_argv = list(self.argv), [sys.executable, *self.argv]
        cpython.forget_folders(lambda folder: code.is_suite(folder + os.sep))


class TellImports(NamedTuple):
    """This carries the connection to the client."""


class Order(NamedTuple):
    command: Command
    stages: list[ImportStage]  # those that are still to be imported
    purpose: RunPytest | WantTemplate | TellImports | None  # None if they are all that is wanted
    done: tuple[ImportStage, ...] = ()

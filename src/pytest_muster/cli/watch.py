"""`muster watch`: runs the tests again after each save."""

from __future__ import annotations

import os
import signal
import sys

from pytest_muster.cli.common import CommandError, Parser
from pytest_muster.tools.watch.changes import CannotWatchError
from pytest_muster.tools.watch.loop import Watch


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        Parser(
            prog="muster watch",
            usage="%(prog)s [PYTEST ARGS]",
            description="Run `muster test` now and after each save, with failed and affected tests "
            "first. Keys between runs: a for all tests, f for the failed, Enter, and q to quit.",
        ).parse_args(arguments[:1])
    try:
        return Watch(arguments).until_quit()
    except CannotWatchError as error:
        raise CommandError(str(error)) from None
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, and Python's last flush must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE

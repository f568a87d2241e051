"""The entry point of the `muster` command. `muster test` must not wait for the others' imports."""

import sys


def main(arguments: "list[str] | None" = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["test"]:
        from pytest_muster.server.client import run

        return run(arguments[1:])
    from pytest_muster.cli.commands import run_command

    return run_command(arguments)

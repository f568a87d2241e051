"""`muster server`: shows or stops the process that serves `muster test` in this checkout."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from pytest_muster.cli.common import FAILED, OK, CommandError, Parser, show, show_json
from pytest_muster.server import address
from pytest_muster.server.client import Line
from pytest_muster.util.text import counted

_TO_ANSWER = 30.0


def main(arguments: list[str]) -> int:
    parser = Parser(prog="muster server", description=__doc__)
    parser.add_argument("action", choices=("status", "stop"))
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    given = parser.parse_args(arguments)
    status = _ask(given.action)
    if given.json:
        show_json({"running": bool(status) and given.action == "status", **status})
    else:
        show(_describe(status, given.action))
    return OK if status or given.action == "stop" else FAILED


def _ask(action: str) -> dict[str, Any]:
    """Returns the server's status, which is empty if there is no server."""
    try:
        line = Line(address.socket_path(address.private_folder()))
        line.socket.settimeout(_TO_ANSWER)
        line.send((action,))
        status: dict[str, Any] = line.receive()[1]
    except (FileNotFoundError, ConnectionError):
        return {}
    except OSError as error:
        raise CommandError(f"cannot reach the server: {error}") from None
    if action == "status":
        status["imports"] = None
        with contextlib.suppress(OSError):  # This answer comes once the imports are made.
            status["imports"] = line.receive()
    return status


def _describe(status: dict[str, Any], action: str) -> list[str]:
    if not status:
        return [f"no server runs for {address.checkout()}; `muster test` starts one"]
    runs = counted(status["runs"], "run")
    if action == "stop":
        return [
            f"server {status['pid']} " + (f"ends after {runs}" if status["runs"] else "stopped")
        ]
    imports = status["imports"]
    return [
        f"server {status['pid']} for {status['checkout']}, with {status['python']}",
        f"started {time.strftime('%F %T', time.localtime(status['started']))}; {runs} under way; "
        f"ends after {status['idle_limit']:g} s without one",
        "still importing" if imports is None else f"imported: {', '.join(['pytest', *imports])}",
    ]

"""`muster launch`: a distributed script on several ranks."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from pytest_muster.cli.common import (
    FAILED,
    OK,
    CommandError,
    Parser,
    fail,
    show,
    show_json,
    write_out,
)
from pytest_muster.frameworks.open_ports import OPEN_PORTS
from pytest_muster.tools.launch import runner
from pytest_muster.tools.launch.request import LAUNCHERS, PLAN, RING, LaunchError, LaunchRequest
from pytest_muster.tools.launch.results import LaunchResult
from pytest_muster.util.files import FileError

_INTERRUPTED = 2
_RANK_KEYS = ("rank", "exit_code", "gpu", "peak_memory_bytes", "peak_gpu_memory_bytes")
_LAUNCH_KEYS = ("ok", "failure", "failed_rank", "timed_out", "restarts", "seconds")


def main(arguments: list[str]) -> int:
    options = vars(_parser().parse_args(arguments))
    as_json, is_module, by_paddle = map(options.pop, ("json", "module", "enable_auto_mapping"))
    program = options.pop("program")
    if program[:1] == ["--"]:
        del program[0]
    if is_module:
        program.insert(0, "-m")
    options["auto_map"] |= by_paddle
    options["traffic"] = options["traffic"] or (PLAN if by_paddle else RING)
    env = os.environ | ({OPEN_PORTS: "1"} if options.pop("open_ports") else {})
    try:
        request = LaunchRequest(program, cwd=Path.cwd(), project=Path.cwd(), env=env, **options)
        result = runner.run(request, None if as_json else write_out)
    except (LaunchError, FileError) as error:
        raise CommandError(str(error)) from None
    except KeyboardInterrupt:
        return fail(f"interrupted; logs: {options['log_dir']}", _INTERRUPTED)
    if as_json:
        show_json(_as_json(result))
    elif result.mapping and not program:
        show([str(result.mapping)])
    if result.failure:
        print(f"error: {result.failure}", file=sys.stderr)
    elif result.restarts:
        print(f"muster: passed on restart {result.restarts}", file=sys.stderr)
    return OK if result.ok else FAILED


def _parser() -> Parser:
    parser = Parser(
        prog="muster launch",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        description="Run a Python program on several ranks. The first failure stops them all.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--ranks", metavar="N", type=int, help="default: what the files say, else 1")
    add("--topology", "--cluster_topo_path", metavar="FILE", type=Path, help="a cluster file")
    add("--mapping", "--rank_mapping_path", metavar="FILE", type=Path, help="each rank's GPU")
    add("--auto-map", action="store_true", help="put the heaviest traffic on the fastest links")
    add("--traffic", metavar="ring|plan|FILE", type=_traffic, help="for --auto-map; default: ring")
    add(
        "--enable_auto_mapping", metavar="BOOL", type=_boolean, default=False,
        help="Paddle's spelling of --auto-map --traffic=plan",
    )  # fmt: skip
    add("--host", help="this machine's address or name, in a file that has several")
    add(
        "--master-port", metavar="PORT", type=int, default=LaunchRequest.master_port,
        help="where several machines meet; default: %(default)s",
    )  # fmt: skip
    add("--log-dir", "--log_dir", metavar="DIR", type=Path, default="log", help="default: log")
    add("--timeout", metavar="SECONDS", type=float, help="for the whole launch")
    add("--max-restarts", metavar="N", type=int, default=0, help="of all ranks, after a failure")
    add("--coverage", action="store_true", help="add every rank's coverage to .coverage")
    add("--launcher", choices=LAUNCHERS, help="start the ranks through this one")
    add("--open-ports", action="store_true", help="allow a launcher to listen on every interface")
    add("--json", action="store_true", help="print the result, and not the first rank's output")
    add("-m", dest="module", action="store_true", help="SCRIPT is the name of a module")
    add("program", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER)
    return parser


def _traffic(text: str) -> str | Path:
    return text if text in (RING, PLAN) else Path(text)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "on", "yes", "1", "false", "off", "no", "0", ""):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in ("true", "on", "yes", "1")


def _as_json(result: LaunchResult) -> dict[str, object]:
    return {name: getattr(result, name) for name in _LAUNCH_KEYS} | {
        "log_dir": str(result.log_dir),
        "mapping": str(result.mapping) if result.mapping else None,
        "ranks": [
            {name: getattr(rank, name) for name in _RANK_KEYS} | {"log": str(rank.log)}
            for rank in result.ranks
        ],
    }

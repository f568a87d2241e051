"""What to launch and how. The command and the fixture have the same options."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_muster.frameworks.backends.base import MOST_RANKS

LAUNCHERS = ("torchrun", "mpiexec", "paddle.distributed.launch")
RING, PLAN = "ring", "plan"


class LaunchError(ValueError):
    """The launch cannot be made as it was asked for."""


@dataclass(frozen=True)
class LaunchRequest:
    program: Sequence[str]  # what follows `python`: a script, or -m and a module, with arguments
    log_dir: Path
    cwd: Path
    env: Mapping[str, str]
    project: Path  # where coverage's settings and data are
    ranks: int | None = None
    topology: Path | None = None
    mapping: Path | None = None
    auto_map: bool = False
    traffic: str | Path = RING
    host: str | None = None
    master_port: int = 29500
    timeout: float | None = None
    max_restarts: int = 0
    coverage: bool = False
    launcher: str | None = None

    def __post_init__(self) -> None:
        _check_whole("ranks", 1 if self.ranks is None else self.ranks, 1, 2**20)
        _check_whole("max_restarts", self.max_restarts, 0, 2**20)
        _check_whole("master_port", self.master_port, 1, 65535 - 2 - MOST_RANKS)
        timeout = 1 if self.timeout is None else self.timeout
        if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise LaunchError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        if self.launcher not in (None, *LAUNCHERS):
            raise LaunchError(f"launcher must be one of {', '.join(LAUNCHERS)}: {self.launcher!r}")
        if self.auto_map and not self.topology:
            raise LaunchError("--auto-map needs --topology")
        if self.traffic != RING and not self.auto_map:
            raise LaunchError("--traffic needs --auto-map")
        if self.host and not (self.topology or self.mapping):
            raise LaunchError("--host needs --topology or --mapping")
        self._check_program()

    def _check_program(self) -> None:
        if not self.cwd.is_dir():
            raise LaunchError(f"cannot run in {self.cwd}: there is no such folder")
        if any("\0" in word for word in self.program):
            raise LaunchError("an argument cannot hold a NUL character")
        for name, value in self.env.items():
            if "=" in name or "\0" in name + value:
                raise LaunchError(f"the variable {name!r} has = in its name, or a NUL character")
        if not self.program:
            if not self.auto_map or self.traffic == PLAN:
                raise LaunchError("name a script to launch, or a module after -m")
        elif self.program[0] == "-m":
            if len(self.program) == 1:
                raise LaunchError("-m needs the name of a module")
        elif self.program[0].startswith("-") or not os.path.exists(self.cwd / self.program[0]):
            raise LaunchError(f"there is no script {self.program[0]} in {self.cwd}")


def _check_whole(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise LaunchError(f"{name} must be a whole number from {least} to {most}, not {value!r}")

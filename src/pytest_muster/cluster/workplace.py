"""Makes a node stand in for the controller's machine: its files, variables and import path."""

from __future__ import annotations

import os
import re
import shutil
import sys
from pathlib import Path

from pytest_muster import keys
from pytest_muster.cluster.messages import Briefing, Input
from pytest_muster.cluster.paths import Move
from pytest_muster.protocol.spec import Invocation
from pytest_muster.startup import environment

# These describe a machine or a login. Any other variable may decide what a test does.
_OF_A_MACHINE = re.compile(
    r"_|PATH|HOME|USER|LOGNAME|SHELL|SHLVL|HOSTNAME|(OLD)?PWD|TMP(DIR)?|TEMP|DISPLAY|VIRTUAL_ENV.*"
    r"|PYTHON(PATH|HOME|USERBASE)|(LD|CONDA|PYENV|RAY|SLURM|SSH|XDG|DBUS|KUBERNETES|NVIDIA)_.*"
    r"|.*_(VISIBLE_DEVICES|SOCKET_IFNAME)|CUDA_(HOME|PATH)|NCCL_IB_HCA"
    r"|MUSTER_(CPUS|MEMORY|GPUS|FOLDER)"
)
# Ray sets these for its worker. A test that uses Ray would take itself for a part of our job.
_OF_THE_ACTOR = (
    "RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_JOB_CONFIG_JSON_ENV_VAR", "OMP_NUM_THREADS",
    "PYTHONBREAKPOINT",
)  # fmt: skip


def portable(variables: dict[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in variables if not _OF_A_MACHINE.fullmatch(name)}


def own_import_path(path: list[str]) -> list[str]:
    """The entries that are not part of this machine's Python."""
    python = {Path(prefix) for prefix in (sys.prefix, sys.base_prefix)}
    entries = map(os.path.abspath, path)
    return [entry for entry in entries if not python & {Path(entry), *Path(entry).parents}]


class Workplace:
    def __init__(self, briefing: Briefing, scratch: Path) -> None:
        shipped, tree = briefing.offer.shipped, briefing.tree
        if shipped:
            # Ray keeps its copy for later jobs, which must not find what these tests leave there.
            copy = scratch.resolve() / "tree" / Path(tree).name  # as workers will find it named
            tree = str(shutil.copytree(shipped, copy, symlinks=True))
        elif not os.path.isdir(tree):
            raise FileNotFoundError(f"it has no folder {tree}, which is supposed to be shared")
        self.inwards = Move(briefing.tree, tree, briefing.aliases if shipped else ())
        self.outwards = Move(tree, briefing.tree)
        self.folder = Path(self.inwards(briefing.folder))
        self.folder.mkdir(parents=True, exist_ok=True)  # Ray ships no empty folder
        self.origin = self._origin(briefing)
        changes = environment.changes(briefing.environment, briefing.invocation.environment)
        collected = self.origin.environment | self.inwards(changes)
        self.invocation: Invocation = briefing.invocation._replace(
            arguments=self.inwards(briefing.invocation.arguments),
            argv=self.inwards(briefing.invocation.argv),
            main=self.inwards(briefing.invocation.main),
            parameters=self.inwards(briefing.invocation.parameters),
            environment={name: value for name, value in collected.items() if value is not None},
            options=self._lay_out(briefing.inputs, scratch / "inputs"),
        )

    def _lay_out(self, inputs: list[Input], folder: Path) -> tuple[tuple[str, object], ...]:
        """Returns the options that name the files here."""
        options: dict[str, list[str]] = {}
        for number, (option, path, content) in enumerate(inputs):
            here = Path(self.inwards(path))
            if not (here.is_file() and here.read_bytes() == content):
                here = folder / str(number) / here.name
                here.parent.mkdir(parents=True)
                here.write_bytes(content)
            options.setdefault(f"muster_{option}", []).append(str(here))
        return tuple(options.items())

    def _origin(self, briefing: Briefing) -> keys.Origin:
        def is_the_nodes(entry: str) -> bool:
            return (
                bool(entry) and entry != briefing.offer.shipped and "thirdparty_files" not in entry
            )

        origin = keys.Origin()
        variables = origin.environment
        for name in _OF_THE_ACTOR:
            variables.pop(name, None)
        variables |= self.inwards(portable(briefing.environment)) | {"PWD": str(self.folder)}
        theirs = self.inwards(briefing.environment.get("PYTHONPATH", "")).split(os.pathsep)
        ours = filter(is_the_nodes, variables.pop("PYTHONPATH", "").split(os.pathsep))
        if entries := dict.fromkeys(filter(None, [*theirs, *ours])):
            variables["PYTHONPATH"] = os.pathsep.join(entries)
        project = filter(os.path.exists, self.inwards(briefing.import_path))
        origin.path = list(dict.fromkeys([*project, *filter(is_the_nodes, origin.path)]))
        return origin

"""Does the dry run in a new interpreter, because a suite may crash or hang as it loads."""

from __future__ import annotations

import atexit
import faulthandler
import os
import pickle
import re
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_muster.processes import python, tree
from pytest_muster.processes.child import Child
from pytest_muster.processes.supervisor import PARENT_FOLDER
from pytest_muster.tools.doctor import dry_run
from pytest_muster.tools.doctor.dry_run import LINES_SHOWN
from pytest_muster.tools.doctor.findings import Findings, Problem, detect_machine

_SECONDS_FOR_EXIT_HANDLERS = 5
_USAGE_ERROR = pytest.ExitCode.USAGE_ERROR
_NOT_THE_SUITES = re.compile(r"<frozen |<string>|/(_pytest|pluggy|pytest_muster|importlib)/")


class LoadInterrupted(KeyboardInterrupt):
    def __init__(self, stack: list[str]) -> None:
        self.stack = stack  # innermost first; empty if the process wrote none


def examine(arguments: Sequence[str]) -> Findings:
    folder = Path(tempfile.mkdtemp(prefix="muster-doctor-"))
    command = python.command(__name__, "main", folder, *arguments, path=sys.path)
    # The templates keep their files in this folder too, so the reaper removes those.
    with Child(command, folder, os.environ | {PARENT_FOLDER: str(folder)}) as child:
        try:
            ended = child.wait()
        except KeyboardInterrupt:
            child.dump_stacks(signal.SIGUSR2)
            raise LoadInterrupted(_suite_frames(folder / "stack")) from None
        assert ended
        saved, status = folder / "findings", folder / "status"
        findings: Findings | None = pickle.loads(saved.read_bytes()) if saved.exists() else None
        code = int(status.read_text()) if status.exists() else None
        lines = child.last_output().strip().splitlines()
    is_complete = findings is not None and code != pytest.ExitCode.INTERNAL_ERROR
    findings = findings or Findings(detect_machine())
    if code is None:
        findings.problems.append(_crash(ended.code, lines))
    elif not is_complete:
        message, code = "pytest ended before it had collected the suite", code or _USAGE_ERROR
        findings.problems.append(Problem(message, code, lines[-LINES_SHOWN:]))
    if error := findings.machine.gpu_error:
        hint = "hint: to run without GPUs, set CUDA_VISIBLE_DEVICES to nothing"
        message = f"the GPU driver does not work: {error}"
        findings.problems.append(Problem(message, _USAGE_ERROR, [hint]))
    return findings


def _crash(code: int, lines: list[str]) -> Problem:
    # A crash's stack has the innermost frame first.
    stack = next((at for at, line in enumerate(lines) if "Fatal Python error" in line), None)
    shown = lines[-LINES_SHOWN:] if stack is None else lines[stack : stack + LINES_SHOWN]
    message = f"pytest {tree.describe_exit(code)} while it loaded the suite"
    return Problem(message, pytest.ExitCode.INTERNAL_ERROR, shown)


def _suite_frames(path: Path) -> list[str]:
    lines = path.read_text(errors="replace").splitlines()[1:] if path.exists() else []
    return [line.strip() for line in lines if not _NOT_THE_SUITES.search(line)]


def main(folder_name: str, *arguments: str) -> NoReturn:
    """The main function of the new interpreter. It leaves its results in the folder."""
    folder, pid = Path(folder_name), os.getpid()
    # pytest captures stderr, and enables its own handler only after conftest files have loaded.
    faulthandler.enable(os.dup(2))
    stack = os.open(folder / "stack", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR2, stack, all_threads=False, chain=True)

    def save(findings: Findings) -> None:
        (folder / "draft").write_bytes(pickle.dumps(findings))
        (folder / "draft").replace(folder / "findings")

    code = dry_run.run(arguments, folder, save)
    if os.getpid() == pid:
        (folder / "status").write_text(str(int(code)))
        # Exit handlers remove what the suite has made. Its threads are not waited for.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_FOR_EXIT_HANDLERS)
        sys.stdout.flush()
        atexit._run_exitfuncs()
    os._exit(0)

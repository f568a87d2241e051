"""Where a run comes from: its commit, its CI job and its process."""

from __future__ import annotations

import os
import socket
import subprocess
import time
from pathlib import Path
from typing import Literal

import psutil

from pytest_muster.history.arguments import without_secrets
from pytest_muster.history.records import Process, Run

# The variables are named one by one, because CI systems put tokens under the same prefixes.
# A system counts as present if its first variable is set.
_CI_VARIABLES = {
    "github": {
        "build": "GITHUB_RUN_ID",
        "attempt": "GITHUB_RUN_ATTEMPT",
        "project": "GITHUB_REPOSITORY",
        "pipeline": "GITHUB_WORKFLOW",
        "job": "GITHUB_JOB",
        "ref": "GITHUB_REF",
        "branch": "GITHUB_HEAD_REF",
    },
    "gitlab": {
        "build": "CI_PIPELINE_ID",
        "project": "CI_PROJECT_PATH",
        "job": "CI_JOB_NAME",
        "ref": "CI_COMMIT_REF_NAME",
        "pr": "CI_MERGE_REQUEST_IID",
    },
    "jenkins": {
        "tag": "BUILD_TAG",
        "build": "BUILD_NUMBER",
        "job": "JOB_NAME",
        "stage": "STAGE_NAME",
        "branch": "BRANCH_NAME",
        "pr": "CHANGE_ID",
    },
    "buildkite": {
        "build": "BUILDKITE_BUILD_NUMBER",
        "pipeline": "BUILDKITE_PIPELINE_SLUG",
        "job": "BUILDKITE_LABEL",
        "branch": "BUILDKITE_BRANCH",
        "pr": "BUILDKITE_PULL_REQUEST",
    },
    "slurm": {
        "id": "SLURM_JOB_ID",
        "job": "SLURM_JOB_NAME",
        "cluster": "SLURM_CLUSTER_NAME",
        "partition": "SLURM_JOB_PARTITION",
        "array": "SLURM_ARRAY_JOB_ID",
        "task": "SLURM_ARRAY_TASK_ID",
    },
}
# A start time is worked out from the boot time, which moves when the clock is corrected.
_CLOCK_DRIFT = 2.0
_GIT_WAIT = 30.0  # This is long, because a timeout means no commit, and a refused resume.
HEARTBEAT_EVERY = 15.0
SILENT_FOR = 60.0  # After this long without a heartbeat, another host's run counts as dead.


def ci_labels() -> dict[str, str]:
    return {
        f"{system}.{label}": without_secrets(os.environ[variable])
        for system, variables in _CI_VARIABLES.items()
        if os.environ.get(next(iter(variables.values())))
        for label, variable in variables.items()
        if os.environ.get(variable)
    }


def git_commit(root: Path, ref: str = "HEAD") -> str | None:
    if ref.startswith("-"):
        return None
    return _git(root, "rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}")


def has_uncommitted_changes(root: Path) -> bool:
    """Only tracked files count, because a run's own reports and caches are often not ignored."""
    return bool(_git(root, "--no-optional-locks", "status", "--porcelain", "-uno"))


def files_not_as_committed(root: Path) -> tuple[list[Path], list[Path]] | None:
    """Return the changed tracked paths and the untracked ones, or None if git cannot tell."""
    top = _git(root, "rev-parse", "--show-toplevel")
    flags = "--porcelain", "-z", "--branch", "--no-renames", "-unormal", "--ignored=matching"
    status = top and _git(root, "--no-optional-locks", "status", *flags)
    if not top or not status:
        return None
    tracked, others = [], []
    for entry in filter(None, status.split("\0")[1:]):
        kind, path = entry[:2], Path(top, entry[3:])
        if kind not in ("??", "!!"):
            tracked.append(path)
        elif root.is_relative_to(path):
            others.append(root)
        elif path.name.startswith(".") or os.path.exists(path / "pyvenv.cfg"):
            continue
        elif kind == "??" or not entry.endswith("/"):  # Ignored folders hold builds and caches.
            others.append(path)
    return tracked, others


def _git(root: Path, *arguments: str) -> str | None:
    command = ["git", *arguments]
    try:
        git = subprocess.run(
            command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_WAIT
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return os.fsdecode(git.stdout).strip() or None


def this_process() -> Process:
    return Process(socket.gethostname(), os.getpid(), psutil.Process().create_time())


def state_of(run: Run) -> Literal["finished", "running", "unfinished"]:
    if run.finished:
        return "finished"
    return "running" if run.ended is None and _is_alive(run) else "unfinished"


def _is_alive(run: Run) -> bool:
    process = run.process
    if process.host != socket.gethostname():
        # A run in a file has no heartbeat, so a preempted job can resume it at once elsewhere.
        return run.heartbeat is not None and time.time() - run.heartbeat < SILENT_FOR
    try:
        found = psutil.Process(process.pid)
        same = abs(found.create_time() - process.started) < _CLOCK_DRIFT
        return same and found.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def is_in_ci() -> bool:
    return bool(os.environ.get("CI") or os.environ.get("BUILD_NUMBER"))

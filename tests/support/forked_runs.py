"""Forks a suite's pytest from a server, as half the time of a small run would go into imports."""

import json
import os
import pkgutil
import select
import subprocess
import sys
from pathlib import Path

READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "COVERAGE_", "MALLOC_", "GLIBC_")
# `--muster` imports these before any file of the suite. Other runs are left to load what they need.
CONTROLLER = "pytest_muster.reports.last_run", "pytest_muster.controller.plugin"
_IN_A_SERVER = {
    *sys.stdlib_module_names, "sitecustomize", "usercustomize", "pytest", "_pytest", "py", "pluggy",
    "pytest_muster", "psutil", "pygments", "packaging", "iniconfig", "exceptiongroup", "tomli",
    "typing_extensions",
}  # fmt: skip
_OUR_PATH = [each for each in os.getenv("PYTHONPATH", "").split(os.pathsep) if os.path.isabs(each)]
_idle_servers = {}


def can_fork(command, env, scratch):
    """Whether a server would start as this command does, and be of use to other tests."""
    variables, path = _read_at_start(env), _import_path(env)
    return (
        command[:3] == [sys.executable, "-m", "pytest"]
        and variables.keys().isdisjoint(["LD_PRELOAD", "PYTHONHASHSEED"])
        and all(os.path.isabs(folder) and not _changes_the_start(folder) for folder in path)
        and path[len(path) - len(_OUR_PATH) :] == _OUR_PATH
        and not any(str(scratch) in value for value in variables.values())
    )


def _read_at_start(env):
    """PYTHONPATH is left to each fork, so that suites with libraries of their own share a server."""
    names = sorted(env.keys() - {"PYTHONPATH"})
    return {name: str(env[name]) for name in names if name.startswith(READ_AT_START)}


def _import_path(env):
    return str(env["PYTHONPATH"]).split(os.pathsep) if "PYTHONPATH" in env else []


def _changes_the_start(folder):
    """Whether the folder has a module that Python runs as it starts, or that a server has loaded."""
    names = {module.name for module in pkgutil.iter_modules([folder])}
    return folder not in _OUR_PATH and not names.isdisjoint(_IN_A_SERVER)


class ForkedRun:
    """Like a `Popen` that can only be waited for. `tag` names the variable that marks its processes.

    A suite's runs take turns between two servers, so that their hash seeds and addresses differ.
    """

    def __init__(self, command, folder, env, output, tag, turn):
        variables = _read_at_start(env) | {tag: "-" * len(env[tag])}
        if _OUR_PATH:
            variables["PYTHONPATH"] = os.pathsep.join(_OUR_PATH)
        modules = CONTROLLER if "--muster" in command else ()
        self._key = (*variables.items(), modules, turn % 2)
        self._server = _idle_servers.pop(self._key, None) or _Server(variables, modules)
        self._command, self.returncode = command, None
        request = {"command": command, "folder": folder, "env": env, "output": output, "tag": tag}
        print(json.dumps(request, default=os.fspath), file=self._server.requests, flush=True)

    def wait(self, seconds):
        poll = select.poll()
        poll.register(self._server.answers, select.POLLIN)
        if not poll.poll(seconds * 1000):
            raise subprocess.TimeoutExpired(self._command, seconds)
        answer = self._server.answers.readline()
        assert answer, "the fork server has died"
        self.returncode = int(answer)
        _idle_servers[self._key] = self._server


class _Server:
    """It ends when its requests are closed, at the latest with this process."""

    def __init__(self, variables, modules):
        (their_requests, requests), (answers, their_answers) = os.pipe(), os.pipe()
        theirs = their_requests, their_answers
        self.requests, self.answers = os.fdopen(requests, "w"), os.fdopen(answers)
        subprocess.run(
            [sys.executable, "-m", "fork_server", *map(str, theirs), *modules],
            cwd=Path(__file__).parent, env=variables, pass_fds=theirs, start_new_session=True,
            stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True,
        )  # fmt: skip
        for descriptor in theirs:
            os.close(descriptor)

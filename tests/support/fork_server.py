"""Stands in for `python -m pytest`: imports the modules in its arguments, and forks each run.

It is a program, which `forked_runs.py` starts. The runs must find nothing else loaded in it.
"""

import ctypes
import gc
import importlib
import importlib.util
import json
import os
import sys

import pytest
from _pytest import config


def serve(requests, answers):
    """Answer each request with an exit code. This returns only in a fork, with its request."""
    for line in requests:
        if not (pid := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=answers, flush=True)
    os._exit(0)


def become(command, folder, env, output, tag):
    os.setsid()
    os.chdir(folder)
    with open(os.devnull) as nothing, open(output, "wb") as file:
        for number, opened in enumerate([nothing, file, file]):
            os.dup2(opened.fileno(), number)
    # /proc shows the variables as they were at the exec, and survivors are found there.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    assert len(env[tag]) == len(os.environ[tag])
    ctypes.memmove(getenv(tag.encode()), env[tag].encode(), len(env[tag]))
    os.environ.update(env)
    if "PYTHONPATH" in env:
        folders = map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep))
        sys.path[1:] = dict.fromkeys([*folders, *sys.path[1:]])
    spec = importlib.util.find_spec("pytest.__main__")
    globals().update(__file__=spec.origin, __spec__=spec)
    sys.path[0], sys.argv, sys.orig_argv = os.getcwd(), [spec.origin, *command[3:]], command


if os.fork():  # A test that looks at its own children must not find this process.
    os._exit(0)
for name in *(f"_pytest.{name}" for name in config.default_plugins), *sys.argv[3:]:
    importlib.import_module(name)
gc.freeze()  # Each collection in a fork would otherwise copy the pages of all these modules.
with open(int(sys.argv[1])) as requests, open(int(sys.argv[2]), "w") as answers:
    request = serve(requests, answers)
become(**request)
# muster takes this for pytest itself only if no frame lies between this one and pytest's.
sys.exit((getattr(config, "_console_main", None) or pytest.console_main)())

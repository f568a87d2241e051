"""Writes small suites, runs them in real processes and reads the results from outside."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
import xml.etree.ElementTree as ET
from dataclasses import dataclass
from pathlib import Path

import psutil

from pytest_muster.sharing.place import USERS_FOLDER
from support.forked_runs import ForkedRun, can_fork

TAG = "SUITE_TAG"
IN_ONE_PROCESS = "tests run in this process, one by one"
INHERITED_SETTINGS = (
    "PYTEST_", "MUSTER_", "COV_", "PYTHONHASHSEED", "PYTORCH_NVML", "CUDA_VISIBLE", "FORCE_COLOR",
    "TORCHINDUCTOR_COMPILE", "XLA_PYTHON", "TF_FORCE", "CUDA_DEVICE_ORDER", "HIP_VISIBLE",
    "ROCR_VISIBLE",
)  # fmt: skip
HEADER = "import os, signal, subprocess, sys, threading, time, pytest\nfrom kit import *\n"
KIT = """
import ctypes, json, os, pathlib, signal, time
ROOT = pathlib.Path(os.environ.get("KIT_BOARD") or pathlib.Path(__file__).resolve().parent)

def note(*words):
    with open(ROOT / "notes", "a") as notes:
        notes.write(json.dumps(words) + "\\n")

def touch(name):
    (ROOT / name).touch()

def first_time(name):
    seen = (ROOT / name).exists()
    touch(name)
    return not seen

def wait_for(name, seconds=30):
    deadline = time.monotonic() + seconds
    while not (ROOT / name).exists():
        assert time.monotonic() < deadline, f"{name} never appeared"
        time.sleep(0.005)

def segfault():
    ctypes.string_at(0)

def stuck_in_c():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).sleep(120)
"""


def wait_until(done, seconds=30):
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


@dataclass
class Result:
    code: int
    output: str
    junit: ET.Element | None

    def __repr__(self):
        return f"exit code {self.code}"

    @property
    def cases(self):
        return list(self.junit.iter("testcase"))

    @property
    def verdicts(self):
        """Each test's name, and passed, failure, error, skipped or xfailed."""
        verdicts = {case.get("name"): _verdict(case) for case in self.cases}
        assert len(verdicts) == len(self.cases), "a test is reported twice"
        return verdicts

    def text(self, name):
        """All that JUnit says about one test."""
        (case,) = (case for case in self.cases if case.get("name") == name)
        return "\n".join(f"{node.get('message', '')}\n{node.text or ''}" for node in case.iter())

    @property
    def summary(self):
        return self.output.splitlines()[-1].strip("= ").rsplit(" in ", 1)[0]


def _verdict(case):
    for tag in "failure", "error", "skipped":
        if (child := case.find(tag)) is not None:
            return "xfailed" if child.get("type") == "pytest.xfail" else child.tag
    return "passed"


class Suite:
    def __init__(self, root, forks=False):
        self.forks = forks  # whether `pytest` and `run` may fork; `start` never does
        self._turns = itertools.count()
        self.root = self.board = root  # the board is where tests leave notes
        self.plugins = []  # other plugins to load, by entry point name; none by default
        self.env = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(INHERITED_SETTINGS) and not key.endswith("_THREADS")
        }
        self.env |= {TAG: uuid.uuid4().hex, "TMPDIR": str(root.parent), "COLUMNS": "160"}
        # Suites that run side by side must not wait for each other.
        self.env[USERS_FOLDER] = f"{os.getenv(USERS_FOLDER, root.parent / 'share')}-{self.env[TAG]}"
        self.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        self.file("kit.py", KIT)
        self.file("pytest.ini", "[pytest]")

    def file(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def write(self, **modules):
        """Write Python modules, each with the common imports and the kit's helpers."""
        for name, source in modules.items():
            self.file(f"{name}.py", HEADER + textwrap.dedent(source))

    def ini(self, text):
        self.file("pytest.ini", "[pytest]\n" + textwrap.dedent(text))

    def install(self, **modules):
        """Write modules into a folder that looks like installed libraries."""
        for name, source in modules.items():
            self.file(f"../site-packages/{name}.py", source)
        paths = [str((self.root / "../site-packages").resolve()), self.env.get("PYTHONPATH")]
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def command(self, *args):
        plugins = [f"-p{name}" for name in ("muster", *self.plugins)]
        return [sys.executable, "-m", "pytest", *plugins, "--junitxml=junit.xml", *args]

    def start(self, *args):
        (self.root / "junit.xml").unlink(missing_ok=True)
        with open(self.root.parent / "output", "wb") as output:
            return subprocess.Popen(
                self.command(*args), cwd=self.root, env=self.env, stdin=subprocess.DEVNULL,
                stdout=output, stderr=output, start_new_session=True,
            )  # fmt: skip

    def finish(self, process, seconds=180):
        try:
            process.wait(seconds)
        finally:
            output = (self.root.parent / "output").read_text(errors="replace")
            print(output[-20_000:])
        junit = self.root / "junit.xml"
        report = ET.parse(junit).getroot() if junit.exists() else None
        return Result(process.returncode, output, report)

    def pytest(self, *args):
        command, scratch = self.command(*args), self.root.parent
        if not (self.forks and can_fork(command, self.env, scratch)):
            return self.finish(self.start(*args))
        (self.root / "junit.xml").unlink(missing_ok=True)
        (output := scratch / "output").write_bytes(b"")
        return self.finish(ForkedRun(command, self.root, self.env, output, TAG, next(self._turns)))

    def run(self, *args):
        """Run under the controller, with two slots unless the arguments say otherwise."""
        return self.pytest("--muster", "--muster-workers=2", *args)

    def run_in_workers(self, *args):
        """A run that falls back on one process gives right verdicts whatever is wrong with workers."""
        result = self.run(*args)
        assert IN_ONE_PROCESS not in result.output
        assert "importing nothing ahead" not in result.output
        return result

    def muster(self, *args):
        """Run the `muster` command."""
        command = [Path(sys.executable).with_name("muster"), *args]
        return subprocess.run(
            command, cwd=self.root, env=self.env, capture_output=True, text=True, timeout=180
        )

    def notes(self, kind=None):
        """What the tests passed to `note`, in order; with `kind`, the rest of matching notes."""
        path = self.board / "notes"
        lines = path.read_text().splitlines() if path.exists() else []
        notes = [tuple(json.loads(line)) for line in lines]
        return [note[1:] for note in notes if note[0] == kind] if kind else notes

    def forget_notes(self):
        (self.board / "notes").unlink(missing_ok=True)

    def wait_for(self, name):
        assert wait_until((self.board / name).exists, 60), f"{name} never appeared"

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(TAG) == self.env[TAG]:
                    found.append(process)
        return found

    def kill_survivors(self):
        survivors = [] if wait_until(lambda: not self.processes(), 5) else self.processes()
        for process in survivors:
            with contextlib.suppress(psutil.Error):
                process.kill()
        return survivors

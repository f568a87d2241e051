"""Reads the manual's pages, and tries their examples in a suite."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from pytest_muster.history.location import Server, parse_location

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *(`{3,}|~{3,}) *(\w*).*?\n(.*?)^ *\1$", re.MULTILINE | re.DOTALL)
# Examples leave these out. Each is added only where it is used, as frameworks are slow to import.
IMPORTS = {
    "pytest": "import pytest",
    "mylib": "import mylib",
    "LLM": "from mylib import LLM",
    "torch": "import torch",
    "dist": "import torch.distributed as dist",
    "MPI": "from mpi4py import MPI",
    "ray": "import ray",
}
SERVER = re.compile(r"postgresql://\S+")


@dataclass
class Example:
    place: str
    language: str
    text: str


def examples_in(path):
    text = path.read_text()
    return [
        Example(f"{path.name}:{len(text[: found.start()].splitlines()) + 1}", found[2], found[3])
        for found in FENCE.finditer(text)
    ]


def with_imports(source):
    needed = [line for name, line in IMPORTS.items() if re.search(rf"(?<![\w.]){name}[.(]", source)]
    return "\n".join([*needed, source])


def assert_shows(sample, output):
    """Each line of a sample is in the real output, but for its numbers and spacing."""

    def outline(line):
        return " ".join(re.sub(r"\s*\d[\d.]*( [KMG]iB)?|=+", "#", line).split())

    real = set(map(outline, output.splitlines()))
    lines = [line for line in sample.splitlines() if line.strip() not in ("", "...")]
    assert [line for line in lines if outline(line) not in real] == [], output


def commands_in(example):
    """Each command, with the output that the page shows for it."""
    text = example.text.replace("\\\n", "")
    if example.language == "console":
        return [piece.partition("\n")[::2] for piece in re.split(r"^\$ ", text, flags=re.M)[1:]]
    return [(line, "") for line in text.splitlines() if shlex.split(line, comments=True)]


class Page:
    """Hands out each example once, so that `untried` holds those that no test has asked for."""

    def __init__(self, path, suite):
        self.untried, self.suite = examples_in(path), suite
        suite.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{suite.env['PATH']}"
        suite.env |= {"PYTEST_ADDOPTS": "-pmuster", "CUDA_VISIBLE_DEVICES": ""}

    def take(self, words):
        (example,) = (example for example in self.untried if words in example.text)
        self.untried.remove(example)
        return example.text

    def save(self, name, *words, more=""):
        """Write the examples that hold these words, and `more`, as one file of the suite."""
        text = "\n".join([*map(self.take, words), more])
        if name.endswith(".ini") and not text.startswith("[pytest]"):
            text = f"[pytest]\n{text}"
        self.suite.file(name, with_imports(text) if name.endswith(".py") else text)

    def shell(self, script, code=0):
        done = subprocess.run(
            ["bash", "-c", script], cwd=self.suite.root, env=self.suite.env, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=180,
        )  # fmt: skip
        assert done.returncode == code, f"{script}\n{done.stdout}"
        return done.stdout

    def run(self, words, code=0):
        """Try the commands of the example that holds these words. Returns their output."""
        (example,) = (example for example in self.untried if words in example.text)
        return self._run(example, code)

    def run_the_rest(self):
        for example in [each for each in self.untried if each.language in ("sh", "console")]:
            self._run(example, 0)

    def _run(self, example, code):
        self.untried.remove(example)
        return "".join(self.command(*pair, code=code) for pair in commands_in(example))

    def command(self, line, shown="", code=0):
        words = shlex.split(line, comments=True)
        program, *arguments = (word for word in words if not re.match(r"[A-Z_]+=|exec$", word))
        if program == "pip":
            return _check_installation(arguments)
        if program.startswith(("scripts/", "benchmarks/", ".ci/")):
            return _check_script(program, arguments)
        assert program in ("pytest", "muster"), f"no way to try {line!r}"
        # No example may reach a cluster or a server: their addresses are only parsed.
        if "--muster-ray" in line:
            return self.shell(shlex.join(["muster", "run", "--dry-run", *arguments]))
        for url in SERVER.findall(line):
            assert isinstance(parse_location(url), Server)
        output = self.shell(SERVER.sub("server.sqlite3", line), code)
        assert_shows(shown, output)
        return output


def _check_installation(arguments):
    """The package is on no index, and has the extras that are asked for."""
    assert arguments[0] == "install"
    for argument in arguments[1:]:
        if found := re.fullmatch(r"(.*)pytest-muster(?:\[(.*)\])?", argument):
            assert found[1], "install a clone, or a git URL"
            for extra in found[2].split(",") if found[2] else []:
                assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
    return ""


def _check_script(program, arguments):
    """These make virtual environments, and some would run this very test."""
    assert os.access(ROOT / program, os.X_OK)
    if program == "benchmarks/run":
        parse = "from benchmarks.__main__ import _parse; _parse()"
        subprocess.run([sys.executable, "-c", parse, *arguments], cwd=ROOT, check=True)
    else:
        source = (ROOT / program).read_text()
        assert [
            word for word in arguments if word not in source and not (ROOT / word).exists()
        ] == []
    return ""

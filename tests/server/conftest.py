import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.suite import Result

MUSTER = str(Path(sys.executable).with_name("muster"))
# Each real import leaves a note with the name of its process.
LIBRARY = """
import json, os
with open(os.path.join(os.environ["BOARD"], "notes"), "a") as notes:
    print(json.dumps(["imported", __name__, open("/proc/self/comm").read().strip()]), file=notes)
"""


class Served:
    def __init__(self, suite):
        self.suite = suite
        self.command = [MUSTER, "test", "--muster-workers=1"]

    def install(self, **sources):
        self.suite.install(**{name: LIBRARY + source for name, source in sources.items()})

    def run(self, *arguments, before=(), **options):
        """The output goes to a pipe, so this would hang if the server held that."""
        suite = self.suite
        suite.forget_notes()
        done = subprocess.run(
            [*before, *self.command, *arguments], env=suite.env, text=True, timeout=120,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **{"cwd": suite.root, **options},
        )  # fmt: skip
        print(done.stdout)
        return Result(done.returncode, done.stdout, None)

    def start(self, *arguments):
        suite = self.suite
        return subprocess.Popen(
            [*self.command, *arguments], cwd=suite.root, env=suite.env, stdin=subprocess.DEVNULL
        )

    def status(self):
        """This waits for the server's imports."""
        return json.loads(self.suite.muster("server", "status", "--json").stdout)

    def warm_up(self, *arguments):
        """Returns the server's pid."""
        self.run(*arguments)
        return self.status()["pid"]

    def run_warm(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert self.suite.notes("imported") == []
        assert "starting over" not in result.output
        return result


@pytest.fixture
def served(suite):
    suite.env |= {"BOARD": str(suite.root), "XDG_RUNTIME_DIR": str(suite.root.parent)}
    suite.env.pop("PYTHONDONTWRITEBYTECODE", None)
    served = Served(suite)
    served.install(heavy="VALUE = 1")
    yield served
    assert suite.muster("server", "stop").returncode == 0

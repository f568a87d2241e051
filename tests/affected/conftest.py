import re

import pytest


class Project:
    """A suite that is edited between runs of `--muster-affected=only`."""

    def __init__(self, suite):
        self.suite = suite
        suite.env["XDG_STATE_HOME"] = str(suite.root.parent / "state")

    def edit(self, name, old, new):
        file = self.suite.root / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def run(self, *arguments):
        """Returns the verdicts. One worker runs the tests in their order."""
        self.result = self.suite.run_in_workers(
            "--muster-affected=only", "--muster-workers=1", "-v", *arguments
        )
        return self.result.verdicts

    def record(self, *arguments):
        assert set(self.run(*arguments).values()) == {"passed"}

    @property
    def reasons(self):
        return dict(re.findall(r"(?m)^  \S+::(\S+): (.*)", self.result.output))


@pytest.fixture
def project(suite):
    return Project(suite)

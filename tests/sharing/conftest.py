import pytest

from pytest_muster.sharing.place import USERS_FOLDER
from support.simulated_gpu import Machine
from support.suite import Suite

HELPERS = """
    import contextlib

    def hold(name, seconds=0.1, gib=0, until=None):
        '''Notes when it begins and ends, and makes the file `name` in between.'''
        with __import__("simcuda").allocate(gib << 30) if gib else contextlib.nullcontext():
            note("span", name, 1)
            touch(name)
            wait_for(until, 60) if until else time.sleep(seconds)
            note("span", name, -1)
"""


class Checkouts:
    """Suites in different folders, which share one user's budget and one board."""

    def __init__(self, first, folder):
        self.first, self._folder = first, folder
        self._others = []
        first.env |= {"CUDA_VISIBLE_DEVICES": "", "KIT_BOARD": str(first.board)}

    def gpus(self, *cards, **options):
        machine = Machine(self._folder, cards, **options)
        self.first.env = machine.environ(self.first.env)
        return machine

    def new(self, source):
        suite = Suite(self._folder / f"checkout{len(self._others)}" / "suite", self.first.forks)
        suite.env, suite.board = dict(self.first.env), self.first.board
        suite.write(helpers=HELPERS)
        suite.write(test_it="\n        from helpers import *" + source)
        self._others.append(suite)
        return suite

    @property
    def folder(self):
        return self.first.env[USERS_FOLDER]

    def signal(self, name):
        (self.first.board / name).touch()

    def most_at_once(self, *names):
        now = most = 0
        for name, step in self.first.notes("span"):
            now += step * (not names or name in names)
            most = max(most, now)
        return most


@pytest.fixture
def checkouts(suite, tmp_path):
    return Checkouts(suite, tmp_path)

"""The names, temporary folders and xdist stubs of a run's workers."""

from __future__ import annotations

import uuid
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_muster.compat import pytest_internals, xdist


class Identity(NamedTuple):
    variables: dict[str, str]
    xdist_nodes: list[xdist.NodeStub]  # one for each rank
    base_temp: Path | None


class Identities:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._outer = getattr(config, "workerinput", None)  # of the xdist worker that we are in
        self.run_id = self._outer["testrunuid"] if self._outer else uuid.uuid4().hex
        self._generations: Counter[str] = Counter()
        self._early: dict[int, xdist.NodeStub] = {}

    def for_early_worker(self, worker_index: int, slots: int) -> Identity:
        identity = self.next(worker_index, slots, 1)
        self._early[worker_index] = identity.xdist_nodes[0]
        return identity

    def next(self, worker_index: int, slots: int, ranks: int) -> Identity:
        # Plugins hear of an early worker once, and it keeps what they have sent it.
        xdist_nodes = [self._early.pop(worker_index)] if worker_index in self._early else []
        if self._outer:  # These are numbers that no xdist worker has.
            outer = self._outer["workercount"]
            worker_index, slots = (
                int(self._outer["workerid"][2:]) + outer * (worker_index + 1),
                outer * (slots + 1),
            )
        name = f"gw{worker_index}"
        xdist_nodes += [
            xdist.NodeStub(self._config, name, slots, self.run_id)
            for _ in range(len(xdist_nodes), ranks)
        ]
        variables = dict(zip(xdist.IDENTITY, (name, str(slots), self.run_id), strict=True))
        return Identity(variables, xdist_nodes, self._new_base_temp(name))

    def _new_base_temp(self, name: str) -> Path | None:
        # The folder is new each time, as a fixture may make a name there that must not exist yet.
        self._generations[name] += 1
        generation = f"-{self._generations[name]}" if self._generations[name] > 1 else ""
        base = pytest_internals.base_temp(self._config)
        return base and base / f"popen-{name}{generation}"

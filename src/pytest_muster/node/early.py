"""Workers that load the suite while the controller does, on the guess that they will be wanted."""

from __future__ import annotations

import select

from pytest_muster.node.headroom import most_workers
from pytest_muster.node.templates import Templates
from pytest_muster.processes.supervisor import GangProcesses, Template
from pytest_muster.protocol.messages import Reply
from pytest_muster.protocol.spec import StartRecipe, WorkerSpec
from pytest_muster.startup.last_start import EarlyWorker
from pytest_muster.util.clock import monotonic

_TO_END = 20.0
_DECIDED_LATER = ("MUSTER_", "PYTEST_XDIST_")


class EarlyWorkers:
    """Owns those workers until the scheduler asks for a matching one, or they are dismissed."""

    def __init__(self, templates: Templates) -> None:
        self.first_wave: list[EarlyWorker] = []  # what the next run can begin with
        self._templates = templates
        self._waiting: dict[int, tuple[EarlyWorker, GangProcesses, Template]] = {}
        self._is_first_wave = True
        self._learned: object = None  # what their template has imported for tests

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def start(self, recipe: StartRecipe, spec: WorkerSpec) -> None:
        supervisor, worker = self._templates.supervisor, _describe(spec)
        if most_workers(2) < 2:
            return
        folder = supervisor.new_folder(f"early{worker.worker_index}")
        template, self._learned = self._templates.get(recipe), recipe.learned
        gang = supervisor.start_workers(template, folder, 1, spec)
        self._waiting[worker.worker_index] = worker, gang, template

    def take(self, recipe: StartRecipe, spec: WorkerSpec) -> tuple[GangProcesses, Template] | None:
        """Returns the worker that was started for this spec, if the guess was right."""
        wanted = _describe(spec)
        is_ordinary = not (spec.backend or spec.files or spec.earlier_results)
        if self._is_first_wave and is_ordinary and recipe.mode == "preload":
            self.first_wave.append(wanted)
        if wanted.worker_index not in self._waiting:
            return None
        worker, gang, template = self._waiting[wanted.worker_index]
        # Without a server, no template has those imports sooner than the worker itself.
        is_alike = worker == wanted and (
            recipe.learned == self._learned or not self._templates.served
        )
        if not (is_ordinary and is_alike and _hand_over(gang, spec)):
            self._dismiss([wanted.worker_index])  # Two processes must not have one name at a time.
            return None
        del self._waiting[wanted.worker_index]
        return gang, template

    def end_first_wave(self) -> None:
        self._is_first_wave = False
        self.dismiss()

    def dismiss(self) -> None:
        self._dismiss(list(self._waiting))

    def _dismiss(self, indexes: list[int]) -> None:
        """Let them end their sessions, which undoes whatever the suite has set up in them."""
        gangs = [self._waiting.pop(worker_index)[1] for worker_index in indexes]
        for gang in gangs:
            gang.channels[0].try_send(Reply(None))
        deadline = monotonic() + _TO_END
        for gang in gangs:
            poll = select.poll()
            poll.register(gang.reaper.socket, select.POLLIN)
            while not gang.reaper.ended and poll.poll(max(0, deadline - monotonic()) * 1000):
                gang.reaper.drain()
            self._templates.supervisor.forget(gang)


def _hand_over(gang: GangProcesses, spec: WorkerSpec) -> bool:
    """Returns False if the worker has stopped waiting."""
    try:
        gang.channels[0].send(Reply(spec))
    except OSError:
        return False
    return True


def _describe(spec: WorkerSpec) -> EarlyWorker:
    variables = spec.environment.items()
    return EarlyWorker(
        spec.worker_index,
        {name: value for name, value in variables if not name.startswith(_DECIDED_LATER)},
        spec.resized_threads,
    )

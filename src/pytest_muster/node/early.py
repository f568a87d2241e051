"""Workers that load the suite while the controller does, on the guess that they will be wanted."""

from __future__ import annotations

import select

from pytest_muster.node.templates import Templates
from pytest_muster.processes.supervisor import Gang, Template
from pytest_muster.protocol.messages import Reply
from pytest_muster.protocol.spec import Assignment, Source
from pytest_muster.startup.last_start import EarlyWorker
from pytest_muster.util.clock import monotonic

_TO_END = 20.0
_DECIDED_LATER = ("MUSTER_", "PYTEST_XDIST_")


class EarlyWorkers:
    """Owns those workers until the scheduler asks for their like, or they are dismissed."""

    def __init__(self, templates: Templates) -> None:
        self.first_wave: list[EarlyWorker] = []  # what the next run can begin with
        self._templates = templates
        self._waiting: dict[int, tuple[EarlyWorker, Gang, Template]] = {}
        self._is_first_wave = True

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def start(self, source: Source, assignment: Assignment) -> None:
        supervisor, worker = self._templates.supervisor, _describe(assignment)
        folder = supervisor.folder / f"early{worker.lane}"
        folder.mkdir()
        assignment.save(folder)
        template = self._templates.get(source)
        self._waiting[worker.lane] = worker, supervisor.start(template, folder, 1), template

    def take(self, source: Source, assignment: Assignment) -> tuple[Gang, Template] | None:
        """The worker that was started for this assignment, if the guess was right."""
        wanted = _describe(assignment)
        is_ordinary = not (assignment.backend or assignment.files or assignment.earlier_results)
        if self._is_first_wave and is_ordinary and source.mode == "preload":
            self.first_wave.append(wanted)
        if wanted.lane not in self._waiting:
            return None
        worker, gang, template = self._waiting[wanted.lane]
        if not (is_ordinary and worker == wanted and _hand_over(gang, assignment)):
            self._dismiss([wanted.lane])  # Two processes must not have one name at a time.
            return None
        del self._waiting[wanted.lane]
        return gang, template

    def end_first_wave(self) -> None:
        self._is_first_wave = False
        self.dismiss()

    def dismiss(self) -> None:
        self._dismiss(list(self._waiting))

    def _dismiss(self, lanes: list[int]) -> None:
        """Let them end their sessions, which undoes whatever the suite has set up in them."""
        gangs = [self._waiting.pop(lane)[1] for lane in lanes]
        for gang in gangs:
            gang.channels[0].offer(Reply(None))
        deadline = monotonic() + _TO_END
        for gang in gangs:
            poll = select.poll()
            poll.register(gang.keeper.socket, select.POLLIN)
            while not gang.keeper.ended and poll.poll(max(0, deadline - monotonic()) * 1000):
                gang.keeper.drain()
            self._templates.supervisor.forget(gang)


def _hand_over(gang: Gang, assignment: Assignment) -> bool:
    """Returns False if the worker has stopped waiting."""
    try:
        gang.channels[0].send(Reply(assignment))
    except OSError:
        return False
    return True


def _describe(assignment: Assignment) -> EarlyWorker:
    variables = assignment.environment.items()
    return EarlyWorker(
        assignment.lane,
        {name: value for name, value in variables if not name.startswith(_DECIDED_LATER)},
        assignment.resized_threads,
    )

"""The process that clients talk to. It has imported pytest and muster, and nothing else."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import os
import sys
import time
from dataclasses import dataclass
from typing import Any

from pytest_muster.children import variables
from pytest_muster.compat import cpython, pytest_internals
from pytest_muster.processes.channel import Channel, Socket, accept, adopt, socket_pair
from pytest_muster.server import address, client, validity
from pytest_muster.server.branches import Branches, Delivery
from pytest_muster.server.orders import Command, Order, TellImports
from pytest_muster.server.validity import Validity
from pytest_muster.startup import code, fork_safety
from pytest_muster.startup.preloading import ImportRecord, Preloader
from pytest_muster.startup.served import Forecast, RunPytest, WantTemplate
from pytest_muster.util.clock import monotonic

_IDLE_VARIABLE, _USUAL_IDLE_LIMIT = "MUSTER_SERVER_IDLE", "1800"
_TO_SPEAK = 5.0  # seconds for a client's first message
_MOST_FORECASTS = 200
# Every run imports these, sooner or later.
_COMMON_MODULES = (
    "pytest_muster.plugin", "pytest_muster.controller.plugin", "pytest_muster.reports.last_run",
    "pytest_muster.config.run_notes", "pytest_muster.selection.world_size", "_pytest._argcomplete",
    "getpass", "pdb",
)  # fmt: skip


@dataclass(eq=False)
class _Run:
    link: Channel
    command: Command


class Root:
    """Owns the listening socket, the links to the runs under way, and their forecasts."""

    def __init__(self, listener: int, began: int, preloader: Preloader) -> None:
        """`began` is the time at which this interpreter was started, in nanoseconds."""
        self._listener: Socket | None = adopt(listener)
        self._folder = address.private_folder()
        self._path = address.socket_path(self._folder)
        self._inode = os.stat(self._path).st_ino
        self._checkout, self._circumstances = address.checkout(), client.circumstances()
        self._environment = variables.given_at_start()
        self._installation = validity.installation()
        self._refusal = ""
        try:
            self._idle_limit = float(os.environ.get(_IDLE_VARIABLE, _USUAL_IDLE_LIMIT))
        except ValueError:
            self._idle_limit, self._refusal = _TO_SPEAK, f"{_IDLE_VARIABLE} is no number of seconds"
        for name in *pytest_internals.built_in_plugins(), *_COMMON_MODULES:
            importlib.import_module(name)
        record = ImportRecord(__name__, {}, dict.fromkeys(sys.modules))
        command = Command([], self._environment, os.getcwd())
        self._validity = Validity.of([record], validity.loaded_files(), command, began)
        self._refusal = self._refusal or _why_unfit()
        preloader.freeze()
        os.chdir("/")
        self._branches = Branches(preloader, self._idle_limit)
        self._runs: list[_Run] = []
        self._forecasts: dict[object, Forecast] = {}  # The latest is last.
        self._latest = command
        self._started = time.time()
        self._last_use = monotonic()

    def serve(self) -> None:
        """Runs that are under way keep their server, even one that listens no more."""
        try:
            while self._listener or self._runs:
                links = {run.link.socket: run for run in self._runs}
                ready = self._branches.wait([*links, *filter(None, [self._listener])])
                # A run sends its forecast before its client asks again, so links come first.
                for link, run in links.items():
                    if link.fileno() in ready:
                        self._hear(run)
                if self._listener and self._listener.fileno() in ready:
                    self._branches.deliver(*self._accept(self._listener))
                is_idle = not self._runs and monotonic() - self._last_use > self._idle_limit
                if is_idle or not self._has_address():
                    self._stop_listening()
        finally:
            os.close(self._folder)
            for each in self._listener, self._branches, *(run.link for run in self._runs):
                if each:
                    each.close()

    def _accept(self, listener: Socket) -> list[Delivery]:
        peer = Channel(accept(listener))
        with contextlib.closing(peer), contextlib.suppress(OSError, EOFError):
            if not (address.is_same_user(peer.socket) and peer.readable(_TO_SPEAK)):
                return []
            match peer.receive()[0]:
                case ["run", circumstances, command, has_restarted]:
                    return self._run(peer, circumstances, Command(*command), has_restarted)
                case ["status"]:
                    peer.send(("running", self._status()))
                    stages = self._latest_forecast().stages(with_learned=True)
                    order = Order(self._latest, stages, TellImports())
                    return [Delivery(order, [peer.socket.detach()])]
                case _:  # That is "stop", or a client of another version.
                    self._stop_listening()
                    peer.send(("outdated", self._status()))
        return []

    def _run(
        self, peer: Channel, circumstances: Any, command: Command, is_restart: bool
    ) -> list[Delivery]:
        if not self._is_valid_for(circumstances, command):
            self._stop_listening()
            peer.send(("outdated", None))
            return []
        if self._refusal:
            peer.send(("cold", self._refusal))
            return []
        known = self._forecasts.get(_key(command))
        forecast = known or self._latest_forecast()
        ours, theirs = socket_pair()
        self._runs.append(_Run(Channel(ours), command))
        order = Order(command, forecast.stages(), RunPytest(forecast, not known, is_restart))
        return [Delivery(order, [peer.socket.detach(), theirs.detach()])]

    def _is_valid_for(self, circumstances: Any, command: Command) -> bool:
        return (
            circumstances == self._circumstances
            and not validity.changed_variables(self._environment, command.environment)
            and validity.installation() == self._installation
            and self._validity.holds_for(command)
            and self._validity.has_same_files()
        )

    def _hear(self, run: _Run) -> None:
        self._last_use = monotonic()
        try:
            while run.link.readable():
                message, descriptors = run.link.receive()
                if isinstance(message, WantTemplate):
                    order = Order(run.command, message.stages, message)
                else:
                    self._note(run.command, message)
                    order = Order(run.command, message.stages(with_learned=True), None)
                self._branches.deliver(Delivery(order, descriptors))
        except EOFError:
            self._runs.remove(run)
            run.link.close()

    def _note(self, command: Command, forecast: Forecast) -> None:
        self._forecasts.pop(_key(command), None)
        self._forecasts[_key(command)], self._latest = forecast, command
        if len(self._forecasts) > _MOST_FORECASTS:
            del self._forecasts[next(iter(self._forecasts))]

    def _latest_forecast(self) -> Forecast:
        return self._forecasts.get(_key(self._latest), Forecast())

    def _status(self) -> dict[str, object]:
        return {
            "pid": os.getpid(), "checkout": self._checkout, "python": sys.executable,
            "started": self._started, "runs": len(self._runs), "idle_limit": self._idle_limit,
        }  # fmt: skip

    def _has_address(self) -> bool:
        with contextlib.suppress(OSError):
            return os.stat(self._path).st_ino == self._inode
        return False

    def _stop_listening(self) -> None:
        if self._listener:
            fcntl.flock(self._folder, fcntl.LOCK_EX)
            if self._has_address():
                os.unlink(self._path)
            fcntl.flock(self._folder, fcntl.LOCK_UN)
            self._listener.close()
            self._listener = None


def _key(command: Command) -> object:
    return command.folder, *command.argv


def _why_unfit() -> str:
    for name, module in list(sys.modules.items()):
        if name != "__main__" and code.is_project_module(cpython.namespace(module).get("__spec__")):
            return f"every interpreter runs {name}, which is no library"
    return "every interpreter starts a thread" if len(fork_safety.running_threads()) > 1 else ""

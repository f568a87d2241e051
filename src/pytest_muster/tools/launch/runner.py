"""One launch from start to end: plan, place, run, and restart if that is allowed."""

from __future__ import annotations

import math
import socket
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from time import sleep

from pytest_muster.machine.gpus import Driver, GpuError, open_driver
from pytest_muster.processes import python
from pytest_muster.processes.supervisor import Supervisor, Template
from pytest_muster.tools.launch import coverage_data, environment, launchers, rank_exec
from pytest_muster.tools.launch.attempt import LaunchAttempt, explain
from pytest_muster.tools.launch.layout import Layout, LayoutPlanner
from pytest_muster.tools.launch.request import LaunchError, LaunchRequest
from pytest_muster.tools.launch.results import AttemptLog, LaunchResult
from pytest_muster.util.clock import monotonic

_GRACE_SECONDS = 0.4
_COVERAGE_GRACE_SECONDS = 3.0
_CLEAN_UP_SECONDS = 12.0
_PLANNED_EXIT_CODE = 102  # Paddle's planner exits with this to ask for the relaunch.


def run(request: LaunchRequest, echo: Callable[[bytes], None] | None = None) -> LaunchResult:
    """`echo` is given the first local rank's output as it comes."""
    if request.launcher:
        launchers.check_installed(request.launcher)
        launchers.check_ports(request.launcher, request.env)
    with ExitStack() as stack:
        if driver := _open_driver(request):
            stack.callback(driver.close)
        planner = LayoutPlanner(request, driver.gpus if driver else [])
        coverage = stack.enter_context(coverage_data.collected(request))
        return _LaunchRunner(request, driver, coverage, echo).run(planner)


def _open_driver(request: LaunchRequest) -> Driver | None:
    try:
        return open_driver(request.env) if request.program else None
    except GpuError as error:
        if request.topology or request.mapping:
            raise LaunchError(str(error)) from None
        return None  # The script may need no GPU.


def _stop_template(template: Template) -> None:
    """Wait until the template has reaped its children and ended, so none outlives the launch."""
    with suppress(OSError):
        template.channel.socket.shutdown(socket.SHUT_WR)
    deadline = monotonic() + _CLEAN_UP_SECONDS
    while not template.channel.ended and monotonic() < deadline:
        sleep(0.002)
        template.channel.drain()


class _LaunchRunner:
    """Owns one launch's result and deadline, and starts the processes of each attempt."""

    def __init__(
        self,
        request: LaunchRequest,
        driver: Driver | None,
        coverage: tuple[str, str] | None,
        echo: Callable[[bytes], None] | None,
    ) -> None:
        self._request, self._driver, self._coverage, self._echo = request, driver, coverage, echo
        self._began = monotonic()
        self._result = LaunchResult(request.log_dir.absolute())
        self._id = uuid.uuid4().hex

    def run(self, planner: LayoutPlanner) -> LaunchResult:
        request, result = self._request, self._result
        plan = self._planning_run() if planner.needs_planning_run else None
        if result.ok:
            mapping = planner.mapping(plan)
            if mapping and request.auto_map and not request.mapping:
                result.mapping = self._write("rank_mapping.json", mapping.as_json())
            if request.program:
                self._run_ranks(planner.layout(mapping))
        result.seconds = monotonic() - self._began
        return result

    def _write(self, name: str, text: str) -> Path:
        request, path = self._request, self._result.log_dir / name
        inputs = request.topology, request.mapping, request.traffic
        if any(isinstance(file, Path) and file.resolve() == path.resolve() for file in inputs):
            raise LaunchError(f"{path} is also an input; choose another --log-dir")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise LaunchError(f"cannot write {path}: {error.strerror}") from None
        return path

    def _planning_run(self) -> Path:
        result, plan = self._result, self._write("plan.json", "")
        plan.unlink()  # An earlier launch's plan must not pass for this one's.
        attempt = self._attempt(Layout.on_one_machine(1), plan)
        if attempt.ranks[0].exit_code == _PLANNED_EXIT_CODE and not attempt.timed_out:
            result.failure = result.failed_rank = None
        if result.failure:
            result.failure = f"the planning run failed: {result.failure}"
        elif not plan.exists():
            result.failure = (
                "the planning run wrote no traffic or mapping to the path in MUSTER_PLAN\n"
                f"logs: {result.log_dir}"
            )
        else:
            result.ranks = []
        return plan

    def _run_ranks(self, layout: Layout) -> None:
        result, max_restarts = self._result, self._request.max_restarts
        self._attempt(layout)
        while result.failure and not result.timed_out and result.restarts < max_restarts:
            result.restarts += 1
            self._attempt(layout)

    def _attempt(self, layout: Layout, plan: Path | None = None) -> LaunchAttempt:
        request, result = self._request, self._result
        launcher = None if plan else request.launcher
        name = "prelaunchlog" if plan else "workerlog"
        logs = {rank: AttemptLog(result.log_dir / f"{name}.{rank}") for rank in layout.local}
        env = self._environment(layout, plan)
        with ExitStack() as stack:
            rendezvous = environment.reserve_ports(layout, request.master_port, stack)
            supervisor = stack.enter_context(closing(Supervisor()))
            folder, journal = supervisor.folder, supervisor.folder / "journal"
            start_log = AttemptLog(result.log_dir / launchers.LOG if launcher else supervisor.log)
            program = list(request.program)
            ranks = [
                rank_exec.RankSpec(rank, program, str(log.path), str(journal), self._coverage)
                for rank, log in logs.items()
            ]
            command = python.command(rank_exec.__name__, "serve", folder)
            template = supervisor.start_template(command, env, request.cwd)
            stack.callback(_stop_template, template)
            messages: list[object]
            if launcher:
                messages = [launchers.command(request, ranks, env, rendezvous.spare_port, folder)]
            else:
                messages = [self._with_variables(rank, layout, rendezvous) for rank in ranks]
                if rendezvous.listener:
                    store = supervisor.start(template, folder, 1)
                    store.channels[0].try_send(
                        rank_exec.ServeStore(), [rendezvous.listener.fileno()]
                    )
                    rendezvous.listener.close()  # Ranks must notice if the store dies.
            gang = supervisor.start(template, folder, len(messages))
            for channel, message in zip(gang.channels, messages, strict=True):
                channel.try_send(message)
            attempt = LaunchAttempt(
                supervisor, gang, logs, journal, self._driver, self._echo, is_direct=not launcher
            )
            for rank, gpu in zip(attempt.ranks.values(), layout.gpus, strict=False):
                rank.gpu = gpu.index
            deadline = self._began + (request.timeout or math.inf)
            attempt.run(deadline, _COVERAGE_GRACE_SECONDS if self._coverage else _GRACE_SECONDS)
            result.failure = explain(attempt, request, start_log)
        result.ranks = list(attempt.ranks.values())
        result.failed_rank, result.timed_out = attempt.culprit, attempt.timed_out
        return attempt

    def _environment(self, layout: Layout, plan: Path | None) -> dict[str, str]:
        env = environment.shared(self._request, layout)
        if self._driver and layout.gpus:
            env |= self._driver.visibility(layout.gpus)
        if not self._visible_gpus(layout):
            env.setdefault("PADDLE_DISTRI_BACKEND", "gloo")
        if plan:
            env |= environment.planning(plan, self._request.ranks)
        return env

    def _visible_gpus(self, layout: Layout) -> int:
        return len(layout.gpus or (self._driver.gpus if self._driver else ()))

    def _with_variables(
        self, rank: rank_exec.RankSpec, layout: Layout, rendezvous: environment.Rendezvous
    ) -> rank_exec.RankSpec:
        gpus = self._visible_gpus(layout)
        env = environment.of_rank(rank.number, layout, rendezvous, gpus, self._id)
        env["TORCHELASTIC_RESTART_COUNT"] = str(self._result.restarts)
        env["TORCHELASTIC_MAX_RESTARTS"] = str(self._request.max_restarts)
        triggers_store = rank.number == 0 and layout.size > 1
        store = (rendezvous.address, rendezvous.store_port) if triggers_store else None
        return rank._replace(env=env, store=store)

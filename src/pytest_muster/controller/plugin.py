"""The plugin of `pytest --muster`: prepares the process, watches collection and runs the tests."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Generator, Mapping, Sequence

import pytest

from pytest_muster import keys, options
from pytest_muster.compat import xdist
from pytest_muster.compat.plugin_objects import PluginObjects
from pytest_muster.config.evidence import evidence_of
from pytest_muster.config.ids import prefix
from pytest_muster.config.settings import Settings
from pytest_muster.controller import held_gpus, specs
from pytest_muster.controller.contention import Contention, short_of_shared_memory
from pytest_muster.controller.debug_trace import DebugTrace
from pytest_muster.controller.dispatcher import Dispatcher
from pytest_muster.controller.gang import TimeLimits
from pytest_muster.controller.host_budget import HostBudget
from pytest_muster.controller.loading import SuiteLoad
from pytest_muster.controller.own_processes import OwnProcesses
from pytest_muster.controller.plan import Plan
from pytest_muster.controller.publisher import Publisher
from pytest_muster.controller.results import Results, Tally
from pytest_muster.controller.run import TestLoop
from pytest_muster.controller.specs import Identities, LoadedSuite, SpecBuilder, early_spec
from pytest_muster.controller.teardowns import SlowTeardowns
from pytest_muster.controller.warm_children import WarmChildren
from pytest_muster.controller.warm_start import WarmStart
from pytest_muster.frameworks import backends, runtimes, torch_cuda
from pytest_muster.history import records
from pytest_muster.history.evidence import why_outdated
from pytest_muster.history.origin import git_commit
from pytest_muster.history.recorder import History
from pytest_muster.history.resume import NEEDS_HISTORY, why_not_resumable
from pytest_muster.keys import SUITE_PROPERTIES
from pytest_muster.node.host import Host, describe, gpu_model, gpu_sizes
from pytest_muster.node.transport import LocalTransport, Transport
from pytest_muster.protocol.spec import Invocation
from pytest_muster.reports.early_end import EarlyEnd
from pytest_muster.reports.terminal import Terminal
from pytest_muster.startup import bytecode, insulation, program
from pytest_muster.startup.inert_files import InertFiles
from pytest_muster.startup.libraries import LearnedImports
from pytest_muster.util.text import counted


class Controller:
    """Owns the parts of one run, and makes each when pytest has got far enough for it."""

    def __init__(self, config: pytest.Config, *, is_late: bool) -> None:
        """This runs before any conftest file or, with `is_late`, after one has loaded muster."""
        self._config = config
        self._settings = settings = Settings.read(config)
        if xdist.distribution(config)[1] == "each":
            raise pytest.UsageError("--muster runs each test once: use ranks(N) for --dist=each")
        self._notes: list[str] = []
        self._terminal: Terminal | None = None
        self._loop: TestLoop | None = None
        self._tally = Tally()
        self._deselected: list[pytest.Item] = []
        self._history = config.stash[keys.HISTORY] = History(settings.history, self._say)
        self._libraries_came_first = "numpy" in sys.modules or "torch" in sys.modules
        is_ours = keys.SERVED_RUN in config.stash or program.is_pytest_itself()
        is_restartable = settings.mode == "preload" and is_ours
        environment = config.stash[keys.INITIAL_STATE].environment
        restart = program.Restart(config, environment) if is_restartable else None
        config.pluginmanager.register(
            EarlyEnd(config, settings, lambda: not (self._terminal or (restart and restart.is_due)))
        )
        self._objects = PluginObjects(config)
        self._identities = Identities(config)
        self._inert_files = InertFiles()
        self._affected = None
        if options.affected(config) != "off" and keys.IS_TRIAL not in config.stash:
            from pytest_muster.affected.plugin import AffectedTests

            self._affected = AffectedTests(config, settings)
            config.pluginmanager.register(self._affected)
        self._load = SuiteLoad(config, settings, self._say)
        self._policy = policy = self._load.policy
        self._cluster = None
        self._children: WarmChildren | None = None
        self._warm_start: WarmStart | None = None
        insulation.insulate()
        bytecode.distrust_outdated()
        if settings.cluster:
            from pytest_muster.cluster.transport import RayTransport

            self._cluster = RayTransport(config, settings, self._say_now)
            policy.libraries.watch()
        elif settings.mode == "preload" and not self._objects.shaping:
            self._warm_start = WarmStart(config, policy, self._history, restart)
            self._warm_start.begin(may_fork=not is_late)
        if is_late:  # The conftest files have made their imports unseen.
            policy.libraries.stop_watching()
            policy.libraries.log = None
        config.pluginmanager.register(self._inert_files)
        if self._affected:
            self._affected.before_loading()

    def _say(self, text: str) -> None:
        if self._terminal:
            self._terminal.say(text)
        else:
            self._notes.append(text)

    def _say_now(self, text: str) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write_line(f"muster: {text}")
            reporter.flush()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        xdist.pose_as_controller(session.config)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += items

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        """Start the workers that the last such run began with, so that all collect at once."""
        config, policy, warm = self._config, self._policy, self._warm_start
        if warm and warm.last.workers and not xdist.suite_configures_nodes(config):
            invocation = specs.invocation_before_collection(config, self._objects)
            policy.templates.supervisor.tell_workers(invocation)
            for worker in warm.last.workers:
                spec = early_spec(worker, self._identities, self._settings.slots)
                policy.early.start(warm.early_recipe, spec)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        policy, warm = self._policy, self._warm_start
        self._load.finish(session)
        goes_on = not session.testsfailed or self._config.option.continue_on_collection_errors
        # A worker that is not yet leased must not hold a GPU's memory.
        can_start_early = not (session.testsfailed or runtimes.started() == "CUDA")
        can_start_early &= not xdist.suite_configures_nodes(self._config)
        has_errors = bool(session.testsfailed)
        if warm:
            warm.conclude(has_errors=has_errors)
        try:
            # pytest's own loop says why there is nothing to run.
            return self._run_tests(session) if session.items and goes_on else None
        finally:
            policy.early.dismiss()
            ran_here = self._loop is not None and self._loop.ran_here
            if warm:
                can_start_early &= not ran_here
                warm.remember(can_start_early=can_start_early, has_errors=has_errors)
            if policy.learned_imports:
                self._history.remember("preload", policy.learned_imports.to_remember())

    def _run_tests(self, session: pytest.Session) -> bool:
        config, settings, policy = self._config, self._settings, self._policy
        fork_watch = self._load.fork_watch
        suite = LoadedSuite(
            self._load.thread_variables, self._libraries_came_first,
            fork_watch.conclude() if fork_watch else None, self._inert_files.paths,
        )  # fmt: skip
        reason_against_workers = self._reason_against_workers()
        torch_cuda.empty_cache()  # The budget is read next, and has all that is free by then.
        transport = self._connect(session)
        hosts, budget = transport.hosts, None
        if settings.share and isinstance(transport, LocalTransport):
            budget = HostBudget(settings.share, settings, transport, config.rootpath, self._say)
        held = [] if self._cluster else held_gpus.among(hosts[0].gpus)
        if locked_out := held_gpus.why_workers_are_locked_out(held):
            reason_against_workers = locked_out
            policy.early.dismiss()
        teardowns = SlowTeardowns(self._history)
        profiles = teardowns.as_setups(self._history.profiles(gpu_model(hosts)))
        run_alone = short_of_shared_memory(self._history)
        plan = Plan(session, settings, hosts, profiles, run_alone, OwnProcesses(self._history))
        evidence = evidence_of(config, settings)
        unfinished = self._run_to_resume(plan, evidence)
        if fork_watch:
            policy.templates.fork_session(session, fork_watch.preloader)
        self._recall_learned_imports(plan)
        trace = DebugTrace(settings.debug, session) if settings.debug else None

        self._terminal = terminal = Terminal(config, len(session.items))
        self._introduce(terminal, hosts, plan)
        self._record_start(plan, hosts, unfinished, evidence)
        circumstances = functools.cache(lambda: _circumstances(config, evidence, hosts))
        contention = Contention(self._history, circumstances)
        self._children = children = WarmChildren(
            plan, settings.warm_children, self._history, circumstances
        )
        results = Results(
            plan, policy, self._history, terminal, Publisher(config), contention, children
        )
        results.holds_gpu_memory, results.teardowns = bool(held), teardowns
        if affected := self._affected:
            results.affected = affected
            affected.before_testing()
        self._tally = results.tally
        specs = SpecBuilder(transport, plan, policy, self._identities, suite, children.settings)
        dispatcher = Dispatcher(
            session, transport, specs, results, self._time_limits(), trace=trace, budget=budget
        )
        self._loop = TestLoop(session, dispatcher, results)
        if unfinished:
            results.replay(unfinished)
        xdist.call_hook(config, "pytest_xdist_setupnodes", config=config, specs=[])
        try:
            self._loop.run(reason_against_workers)
        finally:
            policy.early.dismiss()
            transport.close()
            if budget:
                budget.close()
        if settings.flaky_fails:
            session.testsfailed += len(self._tally.flaky)
        return True

    def _time_limits(self) -> TimeLimits:
        per_core = self._settings.slots / self._settings.cores
        start = self._load.seconds_to_start(per_core)
        return TimeLimits(start, start if self._cluster else self._load.seconds_to_load(per_core))

    def _reason_against_workers(self) -> str | None:
        if self._load.fork_watch or not self._objects.shaping:
            return None
        reason = f"{self._objects.shaping}, and cannot reach a worker"
        reason += f"\nhint: {specs.HINT_FOR_OBJECTS}"
        if self._cluster:
            raise pytest.UsageError(reason)
        return reason

    def _connect(self, session: pytest.Session) -> Transport:
        policy = self._policy

        def describe_run() -> Invocation:
            environment = policy.suite_environment
            return specs.invocation_after_collection(
                session, self._objects, self._deselected, environment
            )

        if self._cluster is None:
            return LocalTransport(self._settings, policy.templates, policy.early, describe_run)
        self._cluster.assemble(describe_run(), policy.library_order(), policy.hash_seed)
        return self._cluster

    def _run_to_resume(self, plan: Plan, evidence: Mapping[str, object]) -> records.Run | None:
        if not self._settings.resume:
            return None
        if self._settings.history is None:
            raise pytest.UsageError(NEEDS_HISTORY)
        config, tests = self._config, plan.ids
        properties = config.stash.get(SUITE_PROPERTIES, {})
        if (run := self._history.run_to_resume(tests, prefix(config), properties)) is None:
            self._say("there is no unfinished run to resume, so this is a new one")
        elif reason := why_not_resumable(run, tests, config.rootpath):
            raise pytest.UsageError(f"--muster-resume: {reason}")
        elif reason := why_outdated(run, evidence, config.rootpath):
            self._say(f"{reason}, so this is a new run")
            return None
        return run

    def _recall_learned_imports(self, plan: Plan) -> None:
        if self._settings.preload is not None:
            return
        self._policy.learned_imports = learned_imports = LearnedImports(
            self._history.recall("preload")
        )
        # Workers that last the whole run import side by side, as soon as a template could.
        often_started = [
            task
            for task in plan.tasks.values()
            if task.demand.shape.backend or task.isolation is not None
        ]
        for backend in {task.demand.shape.backend for task in often_started}:
            if (modules := backends.entry(backend).preloads) and modules[-1] not in sys.modules:
                learned_imports.learn("", [(module, True) for module in modules])
        learned_imports.recall_for({task.file: None for task in often_started})
        if keys.SERVED_RUN in self._config.stash:  # The server has made these imports already.
            learned_imports.recall_for_tests(plan.ids)

    def _introduce(self, terminal: Terminal, hosts: list[Host], plan: Plan) -> None:
        line = f"{describe(hosts)}; workers start by {self._policy.mode}"
        if self._cluster:
            line = f"{counted(len(hosts), 'node')} with {line}"
        if hazard := self._load.fork_watch and self._load.fork_watch.hazard:
            line += f" as asked, although {' '.join(hazard)}"
        is_quiet = self._config.get_verbosity() < 0
        notes = [line] if hazard or not is_quiet else []
        if plan.is_ordered_throughout and not is_quiet:
            notes.append(
                "all tests run in one worker, because pytest-order numbers some; "
                "with --order-scope=module, files run side by side"
            )
        for note in notes + self._notes:
            terminal.say(note)

    def _record_start(
        self,
        plan: Plan,
        hosts: list[Host],
        unfinished: records.Run | None,
        evidence: Mapping[str, object],
    ) -> None:
        config, slots = self._config, sum(host.capacity.slots for host in hosts)
        if unfinished:
            self._history.resume_run(unfinished, slots)
            return
        self._history.begin_run(
            plan.ids,
            root=config.rootpath,
            arguments=config.invocation_params.args,
            prefix=prefix(config),
            start_mode=self._policy.mode,
            slots=slots,
            properties=config.stash.get(SUITE_PROPERTIES, {}),
            gpus=gpu_sizes(hosts),
            evidence=evidence,
        )

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        tally, lines = self._tally, []
        verdict = "fail the run" if self._settings.flaky_fails else "are flaky"
        for tests, meaning in [
            (tally.flaky, f"passed on retry, and so {verdict}"),
            (tally.contention, "ran out of memory beside others and passed alone (contention)"),
            (tally.collided, "found a port in use beside others and passed alone (contention)"),
            (
                self._children.blamed if self._children else [],
                "failed only with warm children, and will have cold ones",
            ),
        ]:
            if tests:
                lines += [f"{len(tests)} {meaning}:", *(f"  {test}" for test in tests)]
        for count, meaning in [
            (tally.unmet, "skipped for lack of hardware"),
            (tally.resumed, "taken from the run that this one resumed"),
            (tally.not_run, "not run"),
        ]:
            lines += [f"{count} {meaning}"] if count else []
        lines += self._children.summary() if self._children else []
        if self._config.get_verbosity() > 0 and (modules := sorted(self._policy.preloaded)):
            outermost = [name for name in modules if name.rpartition(".")[0] not in modules]
            lines.append(f"preloaded: {', '.join(outermost)} ({len(modules)} with submodules)")
        if lines:
            terminalreporter.section("muster")
            terminalreporter.line("\n".join(lines))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._loop and not hasattr(self._config, "workerinput"):
            self._history.end_run(int(session.exitstatus), self._loop.is_complete)

    @pytest.hookimpl(specname="pytest_sessionfinish", wrapper=True, tryfirst=True)
    def pytest_sessionfinish_outermost(self, session: pytest.Session) -> Generator[None]:
        """No hook and no `pytest.exit` can make a run green in which a test has failed."""
        tally, failed = self._tally, pytest.ExitCode.TESTS_FAILED
        is_red = tally.failed or (tally.flaky and self._settings.flaky_fails)
        try:
            if is_red and session.exitstatus == 0:
                session.exitstatus = failed
            return (yield)
        except pytest.exit.Exception as stop:
            if is_red and stop.returncode == 0:
                stop.returncode = failed
            raise
        finally:
            if is_red and session.exitstatus == 0:
                session.exitstatus = failed


def _circumstances(
    config: pytest.Config, evidence: Mapping[str, object], hosts: Sequence[Host]
) -> object:
    """Returns what decides whether a test that has failed alone would do so again."""
    code = [evidence.get(part, os.getpid()) for part in ("code", "packages", "options")]
    gpus = [(gpu.model, 16 * gpu.free // gpu.total) for host in hosts for gpu in host.gpus]
    return git_commit(config.rootpath), code, gpus

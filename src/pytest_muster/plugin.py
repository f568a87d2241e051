"""The pytest entry point. It imports the rest only when a run asks for it."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable
from typing import Any

import pytest

from pytest_muster import fixtures, hookspecs, keys, options, xdist_fixtures

_MARKERS = (
    "ranks(*sizes, backend=None): run the test on this many processes, with one verdict",
    "needs(gpus, gpu_memory, memory, cpus, locks, exclusive, isolated): what the test takes",
    "mpi_pool(*sizes): the sizes of mpi_pool_executor for this test",
    "orchestrators(*names): run the test once for each, as the fixture orchestrator",
)
_TIMEOUT_MARKER = "timeout(seconds, func_only=False): fail the test if it runs for longer"
_CONTROLLER = "muster-controller"


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    # As a wrapper, this comes before capture and coverage start, which a template must not inherit.
    # It also comes before the conftest files, whose libraries may read the variables set here.
    early_config.stash[keys.INITIAL_STATE] = keys.InitialState()
    if served := keys.unclaimed and keys.unclaimed.pop():
        early_config.stash[keys.SERVED_RUN], early_config.stash[keys.IS_SERVED] = served, True
    if options.is_set(early_config, "opt_in"):
        from pytest_muster.selection.opt_in import OptIns

        OptIns(early_config).set_variables()
    _take_control(early_config, is_late=False)
    if served:
        served.require_no_libraries(early_config)
    return (yield)


def _take_control(config: pytest.Config, *, is_late: bool) -> None:
    given = config.known_args_namespace
    if keys.IN_WORKER in config.stash and options.affected(config) != "off":
        _skip_assertion_rewriting()
        from pytest_muster.affected import recorder

        recorder.start(config)
    if not options.wants_controller(config) or keys.IN_WORKER in config.stash:
        return
    has_workers = getattr(given, "numprocesses", None) != 0
    _skip_assertion_rewriting()
    if keys.IS_TRIAL not in config.stash:
        from pytest_muster.reports.last_run import replace_reports

        replace_reports(config, has_workers=has_workers)
    if not (options.runs_tests(given) and has_workers):
        return
    if os.name != "posix":
        raise pytest.UsageError("--muster needs Linux, or another POSIX system")
    from pytest_muster.config.run_notes import Errors
    from pytest_muster.controller.plugin import Controller

    config.pluginmanager.register(Controller(config, is_late=is_late), _CONTROLLER)
    config.pluginmanager.register(Errors(config))
    if options.is_set(config, "html") and keys.IS_TRIAL not in config.stash:
        from pytest_muster.reports.page.plugin import Page

        config.pluginmanager.register(Page(config))


def _is_served(config: pytest.Config) -> bool:
    """Returns whether this process is muster's controller or one of its workers."""
    return config.pluginmanager.hasplugin(_CONTROLLER) or keys.IN_WORKER in config.stash


def _skip_assertion_rewriting() -> None:
    """pytest would compile each of our modules anew, wherever it cannot cache the result."""
    getattr(__spec__.loader, "_must_rewrite", set()).discard(__package__)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if keys.INITIAL_STATE not in config.stash:
        config.stash[keys.INITIAL_STATE] = keys.InitialState()
        _take_control(config, is_late=True)
    if options.wants_controller(config):
        from pytest_muster.compat import xdist

        xdist.stand_down(config)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    options.export_open_ports(config)
    plugins = config.pluginmanager
    plugins.register(fixtures)
    report = getattr(config.option, "xmlpath", None)
    is_moved = report != getattr(config.known_args_namespace, "xmlpath", None)
    if is_moved and plugins.hasplugin(_CONTROLLER) and keys.IS_TRIAL not in config.stash:
        from pytest_muster.reports.last_run import replace_junit

        replace_junit(config, report, runs_tests=True)  # A conftest file has chosen this path.
    if not _is_served(config):
        plugins.register(fixtures.MetricsHook(config))
    selects = any(options.is_set(config, name) for name in options.SELECTION)
    markers, controlled = list(_MARKERS), options.wants_controller(config)
    if not (plugins.hasplugin("xdist") or plugins.hasplugin("xdist.plugin")):
        plugins.register(xdist_fixtures)
        markers += ["xdist_group(name): keep these tests together"] * controlled
    if (selects or controlled) and not hasattr(config.option, "timeout_method"):
        markers.append(_TIMEOUT_MARKER)
    if options.is_set(config, "markers"):
        markers += [f"{name}: mapped by muster_markers" for name in _mapping(config).meanings]
    for marker in markers:
        config.addinivalue_line("markers", marker)
    if selects:
        _skip_assertion_rewriting()
        from pytest_muster.selection.plugin import register

        register(config)
    if any(options.is_set(config, name) for name in options.ORCHESTRATION):
        _orchestration(config)  # Loading it now makes a bad value a usage error.
    if any(options.is_set(config, name) for name in ("hygiene", "seed", "leaks")):
        _skip_assertion_rewriting()
        from pytest_muster.hygiene import plugin as hygiene

        hygiene.register(config)


def pytest_report_collectionfinish(config: pytest.Config) -> list[str]:
    if options.is_set(config, "html") and not _is_served(config):
        return ["muster: no report page is written, as this run has no workers"]
    return []


def _mapping(config: pytest.Config) -> Any:
    if keys.MARKER_ALIASES not in config.stash:
        _skip_assertion_rewriting()
        from pytest_muster.markers.parsing import MarkerAliases

        config.stash[keys.MARKER_ALIASES] = MarkerAliases(config)
    return config.stash[keys.MARKER_ALIASES]


def _may_ask(config: pytest.Config, nodes: Iterable[pytest.Item | pytest.Collector]) -> bool:
    """Whether any of these has a marker that means something to muster."""
    return keys.MARKER_ALIASES in config.stash or any(
        mark.name in ("ranks", "needs") for node in nodes for mark in node.iter_markers()
    )


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _may_ask(metafunc.config, [metafunc.definition]):
        mapping = _mapping(metafunc.config)
        from pytest_muster.markers import ranks

        ranks.parametrize(mapping, metafunc)
    if "mpi_pool_executor" in metafunc.fixturenames or _is_orchestrated(metafunc.definition):
        _orchestration(metafunc.config).parametrize(metafunc)


def _is_orchestrated(node: pytest.Item | pytest.Collector) -> bool:
    return node.get_closest_marker("orchestrators") is not None


def _orchestration(config: pytest.Config) -> Any:
    _skip_assertion_rewriting()
    from pytest_muster.tools.orchestration.plugin import registered

    return registered(config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    if isinstance(collector, pytest.Class) and _may_ask(collector.config, report.result):
        mapping = _mapping(collector.config)
        from pytest_muster.markers import ranks

        ranks.multiply_unittest_cases(mapping, report)
    if isinstance(collector, pytest.Class) and any(map(_is_orchestrated, report.result)):
        _orchestration(collector.config)  # That plugin refuses unittest's methods.
    return report


@pytest.hookimpl(trylast=True)
def pytest_itemcollected(item: pytest.Item) -> None:
    # A marker on a test function has loaded the aliases. One on a parameter has not.
    if keys.MARKER_ALIASES in item.config.stash or any(m.name == "ranks" for m in item.own_markers):
        from pytest_muster.selection.world_size import keep_tests_with_ranks

        keep_tests_with_ranks(item.config)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    # This comes after the hooks of conftest files, and before pytest's own, which applies `-k`.
    if _may_ask(config, items):
        mapping = _mapping(config)
        from pytest_muster.markers import ranks

        ranks.multiply_marked_late(mapping, items)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    result = yield
    config = session.config
    if _is_served(config) or not options.runs_tests(config.option):
        return result
    if config.hook.pytest_muster_needs.get_hookimpls() or _may_ask(config, session.items):
        _skip_assertion_rewriting()
        from pytest_muster.controller.standalone import StandalonePlugin

        config.pluginmanager.register(StandalonePlugin(session))
    return result

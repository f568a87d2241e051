"""pytest's private parts that running tests in other processes depends on."""

from __future__ import annotations

import contextlib
import copy
import gc
import importlib.metadata
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any
from xml.etree.ElementTree import Element

import pytest
from _pytest import skipping, threadexception, unraisableexception
from _pytest._code.code import TerminalRepr as TerminalRepr
from _pytest.faulthandler import fault_handler_stderr_fd_key
from _pytest.fixtures import FixtureFunctionDefinition
from _pytest.junitxml import xml_key

from pytest_muster.compat import cpython
from pytest_muster.processes.output import redirect

_REPORTER_OUTPUT = (
    "pytest_collection", "pytest_collectreport", "pytest_collection_finish", "pytest_sessionstart",
    "pytest_runtestloop", "pytest_sessionfinish", "pytest_warning_recorded",
    "pytest_keyboard_interrupt", "pytest_unconfigure",
)  # fmt: skip
_REPEATED = ("nodeid", "location", "keywords")
_INHERITED = ("_id", *_REPEATED)  # pytest has `_id` from 9.2, and `nodeid` before.
_LONGEST_LINE = 1000
_SHARED_SECTIONS = "$shared_sections"
_REPORTER_PROGRESS = ("pytest_runtest_logstart", "pytest_runtest_logreport")


def before_each_phase(config: pytest.Config, notify: Callable[[str, dict[str, Any]], None]) -> None:
    """Call `notify` before any plugin sees a phase. It may change the hook's arguments."""
    manager: Any = config.pluginmanager

    def intercept(when: str, hook: Any) -> None:
        # This stands in for pluggy's `_hookexec`, so that it adds no frame above the test.
        def intercepted(name: str, methods: object, arguments: Any, first_result: bool) -> object:
            __tracebackhide__ = True
            notify(when, arguments)
            return manager._inner_hookexec(name, methods, arguments, first_result)

        hook._hookexec = intercepted

    for when in "setup", "call", "teardown":
        intercept(when, getattr(config.hook, f"pytest_runtest_{when}"))


@contextlib.contextmanager
def own_cleanups(config: pytest.Config) -> Iterator[None]:
    """In a forked worker, do the part of pytest's last steps that is not the controller's."""
    inherited, config._cleanup_stack = config._cleanup_stack, contextlib.ExitStack()
    yield
    config._cleanup_stack.close()
    config._cleanup_stack = inherited
    gc.collect()
    if unraisableexception.unraisable_exceptions in config.stash:
        unraisableexception.collect_unraisable(config)
    if threadexception.thread_exceptions in config.stash:
        threadexception.collect_thread_exception(config)


def inside_phase(frame: FrameType | None) -> bool:
    """Whether an exception raised at this frame would become the result of a test's phase."""
    catcher = pytest.CallInfo.from_call.__code__
    while frame and frame.f_code is not catcher:
        frame = frame.f_back
    return frame is not None


def tear_down_for(session: pytest.Session, item: pytest.Item | None) -> None:
    """Tear down the fixtures that `item` does not share."""
    session._setupstate.teardown_exact(item)


def sharing_only_the_session(item: pytest.Item) -> pytest.Item:
    """Returns a `nextitem` for which pytest keeps the session's fixtures and no others."""
    stranger = copy.copy(item)
    stranger.parent = item.session
    return stranger


def fixtures_torn_down_in(error: BaseException) -> Iterator[pytest.FixtureDef[Any]]:
    """Yield the fixtures from whose teardown this exception has come."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is pytest.FixtureDef.finish.__code__:
            yield frame.f_locals["self"]


def came_from_a_fixture(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is pytest.FixtureDef.execute.__code__ for frame, _ in frames)


def skip_reason(item: pytest.Item) -> str | None:
    skip = skipping.evaluate_skip_marks(item)
    return skip.reason if skip else None


def wide_parameters(item: pytest.Item) -> dict[str, tuple[tuple[str, int], ...]]:
    """Returns, for each scope, which value of each parametrized fixture a test uses."""
    found: dict[str, tuple[tuple[str, int], ...]] = {}
    if callspec := getattr(item, "callspec", None):
        for name, scope in callspec._arg2scope.items():
            found[scope.value] = (*found.get(scope.value, ()), (name, callspec.indices[name]))
    return found


def collect_garbage() -> None:
    # pytest keeps the last failure for a debugger, and with it all that test's variables.
    cpython.forget_last_exception()
    gc.collect()


def first_line_of_failure(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return (crash.message if crash else report.longreprtext).strip().partition("\n")[0]


def has_fixtures(plugin: object) -> bool:
    owners = [plugin, *(plugin if isinstance(plugin, type) else type(plugin)).__mro__]
    members = (member for owner in owners for member in getattr(owner, "__dict__", {}).values())
    return any(isinstance(member, FixtureFunctionDefinition) for member in members)


def conftest_paths(config: pytest.Config) -> list[Path]:
    return sorted(Path(str(each.__file__)) for each in config.pluginmanager._conftest_plugins)


def expects_failure(item: pytest.Item) -> bool:
    return bool(item.stash.get(skipping.xfailed_key, None))


def expect_no_failure(item: pytest.Item) -> None:
    item.stash[skipping.xfailed_key] = None


def base_temp(config: pytest.Config) -> Path | None:
    factory = getattr(config, "_tmp_path_factory", None)
    return factory.getbasetemp() if factory else None


def use_base_temp(config: pytest.Config, path: Path | None) -> None:
    if factory := getattr(config, "_tmp_path_factory", None):
        fresh = pytest.TempPathFactory.from_config(config, _ispytest=True)
        fresh._given_basetemp = path
        vars(factory).update(vars(fresh))  # `tmpdir` wraps this very object.


def move_capture(config: pytest.Config, uncaptured: Path, stdout: Path, stderr: Path) -> None:
    """Point capture at named files, which outlive a crash.

    The stream objects stay the same, since logging handlers made at import hold on to them.
    """
    capturing = getattr(
        config.pluginmanager.get_plugin("capturemanager"), "_global_capturing", None
    )
    for name, saved, captured in [
        ("in_", Path(os.devnull), None), ("out", uncaptured, stdout), ("err", uncaptured, stderr),
    ]:  # fmt: skip
        capture: Any = getattr(capturing, name, None)
        if hasattr(capture, "targetfd_save"):
            redirect(capture.targetfd_save, saved)
            if captured:
                redirect(capture.tmpfile.fileno(), captured)
    if fault_handler_stderr_fd_key in config.stash:
        redirect(config.stash[fault_handler_stderr_fd_key], uncaptured)


def detach(config: pytest.Config, plugin: object, *hooks: str) -> None:
    """Stop calling some of a plugin's hooks, and leave it registered."""
    for name in hooks:
        hook = getattr(config.hook, name)
        if any(impl.plugin is plugin for impl in hook.get_hookimpls()):
            hook._remove_plugin(plugin)


def mute_reporter(config: pytest.Config) -> None:
    """Silence a worker's reporter. It stays registered, as plugins and live logs write to it."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    detach(config, reporter, *_REPORTER_OUTPUT, *_REPORTER_PROGRESS)


def can_redraw(reporter: pytest.TerminalReporter) -> bool:
    isatty: Any = reporter.isatty  # It is a plain bool in pytest 8.4.0.
    return bool(isatty() if callable(isatty) else isatty) and reporter.hasmarkup


def write_output(reporter: pytest.TerminalReporter, text: str) -> None:
    reporter.write(text, flush=True)
    # pytest keeps the unfinished line, and measures its width one character at a time.
    reporter._tw._current_line = reporter._tw._current_line[-_LONGEST_LINE:]


def index_teardown_reports(reporter: Any) -> None:
    """For each failure in its summary, pytest would go through the reports of all tests."""
    by_test: dict[object, list[pytest.TestReport]] = {}

    def teardown_reports(test: object) -> list[pytest.TestReport]:
        if not by_test:
            by_test[None] = []  # The index is made once, even if no report goes into it.
            for report in reporter.getreports(""):
                if report.when == "teardown":
                    by_test.setdefault(report.nodeid, []).append(report)
        return by_test.get(str(test), [])

    reporter._get_teardown_reports = teardown_reports


def take_over_failures(reporter: Any, show: Callable[[Any, Any, Any], None]) -> None:
    """Each report in the summary goes to `show`, with the session and pytest's way to write it."""
    write = reporter._outrep_summary
    reporter._outrep_summary = lambda report: show(reporter._session, report, write)


def frames_of_failure(longrepr: object) -> list[tuple[str, int]]:
    """Returns the files and lines that pytest's account of an exception names, innermost first."""
    entries = getattr(getattr(longrepr, "reprtraceback", None), "reprentries", ())
    places = [getattr(entry, "reprfileloc", None) for entry in reversed(entries)]
    places.append(getattr(longrepr, "reprcrash", None))
    return [(str(each.path), each.lineno) for each in places if each and hasattr(each, "lineno")]


def take_over_progress(config: pytest.Config, reporter: pytest.TerminalReporter) -> None:
    detach(config, reporter, *_REPORTER_PROGRESS)


def count_in_summary(reporter: pytest.TerminalReporter, category: str, report: object) -> None:
    reporter._add_stats(category, [report])


def abridge(data: dict[str, Any], first: dict[str, Any] | None) -> dict[str, Any]:
    """Leave out of a serialized report what the test's first report has said already."""
    if first is None or any(data.get(name) != first.get(name) for name in _REPEATED):
        return data
    return {name: value for name, value in data.items() if name not in _REPEATED}


def abridge_sections(data: dict[str, Any], earlier: list[Any]) -> list[Any]:
    """Each report repeats the output of earlier phases. Replace that by its number of sections.

    Returns all of the report's sections, to be passed in with the next.
    """
    sections: list[Any] = data.get("sections") or []
    if earlier and sections[: len(earlier)] == earlier:
        data["sections"], data[_SHARED_SECTIONS] = sections[len(earlier) :], len(earlier)
    return list(sections)


def forget_output(item: pytest.Item) -> None:
    """A worker need not keep what it has sent, which pytest would do until the session ends."""
    item._report_sections.clear()


class ReportReader:
    """Rebuilds the reports that one process has made of one test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._hook = config.hook.pytest_report_from_serializable
        modules = (str(each.function.__module__) for each in self._hook.get_hookimpls())
        self._is_pytests_own = all(module.startswith("_pytest.") for module in modules)

    def __call__(self, sent: list[dict[str, Any]]) -> list[pytest.TestReport]:
        reports: list[pytest.TestReport] = []
        for data in sent:
            if shared := data.pop(_SHARED_SECTIONS, 0):
                data["sections"] = [*reports[-1].sections[:shared], *data["sections"]]
            if "nodeid" not in data:
                is_plain = data.get("$report_type") == "TestReport" and data["longrepr"] is None
                if is_plain and self._is_pytests_own:  # The hook takes a tenth of a quick test.
                    first = vars(reports[0])
                    reports.append(report := object.__new__(pytest.TestReport))
                    vars(report).update({n: first[n] for n in _INHERITED if n in first}, **data)
                    continue
                data |= {name: getattr(reports[0], name) for name in _REPEATED}
            reports.append(self._hook(config=self._config, data=data))
        return reports


def compact(item: Any, reports: Sequence[Any]) -> None:
    """Make a test that ran elsewhere take no more memory than one that ran here.

    pytest keeps every report, and these each came with copies of the item's id and keywords.
    """
    if hasattr(item, "_request"):
        item._request, item.funcargs = False, None  # pytest does this after a teardown.
    vars(item).setdefault("location", reports[0].location)  # It is slow to work out again.
    keywords: dict[str, object] = {}
    for report in reports:
        fields = vars(report)
        fields.pop("$report_type", None)
        if report.keywords != keywords:
            keywords = {sys.intern(str(name)): value for name, value in report.keywords.items()}
        report.keywords = keywords
        report.when, report.outcome = sys.intern(report.when), sys.intern(report.outcome)
        for name in "_id", "nodeid", "location":  # pytest has one of the first two.
            if name in fields and fields[name] == (own := getattr(item, name, None)):
                fields[name] = own


def junit_writer(config: pytest.Config) -> Any:
    return config.stash.get(xml_key, None)


def replace_junit_writer(config: pytest.Config, stand_in: Any) -> None:
    """Give the fixtures that record properties something other than the file's writer."""
    if (writer := junit_writer(config)) is not None:
        config.pluginmanager.unregister(writer)
    config.pluginmanager.register(stand_in)
    config.stash[xml_key] = stand_in


def add_to_case(
    config: pytest.Config,
    report: pytest.TestReport,
    elements: Iterable[Element] = (),
    attributes: Iterable[tuple[str, str]] = (),
) -> None:
    """Call this before the test's teardown report, which closes its case."""
    if writer := junit_writer(config):
        case = writer.node_reporter(report)
        for element in elements:
            case.append(element)
        for name, value in attributes:
            case.add_attribute(name, value)


def add_case(config: pytest.Config, teardown: pytest.TestReport, result: Element) -> None:
    """Write a case that no other plugin hears of."""
    if writer := junit_writer(config):
        add_to_case(config, teardown, [result])
        writer.pytest_runtest_logreport(teardown)


def console_main() -> int:
    """Run pytest as its script does. The public name warns from pytest 9.1 on."""
    main = getattr(sys.modules["_pytest.config"], "_console_main", None) or pytest.console_main
    return int(main())


def built_in_plugins() -> list[str]:
    return [f"_pytest.{name}" for name in sys.modules["_pytest.config"].default_plugins]


@contextlib.contextmanager
def rewriting_plugins(names: Iterable[str]) -> Iterator[None]:
    """Rewrite the assertions of these and of installed plugins, although there is no run yet."""
    found = importlib.metadata.entry_points(group="pytest11")
    files = (str(file) for each in found if each.dist for file in each.dist.files or ())
    packages = {*names, *sys.modules["_pytest.config"]._iter_rewritable_modules(files)}
    rewrite: Any = sys.modules["_pytest.assertion.rewrite"]
    config = SimpleNamespace(getini=lambda name: [], stash=pytest.Stash())
    config.stash[rewrite.assertstate_key] = SimpleNamespace(trace=str)
    hook = rewrite.AssertionRewritingHook(config)
    hook._must_rewrite.update(packages - {"pytest_muster"})
    sys.meta_path.insert(0, hook)
    try:
        yield
    finally:
        sys.meta_path.remove(hook)

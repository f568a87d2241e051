"""Where other plugins do their work, judged by the hooks that they implement.

Most work in both places, as under xdist: a worker runs the test, and the controller repeats the
reporting hooks with the final verdict.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import pytest

from pytest_muster.compat import xdist
from pytest_muster.compat.pytest_internals import detach

_BUILT_IN = ("_pytest.", "pytest_muster.", "xdist.")
_REPORTING = ("pytest_runtest_logstart", "pytest_runtest_logreport", "pytest_runtest_logfinish")
_RUNNING = (
    "pytest_runtest_setup", "pytest_runtest_call", "pytest_runtest_teardown",
    "pytest_runtest_makereport", "pytest_pyfunc_call", "pytest_fixture_setup",
)  # fmt: skip
# These turn themselves off in a worker, but muster can give them what they need.
_CONFIGURED_AS_SERIAL = ("pytest_benchmark.",)
# With these options a session clears or writes what belongs to the whole run.
_LEFT_TO_THE_CONTROLLER = {
    "cacheclear": False, "clean_alluredir": False, "benchmark_json": None, "benchmark_save": None,
    "benchmark_autosave": None, "benchmark_compare": False, "benchmark_compare_fail": None,
    "benchmark_histogram": None, "usepdb": False, "trace": False, "log_file_mode": "a",
    "basetemp": None,
}  # fmt: skip


def of_others(config: pytest.Config, hook: str) -> list[Any]:
    implementations = getattr(config.hook, hook).get_hookimpls()
    return [each for each in implementations if not _module(each).startswith(_BUILT_IN)]


def _module(implementation: Any) -> str:
    return f"{getattr(implementation.function, '__module__', '')}."


# In a worker


def set_worker_options(config: pytest.Config, gang_seed: int | None) -> None:
    """Call this before plugins are configured. All ranks of a gang get the same `gang_seed`."""
    options = vars(config.option)
    options.update({n: value for n, value in _LEFT_TO_THE_CONTROLLER.items() if n in options})
    if gang_seed is not None and options.get("hypothesis_seed", 0) is None:
        options["hypothesis_seed"] = gang_seed  # Ranks must draw the same examples.


def configure_some_as_serial(config: Any) -> None:
    """Hide the worker's identity from plugins that would fail for it, while they are configured.

    Such a plugin expects data that it sends only when it sees `-n`. It has been configured for a
    serial run in the controller, so it is here too.
    """

    def configure(function: Callable[..., object], *arguments: object) -> object:
        workerinput = vars(config).pop("workerinput")
        variables = {name: os.environ.pop(name) for name in xdist.IDENTITY if name in os.environ}
        try:
            return function(*arguments)
        finally:
            config.workerinput = workerinput
            os.environ.update(variables)

    for each in of_others(config, "pytest_configure"):
        lacks_data = not _keys_required(each.function) <= config.workerinput.keys()
        if lacks_data or _module(each).startswith(_CONFIGURED_AS_SERIAL):
            call = functools.partial(configure, each.function)
            each.function = functools.wraps(each.function)(call)


def _keys_required(function: Any) -> set[str]:
    """Returns each KEY that an installed plugin's function reads as `workerinput[KEY]` only."""
    code = getattr(function, "__code__", None)
    if code is None or "workerinput" not in code.co_names or "-packages" not in code.co_filename:
        return set()
    required: set[str] = set()
    others: set[str] = set()
    for before, each in itertools.pairwise(dis.get_instructions(code)):
        if each.opname == "LOAD_CONST" and isinstance(each.argval, str):
            (required if before.argval == "workerinput" else others).add(each.argval)
    return required - others


def reporting_hooks_of_others(config: pytest.Config) -> list[Any]:
    return [getattr(config.hook, name) for name in _REPORTING if of_others(config, name)]


def around_calls(hook: Any, context: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Run each call of a hook inside a context, which is made from the hook's arguments."""
    call = hook._hookexec

    def within_context(name: str, methods: object, arguments: object, first_result: bool) -> object:
        with context(arguments):
            return call(name, methods, arguments, first_result)

    hook._hookexec = within_context


def around_implementation(hook: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Run one plugin's hook inside a new context. Each half of a wrapper gets its own."""
    function = hook.function

    def plain(*arguments: object) -> object:
        with context():
            return function(*arguments)

    def wrapper(*arguments: object) -> Generator[None, object, object]:
        halves = function(*arguments)
        with context():
            next(halves)
        try:
            resume = functools.partial(halves.send, (yield))
        except BaseException as error:
            resume = functools.partial(halves.throw, error)
        with context():
            try:
                resume()
            except StopIteration as end:
                return end.value
        raise RuntimeError(f"{function.__qualname__} has a second yield")

    is_wrapper = hook.wrapper or hook.hookwrapper
    hook.function = functools.wraps(function)(wrapper if is_wrapper else plain)


@contextlib.contextmanager
def holding_back_deselected(config: Any) -> Iterator[list[pytest.Item]]:
    """`pytest_deselected` is called after the block, with what is then left in the list."""
    hook, items = config.hook.pytest_deselected, []
    usual, hook._hookexec = hook._hookexec, lambda *call: items.extend(call[2]["items"])
    try:
        yield items
    finally:
        hook._hookexec = usual
    if items:
        hook(items=items)


# Observers


def observers(config: pytest.Config) -> list[object]:
    """Returns the plugins that follow each test and report its status, as editors' do.

    They note a test in a wrapper of the protocol, and need that note in the reporting hooks.
    """
    protocols = of_others(config, "pytest_runtest_protocol")
    wrapping = [each.plugin for each in protocols if each.wrapper or each.hookwrapper]
    reporting = {id(each.plugin) for each in of_others(config, "pytest_report_teststatus")}
    running = {id(each.plugin) for hook in _RUNNING for each in of_others(config, hook)}
    return [plugin for plugin in wrapping if id(plugin) in reporting - running]


def leave_observers_to_the_controller(config: pytest.Config) -> None:
    """A worker's result is not the verdict, which a retry or another rank can change."""
    for plugin in observers(config):
        detach(config, plugin, "pytest_report_teststatus", "pytest_exception_interact")


class Observers:
    """Shows observers a test that ran elsewhere as if it ran in the controller."""

    def __init__(self, config: pytest.Config) -> None:
        manager, self._plugins = config.pluginmanager, observers(config)
        others = [each for each in manager.get_plugins() if each not in self._plugins]
        self._protocol = manager.subset_hook_caller("pytest_runtest_protocol", others)
        self._interact = manager.subset_hook_caller("pytest_exception_interact", others)

    def around(self, item: pytest.Item, publish: Callable[[], None]) -> None:
        def protocol() -> bool:
            publish()
            return True

        self._protocol.call_extra([protocol], {"item": item, "nextitem": None})

    def tell_of_failure(self, item: pytest.Item, report: pytest.TestReport) -> None:
        call = pytest.CallInfo.from_call(lambda: _raise_likeness(report), report.when or "call")
        self._interact(node=item, call=call, report=report)


def _raise_likeness(report: pytest.TestReport) -> None:
    message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
    raise (AssertionError if message.lower().startswith("assert") else RuntimeError)(message)


def module_names(config: pytest.Config) -> list[tuple[str, str]]:
    """Returns the name and file of each registered module that is not pytest's, in order."""
    modules = (each for _, each in config.pluginmanager.list_name_plugin())
    found = ((m.__name__, vars(m).get("__file__")) for m in modules if isinstance(m, ModuleType))
    return [(name, file) for name, file in found if file and not name.startswith("_pytest.")]

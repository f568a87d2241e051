"""The command-line options and their ini keys. Every pytest run imports this, so it is light."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import TypeVar

import pytest

T = TypeVar("T")
_OPEN_PORTS = "MUSTER_OPEN_PORTS"

# name: (metavar, help). Values stay text until `read`, so both spellings get the same errors.
_SINGLE = {
    "workers": ("N", "tests at once; one with ranks counts for each (default: cores)"),
    "timeout": ("SECONDS", "limit for each test; a timeout marker wins"),
    "start": ("MODE", "how workers start: auto (default), fork, preload or spawn"),
    "preload": ("MODULES", "what is imported ahead: auto (default), off, or module names"),
    "warm-children": (
        "WHICH",
        "which of tests' children start warm: multiprocessing (default), all or off",
    ),
    "affected": ("HOW", "run the tests that a change can reach: first, only or off (default)"),
    "isolate": ("SCOPE", "replace a worker after each: none (default), file or test"),
    "group": ("SCOPE", "what stays together, in order: test (default), class or file"),
    "retries": ("N", "rerun each failure up to N times, at the end, alone (default: 0)"),
    "flaky": ("VERDICT", "whether a pass on retry keeps the run green: pass (default) or fail"),
    "memory": ("SIZE", "RAM budget (default: what the host and cgroup allow)"),
    "share": ("WITH", "whose runs share this host's budget: user (default), off or a folder"),
    "share-wait": ("SECONDS", "how long to wait for what a paused run holds (default: 300)"),
    "gpus": ("WHICH", "what a test that declares no gpus sees: all (default) or one"),
    "unmet": ("VERDICT", "for a test that needs more than there is: skip (default) or fail"),
    "history": ("PLACE", "a file, a postgresql:// URL or off (default: .muster/history.sqlite3)"),
    "prefix": ("TEXT", "report each test as TEXT/<its id>"),
    "shard": ("K/N", "run only this machine's share of the tests, K counting from 1"),
    "seed": ("N", "seed each test with N plus its rank (default with --muster-hygiene: 0)"),
    "leaks": ("MODE", "name what each test leaves behind: report, fail or off (default)"),
    "durations": ("FILE", "the pinned durations that balance the shards"),
    "html": ("FILE", "write the run as one page that works offline"),
    "debug": ("FILE", "write a trace of the run's events, without secrets, for a bug report"),
    "ray": ("ADDRESS", "run on a Ray cluster: HOST:PORT, auto for a running one, or local"),
    "ray-tree": ("HOW", "how nodes get the working tree: shipped (default) or shared"),
    "ray-wait": ("SECONDS", "how long to wait for a node, when none can run a test (default: 60)"),
}
_REPEATED = {
    "waives": ("FILE", "skip or excuse the tests in this waive file"),
    "list": ("FILE", "run only the tests in this text or YAML list, in its order"),
    "platform": ("NAME", "apply full:NAME/ entries (default: the prefix's stem, the GPU's sm<N>)"),
    "condition": ("KEY=VALUE", "a value for the conditions of a YAML list"),
    "enable": ("MARKER", "run the tests behind this marker from muster_opt_in"),
    "ray-env": ("NAME", "send this variable to Ray's nodes, even if it looks like a secret"),
}
_SWITCHES = {
    "": "run the tests in parallel, in worker processes",
    "resume": "finish the last unfinished run",
    "hygiene": "seed each test, and restore the global state that it changes",
    "waives-check": "run only the waived tests, and list those that pass again",
    "open-ports": "allow launchers that cannot be kept from listening on every interface",
}
_INI_ONLY = {
    "markers": "what the suite's own markers mean: MARKER: needs(...) or MARKER: ranks",
    "opt_in": "markers whose tests run only when enabled: MARKER[: when VARIABLE set NAME=VALUE]",
    "mpi_pool_sizes": "the sizes of mpi_pool_executor (default: 2 4 8)",
    "ray_cpus": "the CPUs of ray_cluster, for a test that declares none (default: 2)",
    "ray_scope": "how long a ray_cluster lasts: function (default), class, module or session",
    "orchestrator_keywords": "constructors that are told the orchestrator: MODULE.CLASS:KEYWORD",
    "hygiene_parts": "what --muster-hygiene does (default: every part but deterministic)",
    "unset_env": "variables that --muster-hygiene hides (default: RUN_NAME COMPOSER_RUN_NAME)",
    "log_levels": "levels that --muster-hygiene sets: LOGGER=LEVEL",
    "leak_ignore": "regular expressions for what --muster-leaks lets pass",
    "leak_grace": "seconds that --muster-leaks waits for threads and processes (default: 0.5)",
}
_INI_DEFAULTS = {"unset_env": ["RUN_NAME COMPOSER_RUN_NAME"]}
# Any of these makes a run load the selection plugin.
SELECTION = ("waives", "waives-check", "list", "prefix", "shard", "opt_in", "enable")
ORCHESTRATION = ("mpi_pool_sizes", "ray_cpus", "orchestrator_keywords")
_RUNS_NO_TEST = (
    "collectonly", "help", "version", "markers", "showfixtures", "show_fixtures_per_test",
    "setuponly", "setupplan", "cacheshow",
)  # fmt: skip


def _flag(name: str) -> str:
    return f"--muster-{name}".rstrip("-")


def _key(name: str) -> str:
    return _flag(name)[2:].replace("-", "_")


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("muster", "parallel, supervised runs (pytest-muster)")
    for name, text in _SWITCHES.items():
        group.addoption(_flag(name), action="store_true", help=text)
        parser.addini(_key(name), text, type="bool", default=False)
    group.addoption(_flag("watched"), action="store_true", help=argparse.SUPPRESS)
    for name, (metavar, text) in _SINGLE.items():
        group.addoption(_flag(name), metavar=metavar, help=text)
        parser.addini(_key(name), text, default="")
    for name, (metavar, text) in _REPEATED.items():
        group.addoption(_flag(name), metavar=metavar, action="append", help=f"{text} (repeatable)")
        parser.addini(_key(name), text, type="linelist")
    for name, text in _INI_ONLY.items():
        parser.addini(_key(name), text, type="linelist", default=_INI_DEFAULTS.get(name, []))


def on_command_line(config: pytest.Config, name: str) -> object:
    # `config.option` is filled only after conftest files load, and some settings are due before.
    key = _key(name)
    return getattr(config.option, key, None) or getattr(config.known_args_namespace, key, None)


def from_ini(config: pytest.Config, name: str) -> object:
    try:
        return config.getini(_key(name))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{_key(name)}: {error}") from None


def is_set(config: pytest.Config, name: str = "") -> bool:
    return bool(on_command_line(config, name) or from_ini(config, name))


def export_open_ports(config: pytest.Config) -> None:
    """Ranks start their launcher before they have read any option, so a variable tells them."""
    if is_set(config, "open-ports") and os.environ.get(_OPEN_PORTS) != "1":
        patch = pytest.MonkeyPatch()
        patch.setenv(_OPEN_PORTS, "1")
        config.add_cleanup(patch.undo)


def wants_controller(config: pytest.Config) -> bool:
    """Whether `--muster` is given, or an option that means nothing without it."""
    implying = "", "resume", "html", "ray", "debug"
    return affected(config) != "off" or any(is_set(config, name) for name in implying)


def affected(config: pytest.Config) -> str:
    default = "first" if is_watched(config) else "off"
    return read(config, "affected", one_of("off", "first", "only"), default)


def is_watched(config: pytest.Config) -> bool:
    """Whether `muster watch` has started this run."""
    return bool(on_command_line(config, "watched"))


def runs_tests(given: object) -> bool:
    """Whether pytest's parsed options let tests run."""
    return not any(getattr(given, name, None) for name in _RUNS_NO_TEST)


def read_all(config: pytest.Config, name: str, parse: Callable[[str], T]) -> list[T]:
    """Parse each value of an option, or else of its ini key.

    `parse` raises a ValueError that says what it accepts, such as "expected a number".
    """
    given = on_command_line(config, name)
    source = _flag(name) if given else _key(name)
    found = given or from_ini(config, name)
    values = []
    for text in found if isinstance(found, list) else [found] if found != "" else []:
        try:
            values.append(parse(str(text).strip()))
        except ValueError as error:
            may_hold_password = name in ("history", "ray-env") or "://" in str(text)
            shown = "..." if may_hold_password else text
            raise pytest.UsageError(f"{source}={shown}: {error}") from None
    return values


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"expected {', '.join(choices[:-1])} or {choices[-1]}")
        return text

    return parse


def read(config: pytest.Config, name: str, parse: Callable[[str], T], default: T) -> T:
    return next(iter(read_all(config, name, parse)), default)

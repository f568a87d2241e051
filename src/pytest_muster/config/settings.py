"""The options of a run, parsed and checked."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from pytest_muster import options
from pytest_muster.compat import xdist
from pytest_muster.compat.timeouts import parse_seconds
from pytest_muster.frameworks.threads import LEASED_CPUS
from pytest_muster.history import location
from pytest_muster.machine import limits
from pytest_muster.options import one_of
from pytest_muster.sharing.place import Place, parse_place
from pytest_muster.util.sizes import parse_size

MOST_WORKERS = 1024
# A worker sets these and LEASED_CPUS, so that a run which its tests start stays in its lease.
LEASED_MEMORY, LEASED_GPUS = "MUSTER_MEMORY", "MUSTER_GPUS"
_STEPWISE = ("stepwise", "stepwise_skip", "stepwise_reset")
_XDIST_GROUPS = {"loadscope": "class", "loadfile": "file"}


@dataclass(frozen=True)
class ClusterSettings:
    address: str
    is_shared: bool  # Every node sees the working tree, at the same path.
    wait: float
    most_slots: int | None  # on each node
    sent_variables: tuple[str, ...] = ()  # These go to the nodes even if they are secrets.


@dataclass(frozen=True)
class Settings:
    cores: int
    slots: int
    in_order: bool  # --stepwise takes every test before the first failure to have passed.
    timeout: float | None
    start: str
    preload: tuple[str, ...] | None  # None for auto
    warm_children: str
    isolate: str
    group: str
    retries: int
    flaky_fails: bool
    memory: int | None
    sees_all_gpus: bool
    unmet_fails: bool
    unmet_skips: bool  # The user has asked for that, so it holds even beside an unusable GPU.
    history: location.Location | None
    resume: bool
    cluster: ClusterSettings | None
    share: Place | None
    share_wait: float
    debug: Path | None  # the file for the trace

    @property
    def mode(self) -> str:
        """How workers start."""
        return "preload" if self.start == "auto" else self.start

    @property
    def threads(self) -> int:
        """Returns the threads of a test that does not declare its `cpus`."""
        return 1 if self.cluster else max(1, self.cores // self.slots)

    @classmethod
    def read(cls, config: pytest.Config) -> Settings:
        leased = os.environ.get(LEASED_CPUS, "")
        cores = min(limits.cores(), int(leased) if leased.isdigit() else MOST_WORKERS)
        count, dist = xdist.distribution(config)
        # What is typed wins over what is configured, whichever plugin's option it is.
        slots = options.read(config, "workers", _parse_workers, None)
        if isinstance(count, int) and count > 0 and not options.on_command_line(config, "workers"):
            slots = count

        stepwise = any(getattr(config.known_args_namespace, name, False) for name in _STEPWISE)

        def choice(name: str, *choices: str, default: str = "") -> str:
            return options.read(config, name, one_of(*choices), default or choices[0])

        start, cluster = choice("start", "auto", "fork", "preload", "spawn"), None
        if address := options.read(config, "ray", _parse_address, None):
            if start == "fork":
                raise pytest.UsageError(
                    "--muster-start=fork cannot reach another machine: use preload or spawn"
                )
            is_shared = choice("ray-tree", "shipped", "shared") == "shared"
            wait = options.read(config, "ray-wait", _parse_wait, 60.0)
            sent = tuple(options.read_all(config, "ray-env", _parse_variable))
            cluster = ClusterSettings(address, is_shared, wait, slots, sent)

        share = _share_place(config)
        return cls(
            cores=cores,
            slots=1 if stepwise else slots or cores,
            in_order=stepwise,
            timeout=options.read(config, "timeout", parse_seconds, None),
            start=start,
            preload=options.read(config, "preload", _parse_modules, None),
            warm_children=choice("warm-children", "multiprocessing", "all", "off"),
            isolate=choice("isolate", "none", "file", "test"),
            group=choice("group", "test", "class", "file", default=_XDIST_GROUPS.get(dist, "")),
            retries=options.read(config, "retries", _parse_retries, 0),
            flaky_fails=choice("flaky", "pass", "fail") == "fail",
            memory=options.read(config, "memory", _parse_budget, None),
            sees_all_gpus=choice("gpus", "all", "one") == "all",
            unmet_fails=choice("unmet", "skip", "fail") == "fail",
            unmet_skips=choice("unmet", "skip", "fail", default="fail") == "skip",
            history=history_location(config),
            resume=options.is_set(config, "resume"),
            cluster=cluster,
            # A run inside a test has that test's lease, and must not wait for its own parent.
            share=None if cluster or leased else share,
            share_wait=options.read(config, "share-wait", _parse_wait, 300.0),
            debug=_debug_file(config),
        )


def history_location(config: pytest.Config) -> location.Location | None:
    default = config.rootpath / location.DEFAULT
    if not options.is_set(config, "history"):
        return default
    given = options.read(config, "history", location.parse_location, None)
    if isinstance(given, location.Server):
        return replace(given, fallback=default)
    return given and _base_folder(config, "history") / given


def _share_place(config: pytest.Config) -> Place | None:
    base = _base_folder(config, "share")
    given = options.read_all(config, "share", lambda text: parse_place(text, base))
    return given[0] if given else Place.of_user()


def _debug_file(config: pytest.Config) -> Path | None:
    given = options.read(config, "debug", lambda text: Path(os.path.expanduser(text)), None)
    return given and _base_folder(config, "debug") / given


def _base_folder(config: pytest.Config, option: str) -> Path:
    is_typed = options.on_command_line(config, option)
    return config.invocation_params.dir if is_typed else config.rootpath


def _parse_workers(text: str) -> int | None:
    if text == "auto":
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= MOST_WORKERS):
        raise ValueError(f"expected a whole number from 1 to {MOST_WORKERS}, or auto")
    return int(text)


def _parse_address(text: str) -> str:
    if text.startswith("ray://"):
        raise ValueError("Ray Client cannot be used: run on a node, or through `ray job submit`")
    found = re.fullmatch(r"auto|local|(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", text)
    if not found or int(found[1] or 0) > 65535:
        raise ValueError("expected HOST:PORT, auto or local")
    return text


def _parse_variable(text: str) -> str:
    if not re.fullmatch(r"[^=\s,]+", text):
        raise ValueError("expected the name of one variable, without a value")
    return text


def _parse_wait(text: str) -> float:
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        raise ValueError("expected a number of seconds")
    return float(text)


def _parse_retries(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 4):
        raise ValueError("expected a whole number from 0 to 999")
    return int(text)


def _parse_budget(text: str) -> int:
    if (size := parse_size(text)) < 1 << 20:
        raise ValueError("expected a size of 1MiB or more, with its unit, such as 8GiB")
    return size


def _parse_modules(text: str) -> tuple[str, ...] | None:
    if text in ("auto", "off"):
        return None if text == "auto" else ()
    names = tuple(text.replace(",", " ").split())
    if not names or not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError("expected auto, off, or module names with commas between them")
    return names

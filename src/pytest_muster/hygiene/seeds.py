"""Seeds the global random generators, and tells how to repeat a failure."""

from __future__ import annotations

import contextlib
import os
import random
import shlex
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_muster import keys, options
from pytest_muster.config.ids import prefix
from pytest_muster.hygiene.observers import Observer, Span, loaded, loaded_torch

_SEEDS = 2**32  # NumPy takes no larger seed.


def _parse(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 11 and int(text) < _SEEDS):
        raise ValueError(f"expected a whole number from 0 to {_SEEDS - 1}")
    return int(text)


def base_seed(config: pytest.Config) -> int:
    return options.read(config, "seed", _parse, 0)


def _numpy() -> Any:
    return loaded("numpy.random", having="seed")


class Seeder(Observer):
    """Owns the base seed, and seeds the generators before each test and each wider fixture."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._base = base_seed(config)
        self._seed: int | None = None  # the seed of the running test or fixture
        self._queued: object = None

    def test(self, item: pytest.Item) -> Span:
        return self._seeded(self._base)

    def fixture(self, definition: pytest.FixtureDef[Any]) -> Span:
        if self._seed is not None:
            return contextlib.nullcontext()
        # Each fixture gets its own seed, or fixtures and tests would all draw the same numbers.
        return self._seeded(self._base + zlib.crc32(definition.argname.encode()))

    @contextlib.contextmanager
    def _seeded(self, base: int) -> Iterator[None]:
        stash = self._config.stash
        seed = (base + (stash[keys.RANK_INFO].rank if keys.RANK_INFO in stash else 0)) % _SEEDS
        random.seed(seed)
        self._seed_frameworks(seed, _numpy(), loaded_torch())
        self._config.hook.pytest_muster_seed(seed=seed)
        self._seed = seed
        try:
            yield
        finally:
            self._seed = None

    @contextlib.contextmanager
    def first_import(self) -> Iterator[None]:
        had_numpy, had_torch = _numpy(), loaded_torch()
        yield
        if self._seed is not None:
            numpy, torch = not had_numpy and _numpy(), not had_torch and loaded_torch()
            self._seed_frameworks(self._seed, numpy, torch)

    def _seed_frameworks(self, seed: int, numpy: Any, torch: Any) -> None:
        if numpy:
            numpy.seed(seed)
        if not torch:
            return
        # `manual_seed` formats a stack trace for each kind of device that has not started, which
        # takes longer than a quick test. The seeds that it queued last time are usually still
        # right.
        if _has_started_a_device(torch) or self._queued != (seed, _queued_seeds(torch)):
            torch.manual_seed(seed)
            self._queued = seed, _queued_seeds(torch)
        else:
            torch.default_generator.manual_seed(seed)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # The controller adds the hint, because a worker may crash before it reports.
        config = self._config
        if not report.failed or hasattr(config, "workerinput"):
            return
        file, separator, names = report.nodeid.removeprefix(f"{prefix(config)}/").partition("::")
        test = os.path.relpath(config.rootpath / file, config.invocation_params.dir)
        test += separator + names
        hygiene = ["--muster-hygiene"] if options.on_command_line(config, "hygiene") else []
        command = shlex.join(["pytest", test, *hygiene, f"--muster-seed={self._base}"])
        section = f"seed {self._base}", f"to reproduce: {command}"
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section(*section)
        else:
            report.sections.append(section)


def _has_started_a_device(torch: Any) -> bool:
    """Apple's devices and those of extensions cannot be asked, so they count as started."""
    extension = getattr(torch._C, "_get_privateuse1_backend_name", str)()
    return (
        sys.platform == "darwin"
        or extension in vars(torch)
        or any(getattr(kind, "_initialized", False) for kind in _device_kinds(torch))
    )


def _queued_seeds(torch: Any) -> list[object]:
    trackers = (getattr(kind, "_lazy_seed_tracker", None) for kind in _device_kinds(torch))
    return [call for tracker in trackers if tracker for call in tracker.get_calls()]


def _device_kinds(torch: Any) -> list[Any]:
    return [vars(torch).get(name) for name in ("cuda", "xpu", "mtia")]

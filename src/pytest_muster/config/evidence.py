"""Picks the options that can change a verdict, for the evidence that a run stores."""

from __future__ import annotations

import os
import re
from enum import Enum
from pathlib import PurePath
from typing import Any

import pytest

from pytest_muster import options
from pytest_muster.config.settings import Settings
from pytest_muster.history import evidence

CASES_FILE = pytest.StashKey[str]()

# Every other option counts, the suite's own included. These choose tests, which are compared
# anyway, or say where and how results are shown, or how many tests run at once.
_NEUTRAL = re.compile(
    r"file_or_dir|keyword|markexpr|deselect|ignore(_glob)?|maxfail|continue_on_collection_errors"
    r"|lf|failedfirst|newfirst|cacheclear|verbose|quiet|no_header|no_summary|reportchars|tbstyle"
    r"|showlocals|showcapture|fulltrace|color|code_highlight|disable_warnings|durations(_min)?"
    r"|xmlpath|junitprefix|log_file|basetemp|rootdir|cov_report|htmlpath|numprocesses|tx|dist"
    r"|maxprocesses|testrunuid|randomly_seed|random_order_seed|muster(_(resume|workers|history"
    r"|html|debug|prefix|shard|durations|waives|list|enable|ray|ray_wait|retries|timeout|affected"
    r"|watched|share|share_wait))?"
)


def evidence_of(config: pytest.Config, settings: Settings) -> dict[str, Any]:
    if settings.history is None:
        return {}
    lists = [file for name in ("waives", "list") for file in options.read_all(config, name, str)]
    lists += [config.stash.get(CASES_FILE, ""), *options.read_all(config, "debug", str)]
    folders = config.invocation_params.dir, config.rootpath
    ignored = {os.path.realpath(folder / file) for file in lists for folder in folders}
    return evidence.gather(config.rootpath, options_that_count(config, settings), ignored)


def options_that_count(config: pytest.Config, settings: Settings) -> dict[str, object]:
    chosen = {
        name: _plain(value)
        for name, value in vars(config.option).items()
        if value is not None and not _NEUTRAL.fullmatch(name)
    }
    words = [*map(str, config.invocation_params.args), *os.getenv("PYTEST_ADDOPTS", "").split()]
    # Plugins that shuffle tests draw a seed for each run, so only one that was typed counts.
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if re.match("--random(ly|-order)-seed", word):
            chosen["typed seed"] = word.partition("=")[2] or following
    chosen["limits"] = [settings.retries, settings.timeout]
    return chosen


def _plain(value: object) -> object:
    """Return a value whose text is the same in every process."""
    if isinstance(value, dict):
        return sorted(ascii((_plain(key), _plain(each))) for key, each in value.items())
    if isinstance(value, set | frozenset):
        return sorted(ascii(_plain(each)) for each in value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, str | int | float | PurePath | Enum):
        return value
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))

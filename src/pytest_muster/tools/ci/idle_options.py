"""Refuses the options with which pytest runs no test and still exits with 0."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import pytest

_FLAGS = {
    "collectonly": ("--collect-only", "--collectonly", "--co"),
    "setupplan": ("--setup-plan", "--setupplan"),
    "setuponly": ("--setup-only", "--setuponly"),
    "showfixtures": ("--fixtures", "--funcargs"),
    "show_fixtures_per_test": ("--fixtures-per-test",),
    "markers": ("--markers",),
    "cacheshow": ("--cache-show",),
    "help": ("--help", "-h"),
    "version": ("--version", "-V", "-VV"),
}


def refuse_idle(words: Sequence[str] = (), parsed: argparse.Namespace | None = None) -> None:
    typed = {word.partition("=")[0] for word in words}
    for name, flags in _FLAGS.items():
        if getattr(parsed, name, None) or typed.intersection(flags):
            raise pytest.UsageError(
                f"{flags[0]} runs no test, so a job cannot have it; use it with pytest itself"
            )

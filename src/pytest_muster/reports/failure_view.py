"""Shows a failure in pytest's summary: what, where and how to rerun it, and then the evidence.

It draws from a copy of the report, so JUnit, the history and other plugins keep the whole.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pytest

from pytest_muster.compat import pytest_internals
from pytest_muster.reports.failure_repr import FailureRepr, Section, write_account
from pytest_muster.reports.rerun import RerunCommands
from pytest_muster.util.text import counted, one_line

_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)
_CHILD = re.compile(r"^--- (child process \d+) ---\n((?:(?!--- ).*\n?)*)", re.MULTILINE)
_OTHER_RANKS_OUTPUT = re.compile(r"Captured .* \(rank \d+\)")
_TEARDOWN = "Then, in teardown"
_LONGEST_GIST = 200


class FailureView:
    """Owns the way in which one run's failures are laid out."""

    def __init__(self, session: pytest.Session, *, is_standalone: bool) -> None:
        self._config = config = session.config
        self._here = config.invocation_params.dir
        self._items = {item.nodeid: item for item in session.items}
        self._commands = RerunCommands(config, is_standalone=is_standalone)

    def show(self, report: pytest.TestReport, write: Callable[[pytest.TestReport], None]) -> None:
        """`write` is pytest's way to show a report with its captured output."""
        tw = self._config.get_terminal_writer()
        headlines, sections, inner = [], list[Section](), report.longrepr
        while isinstance(inner, FailureRepr):
            headlines.append(inner.headline)
            sections, inner = inner.sections + sections, inner.inner
        is_plain_text = not hasattr(inner, "reprcrash")  # Its first line may be anything.
        cause = "" if is_plain_text else pytest_internals.first_line_of_failure(report)
        if not headlines and cause:
            headlines = [cause[:_LONGEST_GIST]]
        elif len(headlines) == 1 and cause:
            headlines = [cause[: len(headlines[0]) + _LONGEST_GIST]]
        if self._config.option.tbstyle != "line":  # pytest then ends with a line of its own.
            for headline in headlines:
                tw.line(headline, red=True, bold=True)
            for line in self._whereabouts(report, inner, sections):
                tw.line(one_line(line))

        shown, asides = copy.copy(report), list[Section]()
        vars(shown).pop("node", None)  # pytest would write the worker's platform.
        if self._config.get_verbosity() <= 0:
            asides = [each for each in sections if each.is_aside]
            sections = [each for each in sections if not each.is_aside]
            shown.sections = [each for each in report.sections if not _is_aside(each[0])]
            wanted = self._config.option.showcapture
            asides += [
                Section(title, text)
                for title, text in report.sections
                if _is_aside(title) and (wanted == "all" or (wanted != "no" and wanted in title))
            ]
        write_account(tw, inner, sections)
        shown.longrepr = None
        write(shown)
        if asides:
            tw.sep("-", "in brief; -v shows all")
        # The teardown is that of the rank shown above, so it must not follow another rank's line.
        asides.sort(key=lambda each: each.title != _TEARDOWN)
        for aside in asides:
            tw.line(one_line(f"{aside.title}: {self._gist(aside)[:_LONGEST_GIST]}"))

    def _whereabouts(
        self, report: pytest.TestReport, inner: Any, sections: list[Section]
    ) -> Iterable[str]:
        stacks = "\n".join(each.text for each in sections if not each.is_aside)
        frames = [*pytest_internals.frames_of_failure(inner), *_FRAME.findall(stacks)]
        item = self._items.get(report.nodeid)
        if item and not frames and report.location[1] is not None:
            frames = [(str(item.path), report.location[1] + 1)]
        if frames:
            yield f"at {self._place(frames)}"
        for child, text in _CHILD.findall(report.capstderr):
            if frames := _FRAME.findall(text):
                yield f"{child} was at {self._place(frames)}"
        if item:
            yield f"rerun: {self._commands.for_test(item)}"

    def _place(self, frames: list[tuple[str, Any]]) -> str:
        """Returns the innermost frame in the project, or else the innermost of all."""
        for file, line in frames:
            path = Path(os.path.normpath(self._here / file))
            is_ours = path.is_relative_to(self._config.rootpath) and os.path.isfile(path)
            if is_ours and "site-packages" not in path.parts:
                return f"{os.path.relpath(path, self._here)}:{line}"
        return "{}:{}".format(*frames[0])

    def _gist(self, aside: Section) -> str:
        if aside.gist:
            return aside.gist.removeprefix(f"{self._here}{os.sep}")
        if aside.title.startswith("stacks") and (frames := _FRAME.findall(aside.text)):
            return f"at {self._place(frames)}"
        *earlier, last = aside.text.strip().splitlines() or [""]
        if errors := re.findall(r"^E +(.*)", aside.text, re.MULTILINE):
            return str(errors[0])
        return f"[{counted(len(earlier), 'line')}, then] {last}" if earlier else last


def _is_aside(title: str) -> bool:
    return title == _TEARDOWN or bool(_OTHER_RANKS_OUTPUT.fullmatch(title))

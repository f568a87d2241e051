"""In a job of several cases, each has a page of its own, and the named file lists them."""

from __future__ import annotations

import contextlib
import hashlib
import re
from html import escape
from pathlib import Path
from urllib.parse import quote

from pytest_muster.reports.page.document import write_document
from pytest_muster.util.text import one_line


class CaseList:
    def __init__(self, path: Path, job: str, case: str) -> None:
        self._path = path
        self._heading = f'<main id="{escape(job)}"><h1>Cases</h1><section><ul class="cases">'
        self._case = one_line(case)
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", self._case)[:100].strip("-")
        digest = hashlib.sha256(self._case.encode()).hexdigest()[:16]
        self.page = path.with_name(f"{path.stem}-cases") / f"{readable}-{digest}.html"

    def enter(self, result: str, *, is_ok: bool) -> None:
        """Cases run one after another, each in a new process, so the list is its own memory."""
        entries = {}
        with contextlib.suppress(OSError):
            text = self._path.read_text("utf-8", "replace") if self._path.is_file() else ""
            listed = text.partition(self._heading)[2]
            entries = {found[1]: found[0] for found in re.finditer('<li><a href="(.*?)".*', listed)}
        link = quote(f"{self.page.parent.name}/{self.page.name}", errors="surrogateescape")
        entries[link] = (
            f'<li><a href="{link}">{escape(self._case)}</a>'
            f' <span class="badge {"passed" if is_ok else "failed"}">{escape(result)}</span></li>'
        )
        lines = [self._heading, *entries.values(), "</ul></section></main>"]
        write_document(self._path, "\n".join(lines))

"""Writes the HTML files. What users wrote is passed as JSON or escaped, and shown only as text."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from html import escape
from importlib import resources
from pathlib import Path
from string import Template
from urllib.parse import quote

from pytest_muster.history.records import Metric, Run
from pytest_muster.reports.page.content import content_of
from pytest_muster.util.files import atomic_write
from pytest_muster.util.outputs import PAGE, write_output
from pytest_muster.util.text import one_line

_SCRIPTS = (
    "format", "model", "address", "search", "attempts", "dialog", "summary", "timeline", "lists",
    "table", "trends", "theme", "main",
)  # fmt: skip


def write_page(run: Run, metrics: Sequence[Metric], path: Path) -> None:
    data = json.dumps(content_of(run, metrics), ensure_ascii=False, separators=(",", ":"))
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    # With no "<" in it, the data can neither end its element nor open a comment.
    body = Template(_asset("report.html")).substitute(
        data=data.replace("<", r"\u003c"), script=script
    )
    write_document(path, body, script)


def write_document(path: Path, body: str, script: str = "") -> None:
    """The document's policy lets the browser run only `script`, and load nothing."""
    style = _asset("style.css")
    text = Template(_asset("frame.html")).substitute(
        style=style, style_digest=_digest(style), script_digest=_digest(script), body=body
    )
    with write_output(path, PAGE) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


class CaseList:
    """Owns the page that lists a job's cases, each of which has a page of its own.

    Cases run one after another in new processes, so a JSON file carries the list between them.
    """

    def __init__(self, path: Path, job: str, case: str) -> None:
        self._path, self._job, self._case = path, job, one_line(case)
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", self._case)[:100].strip("-")
        digest = hashlib.sha256(self._case.encode()).hexdigest()[:16]
        self.page = path.with_name(f"{path.stem}-cases") / f"{readable}-{digest}.html"
        self._state = self.page.with_name(".cases.json")

    def set_result(self, result: str, *, is_ok: bool) -> None:
        link = quote(f"{self.page.parent.name}/{self.page.name}", errors="surrogateescape")
        cases = self._earlier() | {link: (self._case, result, "passed" if is_ok else "failed")}
        with atomic_write(self._state) as file:
            file.write(json.dumps({self._job: cases}).encode())
        items = "".join(
            f'<li><a href="{escape(link)}">{escape(case)}</a>'
            f' <span class="badge {escape(status)}">{escape(text)}</span></li>\n'
            for link, (case, text, status) in cases.items()
        )
        body = f'<main><h1>Cases</h1><section><ul class="cases">\n{items}</ul></section></main>'
        write_document(self._path, body)

    def _earlier(self) -> dict[str, tuple[str, str, str]]:
        """The list starts empty if the file is missing, damaged or left by another job."""
        try:
            cases = json.loads(self._state.read_bytes())[self._job]
            return {link: (str(a), str(b), str(c)) for link, (a, b, c) in cases.items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return {}


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

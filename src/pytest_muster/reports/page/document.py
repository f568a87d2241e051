"""Puts the page together. All that users wrote travels as JSON, and is only ever shown as text."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from pytest_muster.history.records import Metric, Run
from pytest_muster.reports.page.content import content_of
from pytest_muster.util.files import atomic_write

_SCRIPTS = ("format", "model", "attempts", "summary", "timeline", "lists", "trends", "main")


def write_page(run: Run, metrics: Sequence[Metric], path: Path) -> None:
    data = json.dumps(content_of(run, metrics), ensure_ascii=False, separators=(",", ":"))
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    # With no "<" in it, the data can neither end its element nor open a comment.
    body = Template(_asset("report.html")).substitute(
        data=data.replace("<", r"\u003c"), script=script
    )
    write_document(path, body, script)


def write_document(path: Path, body: str, script: str = "") -> None:
    """Its policy lets the browser run only `script`, and load nothing."""
    style = _asset("style.css")
    text = Template(_asset("frame.html")).substitute(
        style=style, style_digest=_digest(style), script_digest=_digest(script), body=body
    )
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

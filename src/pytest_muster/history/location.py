"""Finds where the history is kept, and hides the passwords in text that is stored or shown."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pytest_muster.util.text import file_of

DEFAULT = Path(".muster/history.sqlite3")

# This is stricter than libpq. If a password has a bare @ or /, libpq takes the rest of it for
# a host's name, looks that up, and repeats it in its error.
_HOST = r"(?:\[[^]@/]*\]|[^@/?:,\[]*)(?::\d*)?"
_POSTGRESQL = re.compile(
    rf"postgres(?:ql)?://(?:[^@/]*@)?(?P<place>{_HOST}(?:,{_HOST})*(?:/[^@?&=]*)?)(?:\?.*)?"
)

_SECRET_NAME = (
    r"[\w.-]*(?:passw(?:or)?d|passphrase|secret|token|(?:api|access|secret|private)[-_]?key)"
)


@dataclass(frozen=True)
class Server:
    """A PostgreSQL database. As text it is its `name`, which has neither user nor password."""

    url: str = field(repr=False)
    name: str
    fallback: Path = DEFAULT  # Records go here if the server fails.

    def __str__(self) -> str:
        return self.name


Location = Path | Server


def parse_location(text: str) -> Location | None:
    """Return the file or server, or None for "off". An error never repeats `text`."""
    text = text.strip()
    if not text:
        raise ValueError("expected the path of an SQLite file, a postgresql:// URL, or off")
    if re.match("postgres(ql)?://", text):
        return _parse_server(text)
    if re.search(r"://|^\W*postgres(ql)?:|\b(dbname|host|password)\s*=", text, re.IGNORECASE):
        raise ValueError("a database must be given as postgresql://USER@HOST:PORT/NAME")
    if text.lower() == "off":
        return None
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError("there is no such home folder") from None


def _parse_server(url: str) -> Server:
    parts = _POSTGRESQL.fullmatch(url)
    # If no / precedes the query, libpq takes an @ in it for the end of the user's part.
    if not parts or re.match(r"[^/]*//[^/]*\?\w+=[^/]*@", url):
        raise ValueError(
            "expected postgresql://USER:PASSWORD@HOST:PORT/NAME;"
            " in a user or password, write @ as %40 and / as %2F"
        )
    return Server(url, f"postgresql://{parts['place']}")


def files_of(location: Location) -> list[Path]:
    return [location] if isinstance(location, Path) else []


def find_default(start: Path) -> Path | None:
    """Find the default file of the project that holds the folder `start`."""
    candidates = (folder / DEFAULT for folder in (start, *start.parents))
    return next((path for path in candidates if path.parent.is_dir()), None)


def make_folder_for(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    ignore = path.parent / ".gitignore"
    if path.parent.name == DEFAULT.parent.name and not ignore.exists():
        ignore.write_text("# Written by pytest-muster.\n*\n", encoding="utf-8")


def is_secret_name(name: str) -> bool:
    """These names are secret everywhere. A caller that can afford mistakes adds its own."""
    return bool(re.search(f"(?i){_SECRET_NAME}(?![a-z])", name))


def without_passwords(text: str) -> str:
    """Hide the credentials in `text`, such as one argument of a command."""
    text = re.sub(rf"""(?is)^(['"]?--{_SECRET_NAME}=).*""", r"\1***", text)
    # The rest of a query is hidden first, because a password there may hold a bare @ or &.
    text = re.sub(r"(?is)([?&][\w-]*(?:password|secret|key|token|signature)=).*", r"\1***", text)
    return re.sub(r"(?s)(?<=://).*@", "***@", text)


def arguments_to_repeat(arguments: Iterable[object]) -> list[str]:
    """Hide only what is named like a secret, for a command that is shown and never stored."""
    shown, previous = [], ""
    for argument in map(str, arguments):
        # A flag such as --use-token has no value, so an option or a test's path follows it.
        is_value = not (argument.startswith("-") or os.path.exists(file_of(argument)))
        if is_value and re.fullmatch(f"(?i)--{_SECRET_NAME}", previous):
            shown.append("***")
        else:
            setting = rf"(?is)^((?:--[\w-]+=)?{_SECRET_NAME}=).*"
            shown.append(without_passwords(re.sub(setting, r"\1***", argument)))
        previous = argument
    return shown

"""The pinned durations that balance shards."""

from __future__ import annotations

from pathlib import Path

from pytest_muster.util.files import MIB, FileError, key_lines, parse_json_object, read_text

VERSION = 1
MAX_BYTES = 128 * MIB
MAX_SECONDS = 10**9


def read_durations(file: Path) -> dict[str, float]:
    """Seconds by test id, from `muster history export` or pytest-split. Raises FileError."""
    text = read_text(file, MAX_BYTES)
    durations = document = parse_json_object(file, text)

    def error(key: str, cause: str) -> FileError:
        return FileError(file, key_lines(text).get(key), cause)

    if "version" in document or "durations" in document:
        version = document.get("version")
        if isinstance(version, int) and version > VERSION:
            cause = f"has version {version}, but this pytest-muster reads {VERSION}; upgrade it"
            raise error("version", cause)
        if version != VERSION:
            raise error("version", f'expected "version": {VERSION}')
        if not isinstance(document.get("durations"), dict):
            raise error("durations", 'expected "durations", an object of test ids and seconds')
        durations = document["durations"]
    for test, seconds in durations.items():
        if type(seconds) not in (int, float) or not 0 <= seconds <= MAX_SECONDS:
            raise error(test, f"expected a number of seconds from 0 to {MAX_SECONDS:,} for {test}")
    return durations

"""One attempt's part of a log file. Files are appended to, so that no launch erases another's."""

from __future__ import annotations

from pathlib import Path

from pytest_muster.tools.launch.request import LaunchError

_TAIL_BYTES = 16 * 1024
_TAIL_LINES = 60


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
        except OSError as error:
            raise LaunchError(f"cannot write {path}: {error.strerror}") from None
        self._end: int | None = None
        self._start = self._followed = self.size()

    def size(self) -> int:
        try:
            return self.path.stat().st_size if self._end is None else self._end
        except OSError:  # the script may have cleared the folder
            return 0

    def close(self) -> None:
        self._end = self.size()

    def news(self) -> bytes:
        """What was added since the last call, or the start of it if that is much."""
        data = self._read(self._followed, min(self.size(), self._followed + 2**22))
        self._followed += len(data)
        return data

    def text(self) -> str:
        return self._read(self._start, self.size()).decode(errors="replace")

    def since(self, size: int) -> str:
        """The end of what was added after it had that size."""
        end = self.size()
        return self._read(max(size, end - _TAIL_BYTES), end).decode(errors="replace")

    def last_lines(self, count: int = _TAIL_LINES) -> str:
        end = self.size()
        start = max(self._start, end - _TAIL_BYTES)
        lines = self._read(start, end).decode(errors="replace").splitlines()
        return "\n".join(["[...]"] * (start > self._start or len(lines) > count) + lines[-count:])

    def _read(self, start: int, end: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                return file.read(max(0, end - start))
        except OSError:
            return b""

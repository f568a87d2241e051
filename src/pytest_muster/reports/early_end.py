"""Records a run that failed before its first test, or `muster report` would show the one before."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from pytest_muster import keys
from pytest_muster.config.settings import Settings


class EarlyEnd:
    """This plugin acts as pytest cleans up, which it also does when no session has started."""

    def __init__(
        self, config: pytest.Config, settings: Settings, is_due: Callable[[], bool]
    ) -> None:
        """`is_due` says that the tests have not begun, and that the command will not start over."""
        self._config, self._settings, self._is_due = config, settings, is_due
        self._session: pytest.Session | None = None
        self._pid = os.getpid()
        self._handled = sys.exc_info()[1]  # Whoever called pytest may be handling one.
        config.add_cleanup(self._record)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def _exit_code(self) -> int:
        if self._session:
            return int(self._session.exitstatus)
        return 0 if sys.exc_info()[1] is self._handled else pytest.ExitCode.USAGE_ERROR.value

    def _record(self) -> None:
        config, place, code = self._config, self._settings.history, self._exit_code()
        if os.getpid() != self._pid or not code or not self._is_due():
            return
        is_first = isinstance(place, Path) and not os.path.exists(place)
        # A run that was refused its resumption is still the one to report.
        if code == pytest.ExitCode.USAGE_ERROR and (is_first or self._settings.resume):
            return
        history = config.stash[keys.HISTORY]
        history.begin_run(
            [], root=config.rootpath, arguments=config.invocation_params.args, prefix="",
            start_mode="", slots=self._settings.slots, gpus={},
            properties=config.stash.get(keys.SUITE_PROPERTIES, {}),
        )  # fmt: skip
        history.end_run(code, finished=True)

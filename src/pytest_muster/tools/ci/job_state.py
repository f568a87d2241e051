"""Remembers which job is under way, so that resuming takes its cases' runs and no older ones."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from pytest_muster import options
from pytest_muster.config.ids import prefix
from pytest_muster.config.settings import Settings
from pytest_muster.history.origin import git_commit
from pytest_muster.history.recorder import History
from pytest_muster.history.resume import NEEDS_HISTORY, what_changed


class JobState:
    """Owns the history's record of the job that is under way."""

    def __init__(
        self, config: pytest.Config, file: Path, cases: Sequence[str], say: Callable[[str], None]
    ) -> None:
        """Raises UsageError if the job is to be resumed, and cannot be."""
        settings, root = Settings.read(config), config.rootpath
        if settings.resume and settings.history is None:
            raise pytest.UsageError(NEEDS_HISTORY)
        self._history = History(settings.history, say)
        shard = options.read(config, "shard", str, "")
        self._key = json.dumps(["job", os.path.relpath(file, root), prefix(config), shard])
        earlier = self._history.recall(self._key) if settings.resume else None
        if earlier and (
            change := what_changed(
                "the job began", earlier["commit"], earlier["cases"], cases, root
            )
        ):
            raise pytest.UsageError(f"--muster-resume: {change}")
        self.uid: str = earlier["uid"] if earlier else os.urandom(16).hex()
        job = {"uid": self.uid, "commit": git_commit(root), "cases": list(cases)}
        self._history.remember(self._key, job)

    def finish(self) -> None:
        self._history.remember(self._key, None)

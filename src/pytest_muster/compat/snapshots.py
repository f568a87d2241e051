"""syrupy, which deletes each snapshot that it believes no test has used."""

from __future__ import annotations

import sys
from typing import Any

import pytest


def is_active(config: pytest.Config) -> bool:
    return hasattr(config, "_syrupy")


def are_updated(config: pytest.Config) -> bool:
    return is_active(config) and config.option.update_snapshots


def write_queued(config: Any) -> None:
    """Updates are held until the session ends, so a crash would lose those of passed tests."""
    # syrupy decides on locking as the session starts, when a forked worker was none yet.
    if lock := getattr(sys.modules.get("syrupy.utils"), "set_snapshot_file_lock", None):
        lock(True)
    config._syrupy.flush_snapshot_write_queue()


def expect_copies(config: Any) -> None:
    """Workers will have copies of the snapshots, under other paths."""
    if not is_active(config):
        return
    if config.option.update_snapshots:
        raise pytest.UsageError(
            "--snapshot-update would change only the nodes' copies of the snapshots"
            "\nhint: use --muster-ray-tree=shared, or update them without --muster-ray"
        )
    config.option.disable_unused_snapshots = config.option.warn_unused_snapshots = True


def keep_unused(config: Any) -> None:
    """The snapshots of tests that are left out would look unused."""
    if is_active(config):
        config.option.disable_unused_snapshots = config.option.warn_unused_snapshots = True


def worker_ended(config: Any, output: dict[str, Any] | None) -> None:
    if not is_active(config):
        return
    report = (output or {}).get("syrupy_report")
    # A lost report, or one that would have to pass through an xdist worker, leaves used snapshots
    # looking unused.
    if report is None or hasattr(config, "workerinput"):
        if config.option.update_snapshots or _has_snapshot_tests(config):
            config.option.disable_unused_snapshots = config.option.warn_unused_snapshots = True
    elif not config.pluginmanager.hasplugin("xdist"):  # With xdist, syrupy listens itself.
        config._syrupy.add_worker_report(report)
        if written := (output or {}).get("syrupy_write_sidecars"):  # syrupy 6 may not send it.
            config._syrupy.add_written_snapshot_locations(written)


def _has_snapshot_tests(config: Any) -> bool:
    items = config._syrupy.pytest_session.items
    return any("snapshot" in getattr(item, "fixturenames", ()) for item in items)

"""Tells workers how the run was started, and what the controller has collected."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import pytest

from pytest_muster.compat import coverage, cpython
from pytest_muster.compat.plugin_objects import PluginObjects
from pytest_muster.config.ids import bare_id
from pytest_muster.protocol.spec import Invocation
from pytest_muster.worker import matching

HINT_FOR_OBJECTS = "pass the name of a module to pytest.main, or move the plugin to a conftest file"


def before_collection(config: pytest.Config, objects: PluginObjects) -> Invocation:
    plugins = [f"-p{name}" for name in objects.names]
    main = cpython.namespace(sys.modules["__main__"])
    file, name = main.get("__file__"), getattr(main.get("__spec__"), "name", None)
    return Invocation(
        arguments=[*plugins, *map(str, config.invocation_params.args)],
        argv=sys.argv,
        main=(file, name) if file else (pytest.__file__, "pytest.__main__"),
        coverage=coverage.settings_of_coverage_run(config),
        tests=[],
        deselected=[],
        parameters=[],
        environment={},
        is_partial=bool(objects.stay_here),  # One of them may have dropped tests without a word.
    )


def after_collection(
    session: pytest.Session,
    objects: PluginObjects,
    deselected: Sequence[pytest.Item],
    environment: dict[str, str],
) -> Invocation:
    return before_collection(session.config, objects)._replace(
        tests=list(map(bare_id, session.items)),
        deselected=list(map(bare_id, deselected)),
        parameters=matching.describe([*session.items, *deselected]),
        environment=environment,
    )

"""The suite's modules, which other processes may be unable to import by name."""

from __future__ import annotations

from types import ModuleType

import pytest


def suite_modules(session: pytest.Session) -> set[ModuleType]:
    plugins = session.config.pluginmanager.get_plugins()
    modules = [getattr(item, "module", None) for item in session.items]
    modules += [each for each in plugins if str(getattr(each, "__name__", "")).endswith("conftest")]
    return {module for module in modules if isinstance(module, ModuleType)}

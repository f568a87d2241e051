"""Finds the packages of the project under test, which are never preloaded."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

import pytest

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.:]+)")


def packages(config: pytest.Config) -> set[str]:
    """The project's packages that are known before the suite loads, even installed ones."""
    given, root = config.known_args_namespace, config.rootpath
    folders = [folder for parent in (root, root / "src") for folder in parent.glob("*/")]
    is_a_project = not _installed_packages([root / "any"])
    names = {each.name for each in folders if is_a_project and (each / "__init__.py").exists()}
    names.add(root.name.replace("-", "_"))
    selected = [str(each) for each in given.file_or_dir] or config.getini("testpaths") or ["."]
    names |= _installed_packages(config.invocation_params.dir / each for each in selected)
    modules = [each for each in getattr(given, "cov_source", None) or () if isinstance(each, str)]
    if given.pyargs:
        modules += selected
    return names | {re.split(r"[.:]", each)[0] for each in modules}


def holding_tests(session: pytest.Session) -> set[str]:
    return _installed_packages({item.path for item in session.items})


def _installed_packages(paths: Iterable[Path | str]) -> set[str]:
    return {found[1] for path in paths if (found := _INSTALLED.match(os.path.abspath(path)))}

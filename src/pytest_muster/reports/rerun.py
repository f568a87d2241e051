"""The shell command that runs one test again, from the same folder and with the same options."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from pytest_muster import keys, options
from pytest_muster.compat.pytest_collection import without_test_paths
from pytest_muster.config.ids import bare_id
from pytest_muster.history.arguments import arguments_to_show, without_secrets
from pytest_muster.history.location import arguments_to_repeat
from pytest_muster.history.origin import is_in_ci
from pytest_muster.util.files import PROJECT_FILES

# These could leave the test out, or would replace the whole run's reports with those of one test.
_DROPPED_SWITCH = re.compile(
    r"--(|muster(-resume|-watched)?|lf|last-failed|(sw|stepwise)(-skip|-reset)?|cache-clear)"
)
_DROPPED_OPTION = re.compile(
    r"--(muster-(shard|durations|list|condition|affected|html|debug)|junit-?xml|html|report-log"
    r"|lfnf|last-failed-no-failures|cov-fail-under|randomly-seed)"
)


class RerunCommands:
    """Owns the words that the commands of one run share."""

    def __init__(self, config: pytest.Config, *, is_standalone: bool) -> None:
        self._config = config
        if keys.IS_SERVED in config.stash:
            self._program = [_program("muster"), "test"]
        else:
            # `python -m` makes the current folder importable, which the suite may need.
            spec = getattr(sys.modules["__main__"], "__spec__", None)
            is_module = spec is not None and spec.name == "pytest.__main__"
            self._program = [_python(), "-m", "pytest"] if is_module else [_program("pytest")]
            self._program += [] if is_standalone else ["--muster"]
        self._options = [without_secrets(word) for word in arguments_to_repeat(self._kept())]
        # Any option of the suite's may hold a secret, and a log is read by more than its author.
        if not os.isatty(1) or is_in_ci():
            self._options = arguments_to_show(self._options)
        if isinstance(seed := getattr(config.option, "randomly_seed", None), int):
            self._options.append(f"--randomly-seed={seed}")

    def _kept(self) -> Iterator[str]:
        config = self._config
        typed = config.stash.get(keys.TYPED_ARGUMENTS, config.invocation_params.args)
        given = without_test_paths(config, [*map(str, typed)])
        words = iter(given)
        for word in words:
            name, equals, _ = word.partition("=")
            if _DROPPED_OPTION.fullmatch(name):
                if not equals:
                    next(words, None)
            elif not (_DROPPED_SWITCH.fullmatch(word) or self._is_added_by_client(word)):
                yield word
        # A shard from the settings or from PYTEST_ADDOPTS would apply again.
        standing = [*config.getini("addopts"), os.environ.get("PYTEST_ADDOPTS", "")]
        if options.from_ini(config, "shard") or any("--muster-shard" in each for each in standing):
            yield "--muster-shard=1/1"

    def _is_added_by_client(self, word: str) -> bool:
        return word == "-pmuster" and keys.IS_SERVED in self._config.stash

    def for_test(self, item: pytest.Item) -> str:
        file = os.path.relpath(item.path, self._config.invocation_params.dir)
        file = f"./{file}" if file.startswith(("-", "@")) else file
        # pytest looks for a named test before it has been given sizes that come from a hook.
        name, other_sizes = item.stash.get(keys.SIZED_LATE, (bare_id(item), []))
        test = ["::".join([file, *name.split("::", 1)[1:]])]
        left_out = (f"--deselect={each}" for each in other_sizes)
        test += [word for word in left_out if word not in self._options]
        return shlex.join([*self._program, *test, *self._same_root(item.path), *self._options])

    def _same_root(self, file: Path) -> list[str]:
        """pytest takes the settings that are nearest to a named test, which may be other ones."""
        config, here = self._config, self._config.invocation_params.dir
        between = [folder for folder in file.parents if config.rootpath in folder.parents]
        has_others = any((each / name).exists() for each in between for name in PROJECT_FILES)
        if not has_others or config.option.inifilename:
            return []
        settings = os.path.relpath(config.inipath, here) if config.inipath else os.devnull
        return ["-c", settings, f"--rootdir={os.path.relpath(config.rootpath, here)}"]


def _python() -> str:
    return _program(os.path.basename(sys.executable))


def _program(name: str) -> str:
    """A bare name will do only if the shell finds this environment's program by it."""
    ours = os.path.join(os.path.dirname(sys.executable), name)
    return ours if os.path.exists(ours) and shutil.which(name) != ours else name

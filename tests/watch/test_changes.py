"""Which files `muster watch` sees, and which of their changes call for a run."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_muster.tools.watch.changes import CannotWatchError, FileChange, FileChanges
from pytest_muster.tools.watch.folders import folders_below
from pytest_muster.tools.watch.triggers import Triggers
from support.suite import wait_until


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_environments_caches_and_what_git_ignores_are_not_watched(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    write(tmp_path / ".gitignore", "build/")
    for name in "env/pyvenv.cfg", "env/lib/a.py", "src/build/a", "src/__pycache__/a", "src/b/a.py":
        write(tmp_path / name)
    assert set(folders_below(tmp_path)) == {tmp_path, tmp_path / "src", tmp_path / "src/b"}


def test_an_editors_save_a_new_folder_and_a_checkout_are_one_change_each(tmp_path):
    pytest.importorskip("watchfiles")
    source, changes = write(tmp_path / "a.py", "1"), FileChanges([tmp_path], set())

    def next_change():
        found = []
        assert wait_until(lambda: found.extend(changes.take()) or found)
        return [str(each.path.relative_to(tmp_path)) for each in found]

    lock = write(tmp_path / ".git/index.lock")
    write(tmp_path / "b.py")
    assert not wait_until(changes.take, 0.2)
    write(tmp_path / "c.py")
    lock.unlink()
    assert not changes.take()  # The last event may still be on its way.
    assert next_change() == ["b.py", "c.py"]
    write(tmp_path / ".a.py.swp")
    write(tmp_path / "4913").unlink()
    source.rename(tmp_path / "a.py~")
    write(source, "2")
    assert next_change() == ["a.py"]
    for text in "new", "edited":
        write(tmp_path / "x/y/data.csv", text)
        assert next_change() == ["x/y/data.csv"]
    (tmp_path / "x").rename(tmp_path / "z")
    assert next_change() == ["x/y/data.csv", "z/y/data.csv"]
    changes.close()


def test_a_missing_library_and_the_inotify_limit_are_explained(tmp_path, monkeypatch):
    def watch(*paths, **options):
        raise OSError("OS file watch limit reached. about []")

    for library, hint in (None, "pip install"), (SimpleNamespace(watch=watch), "max_user_watches"):
        monkeypatch.setitem(sys.modules, "watchfiles", library)
        with pytest.raises(CannotWatchError, match=hint):
            FileChanges([tmp_path], set())


@pytest.mark.parametrize(
    ("written", "runs"),
    [
        (lambda run: FileChange(Path("out.txt"), is_new=run == 1), 1),
        (lambda run: FileChange(Path(f"out-{run}.txt"), is_new=True), 1),
        (lambda run: FileChange(Path("_version.py"), has_same_text=True), 1),
        (lambda run: FileChange(Path("older.txt")), 2),
        (lambda run: FileChange(Path("made.py"), is_new=run == 1), 2),
        (lambda run: FileChange(Path(f"made_{run}.py"), is_new=True), 3),
        (lambda run: FileChange(Path("older.py")), 4),
    ],
)
def test_what_every_run_writes_never_makes_a_loop(written, runs):
    triggers = Triggers()
    for run in range(1, 100):
        if triggers.during_run([written(run)]):
            triggers.run_cancelled()
        elif not triggers.run_ended()[0]:
            break
    assert run == runs

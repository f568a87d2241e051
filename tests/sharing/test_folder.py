"""What a run makes of the folder, whatever others have put there."""

import fcntl
import json
import os
from pathlib import Path

import pytest

from pytest_muster.scheduling.claims import SLOTS, Claim, Resource, RunBudget, Want
from pytest_muster.sharing import entries, words
from pytest_muster.sharing.entries import RunEntry
from pytest_muster.sharing.folder import SharedFolder
from pytest_muster.sharing.place import Place
from pytest_muster.util.clock import host_monotonic

LOCK = Resource("lock", "key")
BUDGET = RunBudget(2, 100, {"GPU-1": 16}, frozenset([0, 1]), "7", "", 200)
CLAIM = Claim(BUDGET, {SLOTS: 1}, {}, (Want({LOCK: 1}, LOCK, 1.5, 2.5),))


def entry(**fields):
    usual = RunEntry(
        CLAIM, 12, "/work", {"key": "db"}, {"GPU-1": (0, 4)}, host_monotonic(), os.geteuid()
    )
    return usual._replace(**fields)


@pytest.fixture
def folders(tmp_path):
    made = [SharedFolder(Place(tmp_path / "share", is_private=False)) for _ in range(2)]
    yield made
    for folder in made:
        folder.leave()


def write(folder, entry):
    with folder.locked(0):
        folder.read()
        folder.write(entry)


def read(folder):
    with folder.locked(0):
        return list(folder.read().values())


def test_an_entry_is_read_as_it_was_written_and_a_silent_run_counts_as_paused(folders):
    write(folders[0], first := entry(checkout="/a/long/path"))
    assert read(folders[1]) == [first]
    assert read(folders[0]) == []
    write(folders[0], entry(written=host_monotonic() - entries.SILENCE - 1))
    assert [(each.checkout, each.claim.is_paused) for each in read(folders[1])] == [("/work", True)]


def test_an_entry_that_was_removed_with_its_folder_comes_back(folders):
    write(folders[0], entry())
    (file,) = folders[0].place.path.iterdir()
    file.unlink(), file.parent.rmdir()
    write(folders[0], entry())
    assert len(read(folders[1])) == 1


def test_only_one_run_has_the_folder_at_a_time(folders):
    with folders[0].locked(0) as first, folders[1].locked(0.01) as second:
        assert (first, second) == (True, False)


def test_links_pipes_and_other_hosts_entries_are_left_alone(folders, tmp_path):
    write(folders[0], entry())
    (file,) = folders[0].place.path.iterdir()
    precious = tmp_path / "precious"
    precious.write_bytes(file.read_bytes())
    of_other_host = file.with_name("muster1-another-boot-id")
    of_other_host.write_bytes(file.read_bytes())
    Path(f"{file}link").symlink_to(precious)
    os.mkfifo(f"{file}pipe")
    os.mkdir(f"{file}folder")
    Path(f"{file}dead").write_bytes(file.read_bytes())
    with precious.open() as linked, of_other_host.open() as foreign:
        for each in linked, foreign:
            fcntl.flock(each, fcntl.LOCK_EX)
        assert len(read(folders[1])) == 1
    assert precious.read_bytes() == of_other_host.read_bytes() == file.read_bytes()
    assert len(list(file.parent.iterdir())) == 5  # The dead entry is gone.


@pytest.mark.parametrize("fault", ["open to all", "a link"])
def test_the_users_own_folder_must_be_private(tmp_path, fault):
    path = tmp_path / "share"
    if fault == "a link":
        path.symlink_to(tmp_path)
    else:
        path.mkdir()
        path.chmod(0o777)
    with (
        pytest.raises(OSError, match=r"another user|Not a directory"),
        SharedFolder(Place(path, is_private=True)).locked(0),
    ):
        pass


def spoilt(value):
    """The same JSON, with one part at a time replaced."""
    yield from (None, -1, float("nan"), 1e400, 1 << 70, "x" * 999, [[]], {"a": None})
    if isinstance(value, dict):
        yield from (value | {key: each} for key in value for each in spoilt(value[key]))
    elif isinstance(value, list):
        for at, part in enumerate(value):
            yield from ([*value[:at], each, *value[at + 1 :]] for each in spoilt(part))


def test_a_spoilt_entry_is_no_entry():
    whole = json.loads(entries.encode(entry()))
    accepted = [entries.decode(json.dumps(each).encode(), 0) for each in spoilt(whole)]
    # The only part that may be missing is the moment at which a want became urgent.
    assert [each.claim.wants[0].urgent_since for each in accepted if each] == [None]
    assert entries.decode(b"[" * 100_000, 0) is entries.decode(b"\xff", 0) is None


def test_no_secret_is_stored_and_no_text_reaches_the_terminal_as_a_command(monkeypatch):
    monkeypatch.setenv("DB_TOKEN", "swordfish99")
    assert entries.label("postgresql://ann:hunter2@db/x") == "postgresql://***@db/x"
    for name in "host=db password={} user=ann", "Server=db;Pwd={};", "ann:{}@tcp(db)/x":
        assert "hunter2" not in entries.label(name.format("hunter2"))
        assert entries.lock_key(name.format("a")) == entries.lock_key(name.format("b"))
    assert entries.label("lock swordfish99") == "lock ***"
    assert entries.lock_key("postgresql://ann:a@db/x") == entries.lock_key("postgresql://bo:b@db/x")
    assert "\x1b" not in words.name_run(entry(checkout="\x1b[2J"))

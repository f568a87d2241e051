import contextlib

from pytest_muster.processes.output import Follower


def test_the_start_of_a_line_waits_for_its_end_but_not_for_long(tmp_path):
    path = tmp_path / "output"
    with contextlib.closing(Follower(path)) as follower, path.open("ab", buffering=0) as file:
        file.write(b"one\ntw")
        assert list(follower.lines(0, 1)) == ["one\n"]
        file.write(b"o\nthr")
        assert list(follower.lines(0.5, 1)) == ["two\n"]
        assert list(follower.lines(1, 1)) == []
        assert list(follower.lines(2, 1)) == ["thr"]
        file.write(b"ee")
        assert list(follower.lines(2, 0)) == ["ee"]

"""The owner's side of templates and gangs: starts them, listens to them and ends them."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_muster.processes import folders, leftovers, memo, mpi_segments, pausing, template, tree
from pytest_muster.processes.channel import Channel, WorkQueue, socket_pair
from pytest_muster.processes.output import redirect
from pytest_muster.processes.reaper import Exited, Spawned

# A supervisor inside a gang keeps its files with that gang's, as it may be killed along with it.
PARENT_FOLDER = "MUSTER_FOLDER"


class Gone(NamedTuple):
    """Nothing is left of a gang."""


class Template:
    """The owner's handle on one template process."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.pid: int | None = None
        self._unsafe: template.Unsafe | None = None

    def load(self, imports: object) -> None:
        self.channel.try_send(template.Load(imports))

    def trouble(self) -> template.Unsafe | None:
        """Why this template forks no more gangs, if that is so."""
        for message in self.channel.drain():
            if isinstance(message, template.Serving):
                self.pid = message.pid
            else:
                self._unsafe = message
        if self._unsafe is None and self.channel.ended:
            return template.Unsafe("", "ends the process")
        return self._unsafe

    def has_served(self) -> bool:
        self.trouble()
        return self.pid is not None

    def kill(self) -> None:
        """Kill a template that hangs or is not needed, with every process below it."""
        self.trouble()
        if self.pid and not self.channel.ended:
            below = tree.descendants(self.pid)
            mpi_segments.unlink(*below)
            for pid in self.pid, *below:
                tree.send_signal(pid, signal.SIGKILL)


class GangProcesses:
    """The processes of one gang, as seen from outside."""

    def __init__(self, folder: Path, reaper: Channel, channels: list[Channel]) -> None:
        self.folder = folder
        self.reaper = reaper
        self.channels = channels
        self.tickets = [WorkQueue() for _ in channels]
        self.reaper_pid = 0  # This is 0 until `pids` is known.
        self.pids: tuple[int, ...] = ()
        self.exit_codes: dict[int, int] = {}

    def signal(self, rank: int, number: int) -> None:
        if self.pids and rank not in self.exit_codes:
            tree.send_signal(self.pids[rank], number)
            # A test may have stopped itself, or its whole process group.
            tree.send_signal(self.pids[rank], signal.SIGCONT)
            tree.send_signal(self.reaper_pid, signal.SIGCONT)

    def processes(self, rank: int) -> list[int]:
        """A rank and its descendants. Those that detached themselves count as rank 0's."""
        if not self.pids:
            return []
        roots = [self.pids[rank]]
        if rank == 0:
            roots += set(tree.children(self.reaper_pid)) - set(self.pids)
        return [pid for root in roots for pid in (root, *tree.descendants(root))]


class Supervisor:
    """Owns the templates and gangs of one machine, and the folder that holds their files."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._templates: list[Template] = []
        self._forked: list[int] = []
        self._interpreters: list[subprocess.Popen[bytes]] = []
        self._gangs: set[GangProcesses] = set()
        self._selector = selectors.PollSelector()  # Forks would share an epoll object.
        self.pauser = pausing.Pauser(self._processes_of_gangs)
        self._common: int | None = None

    @functools.cached_property
    def folder(self) -> Path:
        # The folder is made late, because only a template would remove it after a SIGKILL.
        return Path(tempfile.mkdtemp(prefix="muster-", dir=os.environ.get(PARENT_FOLDER)))

    @property
    def has_folder(self) -> bool:
        return "folder" in vars(self)

    @property
    def log(self) -> Path:
        return folders.restore(self.folder) / "templates.log"

    def fork_template(self) -> Template | Channel:
        """Fork this very process. The child gets the channel that it is to serve."""
        ours, theirs = socket_pair()
        log = self.log
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        if pid := tree.fork_quietly():
            theirs.close()
            self._forked.append(pid)
            return self.add_template(Channel(ours), pid)
        ours.close()
        for other in self._templates:
            other.channel.close()
        # A reader of our output would wait until the template had closed it too.
        redirect(0, os.devnull)
        redirect(1, log)
        redirect(2, log)
        return Channel(theirs)

    def start_template(self, command: Sequence[str], env: Mapping[str, str], cwd: Path) -> Template:
        """Run a command that serves as a template. Its last argument is its channel."""
        ours, theirs = socket_pair()
        with theirs, self.log.open("ab") as log:
            process = subprocess.Popen(
                [*command, str(theirs.fileno())], env=env, cwd=cwd, pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip
        self._interpreters.append(process)
        return self.add_template(Channel(ours), process.pid)

    def branch(self, parent: Template) -> Template:
        ours, theirs = socket_pair()
        with theirs:
            parent.channel.try_send(template.ForkTemplate(), [theirs.fileno()])
        return self.add_template(Channel(ours), None)

    def add_template(self, channel: Channel, pid: int | None) -> Template:
        self._templates.append(Template(channel))
        self._templates[-1].pid = pid
        return self._templates[-1]

    def new_folder(self, name: str) -> Path:
        folder = folders.restore(self.folder) / name
        with contextlib.suppress(FileNotFoundError):  # A test is emptying the temporary folder.
            folder.mkdir(0o700)
        return folder

    def tell_workers(self, value: object) -> None:
        """Set the memo that all workers share, those that have started included."""
        if self._common is None:
            self._common = memo.nameless_file()
        memo.write(self._common, value)

    def start_workers(
        self, parent: Template, folder: Path, ranks: int, spec: object
    ) -> GangProcesses:
        """The ranks get a memo of `spec`, the memo that all workers share, and the clock."""
        assert self._common is not None
        own = memo.nameless_file()
        try:
            memo.write(own, spec)
            return self.start(parent, folder, ranks, [own, self._common, pausing.shared_clock()])
        finally:
            os.close(own)

    def _processes_of_gangs(self) -> list[int]:
        """Reapers are left out, since they must clean up if a stopped run is killed."""
        for each in self._templates:
            if each.pid is None:
                each.has_served()  # This learns the id of a branch.
        templates = {*self._forked, *(process.pid for process in self._interpreters)}
        branches = {each.pid for each in self._templates if each.pid} - templates
        reapers = {pid for each in templates | branches for pid in tree.children(each)} - branches
        return [pid for reaper in reapers for pid in tree.descendants(reaper)]

    def start(
        self, parent: Template, folder: Path, ranks: int, shared: Sequence[int] = ()
    ) -> GangProcesses:
        self.pauser.install()
        _allow_open_files(sum(len(gang.channels) for gang in self._gangs) + ranks)
        pairs = [socket_pair() for _ in range(1 + ranks)]
        reaper, *channels = (Channel(ours) for ours, _ in pairs)
        gang = GangProcesses(folder, reaper, channels)
        descriptors = [pairs[0][1].fileno()]
        for (_, theirs), tickets in zip(pairs[1:], gang.tickets, strict=True):
            descriptors += theirs.fileno(), tickets.reader.fileno()
        if shared:
            parent.channel.try_send(template.ShareWithRanks(), shared)
        parent.channel.try_send(template.Fork(str(folder)), descriptors)
        for rank, (ours, theirs) in enumerate(pairs, start=-1):
            theirs.close()
            self._selector.register(ours, selectors.EVENT_READ, (gang, rank))
        self._gangs.add(gang)
        return gang

    def wake_for(self, channel: Channel) -> None:
        """Make `poll` return as soon as this channel has something to read."""
        self._selector.register(channel.socket, selectors.EVENT_READ, (None, 0))

    def poll(self, timeout: float) -> Iterator[tuple[GangProcesses, int, Any]]:
        """Each message with its gang and rank (-1: the reaper). A rank's exit comes last."""
        for key, _ in self._selector.select(timeout):
            gang, rank = key.data
            if gang in self._gangs:
                yield from self._read_rank(gang, rank) if rank >= 0 else self._read_reaper(gang)

    def _read_rank(
        self, gang: GangProcesses, rank: int
    ) -> Iterator[tuple[GangProcesses, int, Any]]:
        channel = gang.channels[rank]
        if not channel.ended:
            messages = channel.drain()
            if channel.ended:
                self._selector.unregister(channel.socket)
            for message in messages:
                yield gang, rank, message

    def _read_reaper(self, gang: GangProcesses) -> Iterator[tuple[GangProcesses, int, Any]]:
        for message in gang.reaper.drain():
            if isinstance(message, Spawned):
                gang.reaper_pid, gang.pids = message
            elif isinstance(message, Exited):
                yield from self._read_rank(gang, message.rank)
                gang.exit_codes[message.rank] = message.code
                yield gang, message.rank, message
        if gang.reaper.ended:
            for rank in range(len(gang.channels)):
                yield from self._read_rank(gang, rank)
                if gang.pids and rank not in gang.exit_codes:  # Ranks die with their reaper.
                    gang.exit_codes[rank] = -signal.SIGKILL
                    yield gang, rank, Exited(rank, -signal.SIGKILL)
            self.forget(gang)
            yield gang, -1, Gone()

    def forget(self, gang: GangProcesses) -> None:
        """Hang up, which tells the reaper to end whatever is left."""
        self._gangs.discard(gang)
        for channel in gang.reaper, *gang.channels:
            with contextlib.suppress(KeyError, ValueError):
                self._selector.unregister(channel.socket)
            channel.close()
        for tickets in gang.tickets:
            tickets.close()

    def close(self) -> None:
        if os.getpid() != self._pid:  # A forked template runs the owner's clean-up as it unwinds.
            return
        self.pauser.remove()
        if self._common is not None:
            os.close(self._common)
            self._common = None
        for gang in list(self._gangs):
            self.forget(gang)
        for each in self._templates:
            each.kill()
            each.channel.close()
        for process in self._interpreters:
            process.wait()
        for pid in self._forked:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        self._templates, self._interpreters, self._forked = [], [], []
        if self.has_folder:
            leftovers.remove(self.folder)
            shutil.rmtree(self.folder, ignore_errors=True)


def _allow_open_files(ranks: int) -> None:
    """The usual limit of 1,024 would not last for two hundred workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := 256 + 8 * ranks):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard)
        )

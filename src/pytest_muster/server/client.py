"""The `muster test` process. It lends its descriptors to a run, and stands in for it as a job.

Every run waits for this module's imports, so they are few and built in, and messages are plain.
"""

import _pickle
import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import os
import sys
import time

from pytest_muster.processes.inheritance import inheritance
from pytest_muster.server import address

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SCRIPT = os.path.join(os.path.dirname(__file__), "pytest")
SERVE = "--muster-serve"
_FORWARDED = (
    _signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT, _signal.SIGTSTP,
    _signal.SIGWINCH, _signal.SIGUSR1, _signal.SIGUSR2,
)  # fmt: skip
_MOST_TRIES = 8
_INTERRUPTED, _INTERNAL_ERROR = 2, 3
_LENGTH_BYTES = 8


class Line:
    """Owns a connection to the server. Its messages are framed as a `Channel` frames them."""

    def __init__(self, path: str) -> None:
        self.socket = _socket.socket(_socket.AF_UNIX)
        self.socket.connect(path)
        if not address.is_same_user(self.socket):
            raise PermissionError("the server is another user's")

    def send(self, message: object, descriptors: "list[int] | None" = None) -> None:
        data = _pickle.dumps(message)
        packed = b"".join(each.to_bytes(4, sys.byteorder) for each in descriptors or ())
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if packed else []
        data = len(data).to_bytes(_LENGTH_BYTES, "big") + data
        if rest := data[self.socket.sendmsg([data], rights) :]:
            self.socket.sendall(rest)

    def receive(self) -> "Any":
        return _pickle.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES), "big")))

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self.socket.recv(count - len(data))):
                raise ConnectionResetError
            data += more
        return data


def circumstances() -> list[object]:
    """A server serves only clients for which this is what it is for itself."""
    return [sys.executable, sys.path[1:], inheritance()]


def run(arguments: list[str]) -> int:
    # Without the variable, pytest finds the plugin by itself, and in the usual order.
    ours = ["-pmuster"] if os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") else []
    argv = [SCRIPT, *ours, "--muster", *arguments]
    try:
        outcome = _why_cold() or _ask(argv)
    except OSError as error:
        outcome = str(error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    if isinstance(outcome, str):
        print(f"muster: running without a server, because {outcome}", file=sys.stderr, flush=True)
        os.execv(sys.executable, [sys.executable, *argv])
    if outcome < 0:
        _raise_unhandled(-outcome)
    return outcome if outcome >= 0 else 128 - outcome


def _why_cold() -> str:
    if sys.platform != "linux":
        return "that needs Linux"
    if sys.gettrace() or any(n.startswith(("COVERAGE_PROCESS_", "COV_CORE_")) for n in os.environ):
        return "Python is traced from its start"
    return "a standard stream is closed" if None in (sys.stdin, sys.stdout, sys.stderr) else ""


def _ask(argv: list[str]) -> int | str:
    """Returns the run's exit code, or why no server can make the run."""
    descriptors, folder = _inherited(), address.private_folder()
    start, has_restarted = (argv, dict(os.environ), os.getcwd()), False
    for _ in range(_MOST_TRIES):
        try:
            line = _reach(folder, descriptors)
            line.send(("run", circumstances(), start, has_restarted))
            word, detail = line.receive()
        except ConnectionError:  # The server has ended meanwhile, and nothing has run.
            continue
        if word == "ready":
            word, detail = _attend(line, descriptors)
        line.socket.close()
        if word in ("exited", "cold"):
            return detail  # type: ignore[no-any-return]
        has_restarted |= word == "again" and detail
    return "it keeps ending"


def _inherited() -> list[int]:
    links = {int(name): f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")}
    return [n for n, link in links.items() if os.path.lexists(link) and os.get_inheritable(n)]


def _reach(folder: int, descriptors: list[int]) -> Line:
    path = address.socket_path(folder)
    fcntl.flock(folder, fcntl.LOCK_EX)  # Two clients must not both start a server.
    try:
        return Line(path)
    except (FileNotFoundError, ConnectionRefusedError):
        _start_server(path, descriptors)
        return Line(path)
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)


def _start_server(path: str, descriptors: list[int]) -> None:
    """The server gets none of our descriptors, or a reader of our output would wait for it."""
    if os.path.lexists(path):
        os.unlink(path)
    listener = _socket.socket(_socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    os.set_inheritable(listener.fileno(), True)
    command = [sys.executable, SCRIPT, SERVE, str(listener.fileno()), str(time.time_ns())]
    # The process in between keeps the server out of our tree, which an editor may kill whole.
    if not (between := os.fork()):
        try:
            os.setsid()
            for descriptor in descriptors:
                os.close(descriptor)
            for _ in range(3):
                os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            if not os.fork():
                os.execv(sys.executable, command)
        finally:
            os._exit(0)
    os.waitpid(between, 0)
    listener.close()


def _attend(line: Line, descriptors: list[int]) -> "tuple[str, Any]":
    """Let the run begin, and pass signals on to it. Returns its last message."""

    has_forwarded = False

    def forward(number: int, frame: object = None) -> None:
        nonlocal has_forwarded
        has_forwarded |= number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP)
        try:
            line.send(number)
        except OSError:  # The run has just ended, and its last message is on the way.
            return

    usual = {n: _signal.getsignal(n) for n in _FORWARDED if _signal.getsignal(n) != _signal.SIG_IGN}
    try:
        line.send(descriptors, descriptors)
        for number in usual:
            _signal.signal(number, forward)
        while (message := line.receive())[0] == "stopped":
            _raise_unhandled(message[1])
            forward(_signal.SIGCONT)
        return ("exited", _INTERRUPTED) if has_forwarded and message[0] == "again" else message
    except OSError:
        print("muster: the run was killed, with the process that waited for it", file=sys.stderr)
        return "exited", _INTERNAL_ERROR
    finally:
        for number, handler in usual.items():
            _signal.signal(number, handler)


def _raise_unhandled(number: int) -> None:
    """End or stop as the run has, so that a shell tells the same story."""
    if number in (_signal.SIGKILL, _signal.SIGSTOP):
        _signal.raise_signal(number)
        return
    handler = _signal.signal(number, _signal.SIG_DFL)
    _signal.raise_signal(number)
    _signal.signal(number, handler)

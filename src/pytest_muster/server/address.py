"""Where a checkout's server listens, and who may talk to it. The client imports this."""

import _socket
import os
import stat
import sys
from zlib import crc32

_PROJECT_FILES = ("pyproject.toml", "pytest.ini", "pytest.toml", "setup.cfg", "setup.py", "tox.ini")
_PRIVATE = 0o700


def checkout() -> str:
    """Returns the repository that holds the working folder, or else the project, or else itself."""
    folders = [os.getcwd()]
    while (parent := os.path.dirname(folders[-1])) != folders[-1]:
        folders.append(parent)
    for names in (".git",), _PROJECT_FILES:
        for folder in folders:
            if any(os.path.exists(f"{folder}/{name}") for name in names):
                return folder
    return folders[0]


def private_folder() -> int:
    """Returns a descriptor of the sockets' folder. Raises OSError unless only we can enter it."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    # After `su`, or in a batch job, the variable names a folder that is gone or not ours.
    parent = runtime if os.access(runtime, os.W_OK) else os.environ.get("TMPDIR") or "/tmp"
    path = f"{parent}/muster-servers-{os.geteuid()}"
    os.makedirs(path, _PRIVATE, exist_ok=True)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    found = os.fstat(folder)
    if found.st_uid != os.geteuid() or stat.S_IMODE(found.st_mode) != _PRIVATE:
        os.close(folder)
        raise PermissionError(f"others can enter {path}")
    return folder


def socket_path(folder: int) -> str:
    """The path goes through a descriptor, as a socket's may have only about a hundred bytes."""
    name = crc32(os.fsencode(f"{os.uname().nodename}\0{sys.executable}\0{checkout()}"))
    return f"/proc/self/fd/{folder}/{name:08x}"


def is_same_user(connection: _socket.socket) -> bool:
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return memoryview(credentials).cast("I")[1] == os.geteuid()

"""Pickled messages, and file descriptors, over a Unix socket between two of our processes."""

from __future__ import annotations

import _socket
import contextlib
import os
import pickle
import select
import socket
import struct
import threading
from _socket import socketpair
from collections.abc import Sequence
from enum import EnumMeta
from io import BytesIO
from pathlib import PosixPath
from typing import Any

_MOST_DESCRIPTORS = 253  # the kernel's limit for one message (SCM_MAX_FD)
_LENGTH = struct.Struct("!Q")
_PLAIN_TYPES: tuple[Any, ...] = (int, float, str, bytes, dict, list, tuple)
_TICKET = struct.Struct("i")


class _Pickler(pickle.Pickler):
    """Sends foreign objects as plain data.

    Tests attach anything to reports. Rebuilding such an object could fail, or start a framework.
    """

    def reducer_override(self, value: Any) -> Any:
        # `isinstance` would ask the object, and a mock or a proxy may claim to be anything.
        kind = type(value)
        if type(kind) is EnumMeta and _is_known_everywhere(kind):
            # Python 3.11.2 would rebuild a member with `getattr`, which is sent here as text.
            return kind, (value.value,)
        if value is _rebuild or _is_known_everywhere(value if kind is type else kind):
            return NotImplemented
        if kind is EnumMeta and _is_known_everywhere(value):
            return NotImplemented
        plain = next((each for each in _PLAIN_TYPES if issubclass(kind, each)), str)
        try:
            return _rebuild, (str.__str__(str(value)) if plain is str else plain(value),)
        except (Exception, SystemExit):
            return _rebuild, (object.__repr__(value),)


def _is_known_everywhere(kind: type) -> bool:
    if kind in (range, PosixPath):
        return True
    module = str(vars(kind).get("__module__"))
    return module.startswith("pytest_muster.") and "<" not in kind.__qualname__


def _rebuild(value: object) -> object:
    return value


class Socket(_socket.socket):
    """A socket that still works when a suite mocks `socket.socket` to block the network."""

    def __enter__(self) -> Socket:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Channel:
    """Owns one end of a socket. Any thread may send, and one thread at a time may read."""

    def __init__(self, connection: Any) -> None:
        self.socket = connection
        self.ended = False
        self._sending = threading.RLock()
        self._unread = bytearray()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        buffer = BytesIO()
        buffer.write(bytes(_LENGTH.size))
        _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
        data = buffer.getbuffer()  # A message can hold all of a test's output, so it is not copied.
        _LENGTH.pack_into(data, 0, len(data) - _LENGTH.size)
        with self._sending:
            if descriptors:
                data = data[socket.send_fds(self.socket, [data], descriptors) :]
            if data:
                self.socket.sendall(data)

    def try_send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send to a peer that may be dead. The next read notices its death."""
        with contextlib.suppress(OSError):
            self.send(message, descriptors)

    def receive(self) -> tuple[Any, list[int]]:
        """Wait for one message and its descriptors. Raises EOFError once the peer is gone."""
        try:
            header, descriptors, _, _ = socket.recv_fds(
                self.socket, _LENGTH.size, _MOST_DESCRIPTORS
            )
            (length,) = _LENGTH.unpack(header + self._exactly(_LENGTH.size - len(header)))
            return pickle.loads(self._exactly(length)), descriptors
        except ConnectionError:
            raise EOFError from None

    def _exactly(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self.socket.recv(count - len(data))):
                raise EOFError
            data += more
        return data

    def readable(self, timeout: float = 0) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(timeout * 1000))

    def drain(self) -> list[Any]:
        """Every whole message that has arrived, without waiting. Do not mix it with `receive`."""
        while not self.ended:
            try:
                data = self.socket.recv(1 << 18, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            self.ended = not data
            self._unread += data
        messages, start = [], 0
        while len(self._unread) - start >= _LENGTH.size:
            end = start + _LENGTH.size + _LENGTH.unpack_from(self._unread, start)[0]
            if end > len(self._unread):
                break
            with memoryview(self._unread) as view, view[start + _LENGTH.size : end] as pickled:
                messages.append(pickle.loads(pickled))
            start = end
        del self._unread[:start]
        return messages

    def close(self) -> None:
        self.socket.close()


def socket_pair() -> tuple[Socket, Socket]:
    ours, theirs = socketpair()
    return adopt(ours.detach()), adopt(theirs.detach())


def accept(listener: Socket) -> Socket:
    return adopt(listener._accept()[0])  # type: ignore[attr-defined]


def adopt(descriptor: int) -> Socket:
    connection = Socket(fileno=descriptor)
    connection.setblocking(True)  # A suite may have called socket.setdefaulttimeout.
    os.set_inheritable(descriptor, False)
    return connection


class WorkQueue:
    """Owns the test numbers that wait for one rank. They can be taken back without its help."""

    def __init__(self) -> None:
        self._writer, self.reader = socket_pair()

    def give(self, numbers: Sequence[int]) -> None:
        if self._writer.fileno() >= 0:  # The queue is closed once its rank is gone.
            self._writer.sendall(b"".join(map(_TICKET.pack, numbers)))

    def take_back(self) -> list[int]:
        if self.reader.fileno() < 0:
            return []
        try:
            data = self.reader.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        return [number for (number,) in _TICKET.iter_unpack(data)]

    def close(self) -> None:
        self._writer.close()
        self.reader.close()


def take_ticket(reader: Socket, *, wait: bool) -> int | None:
    try:
        data = reader.recv(_TICKET.size, 0 if wait else socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    if not data:
        raise EOFError
    return int(_TICKET.unpack(data)[0])

"""Tells Ctrl-C, which the whole job gets, from a SIGINT that a process has sent."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Generator


@contextlib.contextmanager
def held() -> Generator[None]:
    """Keep SIGINT waiting, since a handler is not told who sent it. New threads inherit this."""
    can_hold = hasattr(signal, "sigtimedwait") and not is_ignored()
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT] if can_hold else [])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def is_ignored() -> bool:
    """This is so in a script's background job, and in all that it starts."""
    return signal.getsignal(signal.SIGINT) == signal.SIG_IGN


def take(*, counts_ctrl_c: bool) -> bool:
    """Returns whether a SIGINT has been waiting. Only the kernel's have a positive code."""
    found = signal.sigtimedwait([signal.SIGINT], 0) if hasattr(signal, "sigtimedwait") else None
    return found is not None and (counts_ctrl_c or found.si_code <= 0)

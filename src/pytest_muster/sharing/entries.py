"""A run's entry, as JSON. Another user may have written one, so all of it is checked."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from hashlib import sha256
from json import dumps, loads  # A fixture in this process may replace those in the module.
from typing import Any, NamedTuple, TypeVar, get_args

from pytest_muster.history.arguments import without_secrets
from pytest_muster.history.location import is_secret_name, without_passwords
from pytest_muster.scheduling.claims import Amounts, Claim, Resource, ResourceKind, RunBudget, Want

T = TypeVar("T")
SILENCE = 5.0  # A run that has not written for so long is stopped, or its output is blocked.
_LONGEST_TEXT = 200
_LARGEST = 1 << 62


class RunEntry(NamedTuple):
    claim: Claim
    pid: int
    checkout: str
    labels: Mapping[str, str]  # for the names of locks and GPUs
    outside: Mapping[str, tuple[int, int]]  # the least and most that other programs hold, by GPU
    written: float = 0.0  # by the host's clock
    uid: int = 0  # of the file, which its content cannot forge

    def as_of(self, now: float) -> RunEntry:
        is_silent = now > self.written + SILENCE
        return self._replace(claim=self.claim._replace(is_paused=True)) if is_silent else self


def lock_key(name: str) -> str:
    """A lock may be named after a database's URL, so the name itself is never stored."""
    data = _without_credentials(name).encode(errors="backslashreplace")
    return sha256(data).hexdigest()[:16]


def label(text: str) -> str:
    return _without_credentials(without_secrets(text))[:_LONGEST_TEXT]


def _without_credentials(text: str) -> str:
    """Connection strings also come as "host=db password=x" and as "ann:x@db"."""
    text = without_passwords(text)
    for setting in re.finditer(r"([\w.-]+)\s*=", text):
        if is_secret_name(setting[1]) or setting[1].lower() in ("pwd", "pass", "accountkey"):
            text = text[: setting.end()] + "***"
            break
    return text if "://" in text else re.sub(r"(?s):.*@", ":***@", text)


def encode(entry: RunEntry) -> bytes:
    claim, budget = entry.claim, entry.claim.budget
    fields = {
        "pid": entry.pid, "checkout": entry.checkout, "written": entry.written,
        "paused": claim.is_paused, "new": claim.is_new,
        "labels": entry.labels, "outside": entry.outside,
        "budget": budget._replace(cores=sorted(budget.cores)),  # type: ignore[arg-type]
        "working": [*claim.working.items()], "idle": [*claim.idle.items()],
        "wants": [([*amounts.items()], *rest) for amounts, *rest in claim.wants],
    }  # fmt: skip
    return dumps(fields).encode()


def decode(data: bytes, uid: int) -> RunEntry | None:
    """Returns None for anything but an entry."""
    try:
        fields = loads(data)
        slots, memory, gpus, cores, cpu_group, memory_group, physical = fields["budget"]
        budget = RunBudget(
            _count(slots), _count(memory), {_text(gpu): _count(n) for gpu, n in gpus.items()},
            frozenset(map(_count, cores)), _text(cpu_group), _text(memory_group), _count(physical),
        )  # fmt: skip
        claim = Claim(
            budget, _amounts(fields["working"]), _amounts(fields["idle"]),
            tuple(map(_want, fields["wants"])), _of_type(fields["paused"], bool),
            _of_type(fields["new"], bool),
        )  # fmt: skip
        return RunEntry(
            claim,
            _count(fields["pid"]),
            _text(fields["checkout"]),
            {_text(name): _text(text) for name, text in fields["labels"].items()},
            {_text(gpu): (_count(low), _count(up)) for gpu, (low, up) in fields["outside"].items()},
            _moment(fields["written"]),
            uid,
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def _want(fields: Any) -> Want:
    amounts, lacking, since, urgent_since, is_stuck = fields
    urgent_since = None if urgent_since is None else _moment(urgent_since)
    return Want(
        _amounts(amounts),
        _resource(lacking),
        _moment(since),
        urgent_since,
        _of_type(is_stuck, bool),
    )


def _amounts(pairs: Any) -> Amounts:
    return {_resource(resource): _count(amount) for resource, amount in pairs}


def _resource(fields: Any) -> Resource:
    kind, name = fields
    _require(kind in get_args(ResourceKind))
    return Resource(kind, _text(name))


def _count(value: object) -> int:
    _require(0 <= (number := _of_type(value, int)) < _LARGEST)
    return number


def _moment(value: object) -> float:
    _require(math.isfinite(number := _of_type(value, float)))
    return number


def _text(value: object) -> str:
    _require(len(text := _of_type(value, str)) <= _LONGEST_TEXT)
    return text


def _of_type(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError

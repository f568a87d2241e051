"""Makes a metric of what a user passed, or says what is wrong with it."""

from __future__ import annotations

import contextlib
import math
import numbers
import socket
from collections.abc import Mapping
from time import time  # This stays real when a test patches `time.time`.
from typing import Any

from pytest_muster.history.location import without_passwords
from pytest_muster.history.records import Metric

LONGEST_TEXT = 1_000
MOST_LABELS = 32


def make_metric(name: str, value: Any, unit: str | None, labels: Mapping[str, object]) -> Metric:
    __tracebackhide__ = True
    if not _text("name", name).strip():
        raise ValueError("a metric needs a name")
    if len(labels) > MOST_LABELS:
        raise ValueError(f"a metric takes at most {MOST_LABELS} labels; {name} has {len(labels)}")
    plain = {_text("label", key): _label(key, labels[key]) for key in sorted(labels)}
    unit = "" if unit is None else _text("unit", unit)
    return Metric(
        _text("name", name), _number(name, value), unit, plain, time(), socket.gethostname()
    )


def _number(name: str, value: Any) -> float:
    __tracebackhide__ = True
    number = None
    if hasattr(value, "__float__") and not isinstance(value, str | bytes):
        # For an array of several elements, each library raises a different exception.
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            number = float(value.item() if hasattr(value, "item") else value)
    if number is None:
        raise TypeError(f"the metric {name} must be one number, not {value!r:.80}")
    if not math.isfinite(number):
        raise ValueError(f"the metric {name} must be finite, not {number}")
    return number


def _label(key: str, value: object) -> str | float | None:
    """Return a built-in type, because a report is sent between processes."""
    __tracebackhide__ = True
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    return _text(f"label {key}", without_passwords(str(value)))


def _text(role: str, text: object) -> str:
    __tracebackhide__ = True
    if not isinstance(text, str):
        raise TypeError(f"a metric's {role} must be text, not {text!r:.80}")
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"a metric's {role} has {len(text)} characters, of {LONGEST_TEXT} allowed")
    return "".join(text)  # This turns a subclass, such as an enum, into a plain str.

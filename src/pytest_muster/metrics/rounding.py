"""Rounds values for reading, but never so far that different ones look alike."""

from __future__ import annotations

from collections.abc import Collection

_FEWEST_DIGITS, _ALL_DIGITS = 4, 17
_SIZES = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def distinct_figures(values: Collection[float], unit: str) -> dict[float, str]:
    """Return each value with its unit, in the fewest digits that tell all of them apart."""
    for digits in range(_FEWEST_DIGITS, _ALL_DIGITS + 1):
        figures = {value: _figure(value, unit, digits) for value in values}
        if len(set(figures.values())) == len(figures):
            break
    return figures


def percent_change(share: float) -> str:
    """Only a change of nothing reads as +0.0%."""
    return f"{share * 100:+.1g}%" if 0 < abs(share) < 0.0005 else f"{share:+.1%}"


def _figure(value: float, unit: str, digits: int) -> str:
    if unit == "bytes":
        for unit in _SIZES:
            if abs(value) < 1024 or unit == _SIZES[-1]:
                break
            value /= 1024
    if abs(value) < 1e15:  # The whole part is never rounded.
        digits = max(digits, len(f"{abs(value):.0f}"))
    return f"{value:,.{digits}g} {unit}".strip()

"""Hides what may be secret in a command's arguments and in labels, before they are stored."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from pytest_muster.history.location import is_secret_name, without_passwords
from pytest_muster.util.text import file_of

# No name tells that a value is secret, so values are shown only for options known to be harmless.
_HARMLESS = re.compile(
    r"-[kmpcnrW]|--muster-(?!ray-env)[\w-]+|--(?:maxfail|tb|capture|color|durations(?:-min)?"
    r"|deselect|ignore(?:-glob)?|rootdir|confcutdir|basetemp|config-file|import-mode|assert"
    r"|junit-?xml|junit-prefix|show-capture|verbosity|pythonwarnings|log(?:-cli|-file)?-level"
    r"|log-file|numprocesses|dist|timeout(?:-method)?|reruns|cov(?:-report|-config|-fail-under)?)"
)
_SWITCH = re.compile(
    r"-[qvxsl]+|--(?:|muster|pyargs|quiet|verbose|exitfirst|lf|ff|sw|strict-markers|runxfail)"
)
_SHORTEST_SECRET = 8  # Shorter values, such as "1" or "true", are switches.


def without_secrets(text: str) -> str:
    """Hide credentials, and the values of variables that are named like secrets."""
    secrets = [
        value
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_SECRET and is_secret_name(name) and not os.path.exists(value)
    ]
    for value in sorted(secrets, key=len, reverse=True):
        text = text.replace(value, "***")
    return without_passwords(text)


def arguments_to_show(arguments: Iterable[object]) -> list[str]:
    """Return one word for each argument. The words may still have a shell's quotes."""
    shown, option = [], ""
    for argument in map(str, arguments):
        word = argument.strip("'\"")
        parts = re.fullmatch(r"(?s)(--[\w.-]*(?:=|$)|-[qvxsl]+$|-[qvxsl]*[A-Za-z]=?)(.*)", word)
        if parts:
            start, value = parts.groups()
            name = re.sub(r"^-[qvxsl]+(?=[A-Za-z])", "-", start.rstrip("="))
            hidden = _value_to_show(name, value) if value else value
            shown.append(argument if hidden == value else start + hidden)
            option = "" if value or _SWITCH.fullmatch(word) else name
        elif not option or os.path.exists(file_of(word)):
            # An unknown option may be a switch, and then a test's path follows it.
            shown.append(argument)
            option = ""
        else:
            shown.append(_value_to_show(option, argument))
            if _HARMLESS.fullmatch(option) or option in ("-o", "--override-ini"):
                option = ""  # Any other option may take several values.
    return [without_secrets(word) for word in shown]


def _value_to_show(option: str, value: str) -> str:
    if _HARMLESS.fullmatch(option):
        return value
    setting = re.match(r"""['"]?(\w+=)""", value)
    return f"{setting[1]}***" if setting and option in ("-o", "--override-ini") else "***"

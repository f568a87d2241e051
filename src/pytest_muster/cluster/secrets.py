"""Decides which variables may leave the controller's machine."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping

from pytest_muster.history.location import is_secret_name
from pytest_muster.protocol.spec import StartRecipe
from pytest_muster.startup import withheld
from pytest_muster.startup.imports import Import
from pytest_muster.startup.preloading import ImportList

# These are often harmless. They count only here, where the user can overrule a wrong guess.
_DOUBTFUL_NAME = re.compile(
    r"(TOKENS|SECRETS|PASSWORDS|CREDENTIALS?"
    r"|(?<![A-Z])(KEYS?|PASS|PAT|AUTH|AUTHORIZATION|CREDS|DSN|JWT|COOKIES?|WEBHOOK|BEARER)|_PWD"
    r"|CONNECTION_STRING)(?![A-Z])",
    re.IGNORECASE,
)
_VALUE = re.compile(
    r"://[^/\s]*:[^/\s]*@|https?://[^/\s]+@|PRIVATE KEY-----|\bBearer \S"
    r"|(?i:(password|pwd|secret|token|api[_-]?key|signature|\bsig)\"?\s?[=:]\s?\S)"
    r"|(?<![\w/.-])(gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[a-z]-|AKIA|AIza|eyJ)[\w-]{16}"
)
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off")
_SHORTEST_COPY = 8  # A shorter value turns up inside others by chance.


def _looks_secret(name: str, value: str) -> bool:
    is_setting = value.lower() in _SWITCHES or (value.isdigit() and name.upper().endswith("TOKENS"))
    is_suspect = is_secret_name(name) or _DOUBTFUL_NAME.search(name) or _VALUE.search(value)
    return bool(is_suspect) and not is_setting


class Secrets:
    def __init__(self, shell: Mapping[str, str], allowed: Collection[str]) -> None:
        self._allowed = {*allowed, "PYTHONPATH"}  # The import path is sent in any case.
        # A variable such as SSH_AUTH_SOCK or TLS_KEY gives only the path of a secret.
        self._values = [
            value
            for name, value in shell.items()
            if name not in allowed and _looks_secret(name, value)
            if len(value) >= _SHORTEST_COPY and not value.startswith("/")
            if not (value.isalpha() and value.islower())  # A word such as postgres has other uses.
        ]

    def _is_withheld(self, name: str, value: str) -> bool:
        is_copy = any(secret in value for secret in self._values)
        return name not in self._allowed and (is_copy or _looks_secret(name, value))

    def mask(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {
            name: withheld.stand_in(name) if self._is_withheld(name, value) else value
            for name, value in variables.items()
        }

    def imports(self, libraries: ImportList) -> ImportList:
        """Returns the imports before the first one for which the suite has set a secret."""

        def is_plain(each: Import) -> bool:
            return not any(self._is_withheld(n, v) for n, v in each.environment.items() if v)

        return libraries._replace(imports=list(itertools.takewhile(is_plain, libraries.imports)))

    def recipe(self, recipe: StartRecipe) -> StartRecipe:
        learned = recipe.learned and self.imports(recipe.learned)
        return recipe._replace(libraries=self.imports(recipe.libraries), learned=learned)

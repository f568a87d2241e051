"""What a job tells the pytest run of one case, apart from its arguments."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field

_VARIABLE = "MUSTER_CASE"


@dataclass(frozen=True)
class Orders:
    properties: dict[str, str] = field(default_factory=dict)  # for the run's record
    defaults: dict[str, str] = field(default_factory=dict)  # for options that the user left unset
    workers: int | None = None  # beats the ini, but not the command line
    run_ray: bool = False
    markers: dict[str, str] = field(default_factory=dict)  # on the case's line, for all its tests
    file: str = ""
    line: int = 0

    def as_variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def received(cls) -> Orders:
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))

"""Starts the recording in a test's subprocess, and then takes itself out of sight."""

import os
import sys


def _main() -> None:
    folder = os.path.dirname(__file__)
    source, has_path, python_path = os.environ.pop("MUSTER_RECORDING").partition("\n\n")
    if has_path:
        os.environ["PYTHONPATH"] = python_path
    else:
        del os.environ["PYTHONPATH"]
    sys.path.remove(folder)
    exec(source, {})
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # Ours was hiding the user's own.
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _main()

"""From a study's `[model]` table to its back end, importing only the one that it needs."""

import gc
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from defeater.study.model import ModelSpec


def package(spec: ModelSpec) -> ModuleType:
    """It offers `model_files(spec, offered)`, `scorer_files(metric, offered)` and `open_backend(spec, resources)`."""
    return import_module(f"defeater.backends.{spec.kind}")


def import_libraries(spec: ModelSpec) -> None:
    """Ahead of need. A library that is missing is reported when the back end is opened."""
    collecting, turn = gc.isenabled(), sys.getswitchinterval()
    gc.disable()  # collecting would take a fifth of the time, and find nothing
    sys.setswitchinterval(2e-4)  # or the threads that hash weights meanwhile spend theirs waiting
    try:
        with suppress(ImportError):
            import_module(f"defeater.backends.{spec.kind}.model")
    finally:
        sys.setswitchinterval(turn)
        if collecting:
            gc.enable()

"""Preregistered tests of what a sparse-autoencoder feature does."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Loaded on first use, so that importing the package does not import torch.
_HOMES = {
    "freeze": "workflows.freeze",
    "run": "workflows.run",
    "verify": "workflows.verify",
    "load_sae": "sae.loading",
    "LanguageModel": "backends.language.model",
}

__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    pass


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'defeater' has no attribute {name!r}")
    return getattr(import_module(f"defeater.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

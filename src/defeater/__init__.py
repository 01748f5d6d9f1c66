"""Preregistered tests of what a sparse-autoencoder feature does."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from defeater.backends.language.model import LanguageModel as LanguageModel
    from defeater.errors import ChangedError as ChangedError
    from defeater.errors import InputError as InputError
    from defeater.sae.comparison import match_latents as match_latents
    from defeater.sae.comparison import split_latents as split_latents
    from defeater.sae.loading import load_sae as load_sae
    from defeater.workflows.bundle import bundle as bundle
    from defeater.workflows.demo import demo as demo
    from defeater.workflows.error_rates import error_rates as error_rates
    from defeater.workflows.exploratory import run_exploratory as run_exploratory
    from defeater.workflows.explore import explore as explore
    from defeater.workflows.export import export as export
    from defeater.workflows.freeze import freeze as freeze
    from defeater.workflows.init import init as init
    from defeater.workflows.judge import judge as judge
    from defeater.workflows.lab import lab as lab
    from defeater.workflows.pilot import pilot as pilot
    from defeater.workflows.report import report as report
    from defeater.workflows.run import run as run
    from defeater.workflows.stamp import stamp as stamp
    from defeater.workflows.train import train as train
    from defeater.workflows.verify import verify as verify

_WORKFLOWS = "demo init train explore pilot freeze run verify report export bundle stamp judge lab error_rates"

# Loaded on first use, so that importing the package does not import torch.
_HOMES = {name: f"workflows.{name}" for name in _WORKFLOWS.split()} | {
    "run_exploratory": "workflows.exploratory",
    "load_sae": "sae.loading",
    "match_latents": "sae.comparison",
    "split_latents": "sae.comparison",
    "LanguageModel": "backends.language.model",
    "InputError": "errors",
    "ChangedError": "errors",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'defeater' has no attribute {name!r}")
    return getattr(import_module(f"defeater.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

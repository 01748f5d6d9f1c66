"""Hugging Face causal language models. Importing this package does not load torch."""

from collections.abc import Sequence

from defeater.backends.interface import Backend, Resources
from defeater.backends.runtime.files import transformers_files
from defeater.study.language import LanguageSpec, TextClassifier


def model_files(spec: LanguageSpec, offered: Sequence[str]) -> list[str]:
    return transformers_files(offered)


def scorer_files(metric: TextClassifier, offered: Sequence[str]) -> list[str]:
    return transformers_files(offered)


def open_backend(spec: LanguageSpec, resources: Resources) -> Backend:
    from defeater.backends.language.loading import open_model
    from defeater.backends.language.model import LanguageModel

    return LanguageModel(*open_model(spec, resources), spec, resources)

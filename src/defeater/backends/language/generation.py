"""Sampled text under each arm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from defeater.backends.interface import Arm, Exhibit, Readout, Score
from defeater.backends.language.prompts import Prompt, Prompter
from defeater.backends.language.runner import Runner
from defeater.backends.language.sampler import Sampler, stream
from defeater.errors import InputError
from defeater.study.language import Contrast, Function, Sampling, TextClassifier, WordList

_FOR_READING = Sampling(tokens=16, top_k=40)  # text that nothing scores


def sampling_of(readout: Readout) -> Sampling | None:
    """How the readout samples text, if it does."""
    if not isinstance(readout, Score | Exhibit):
        return None
    if isinstance(readout.metric, WordList | TextClassifier | Function):
        return readout.metric.sampling
    if not isinstance(readout.metric, Contrast):
        raise InputError(
            f"the metric {readout.metric.kind!r} scores pictures, and this is a language model",
            'Choose "contrast", "words", "classifier" or "function".',
            field="metric.kind",
        )
    return _FOR_READING if isinstance(readout, Exhibit) else None


@dataclass(frozen=True)
class Replies:
    """By arm, item and seed."""

    tokens: np.ndarray  # and step; -1 from the end of the text on
    broken: np.ndarray  # whether a logit was not finite on the way

    def texts(self, prompter: Prompter, prompts: Sequence[Prompt]) -> np.ndarray:
        texts = np.empty(self.broken.shape, object)
        for index, prompt in enumerate(prompts):
            replies = [row[row >= 0].tolist() for row in self.tokens[:, index].reshape(-1, self.tokens.shape[-1])]
            texts[:, index] = np.array(prompter.continuations(prompt, replies), object).reshape(len(texts), -1)
        return texts


class Writer:
    def __init__(self, model: Any, prompter: Prompter) -> None:
        ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        self.endings = {prompter.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        # An output layer is often padded past the last token that has any text.
        self.unwritten = set(range(len(prompter.tokenizer), prompter.vocabulary))
        self.special = {token for token in self.endings | prompter.special if token < prompter.vocabulary}

    def write(
        self,
        runner: Runner,
        prompts: Sequence[Prompt],
        arms: Sequence[Arm],
        seeds: Sequence[int],
        sampling: Sampling,
        endless: bool = False,
    ) -> Replies:
        """With `endless`, no special token is ever chosen, so every text runs to its full length."""
        banned = self.unwritten | self.special if endless else self.unwritten

        def sampler(some: Sequence[Prompt], copies: Sequence[int]) -> Sampler:
            streams = [[stream(prompt.item, seed) for seed in copies] for prompt in some]
            return Sampler(sampling, streams, self.endings, banned)

        return Replies(*runner.sample(prompts, arms, seeds, sampling.tokens, sampler))

"""Scores for sampled text: a word list, a classifier, or the caller's own function."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

from defeater.backends.interface import Resources
from defeater.backends.runtime.batching import in_batches
from defeater.backends.runtime.weights import load_network, load_tokenizer, loading
from defeater.errors import InputError, blaming, nearest
from defeater.study.language import Function, TextClassifier, WordList
from defeater.study.words import any_of

Scorer = Callable[[list[str], list[str]], Sequence[float] | np.ndarray]  # prompts and continuations to scores

_CLASSIFIER_TOKENS = 4096


def open_scorer(metric: WordList | TextClassifier | Function, resources: Resources, device: torch.device) -> Scorer:
    if isinstance(metric, WordList):
        target, contrast = any_of(metric.target), any_of(metric.contrast)
        return lambda _, texts: [bool(target.search(text)) - bool(contrast.search(text)) for text in texts]
    if isinstance(metric, TextClassifier):
        with blaming(field="metric.source"), loading(metric.source):
            return Classifier(resources.folders[metric.source], metric.label, device)
    if resources.scorer is None:
        raise InputError(
            f"the study is scored by the function {metric.name!r}, which was not handed over",
            "A study file runs no code by itself. Pass the function as `scorer`.",
            field="metric.name",
        )
    return _checked(resources.scorer, metric.name)


def _checked(function: Scorer, name: str) -> Scorer:
    def score(prompts: list[str], texts: list[str]) -> np.ndarray:
        try:
            scores = np.array([float(value) for value in function(prompts, texts)])
        except Exception as error:
            raise InputError(
                f"the function {name!r} failed ({type(error).__name__}: {error})",
                "It takes a list of prompts and a list of continuations, and returns one number for each.",
                field="metric.name",
            ) from error
        if len(scores) != len(texts):
            raise InputError(
                f"the function {name!r} returned {len(scores)} scores for {len(texts)} texts",
                "Return one number for each.",
                field="metric.name",
            )
        return scores

    return score


class Classifier:
    """The probability of one label. A text too long for the classifier gets the mean over its windows."""

    def __init__(self, folder: Path, label: str, device: torch.device) -> None:
        kind = transformers.AutoModelForSequenceClassification
        self.model = load_network(kind, folder, "float32", device, trust_remote_code=False)
        self.tokenizer = load_tokenizer(folder)
        config = self.model.config
        labels = {name: index for index, name in config.id2label.items()}
        if label not in labels:
            raise InputError(
                f"the classifier has no label {label!r}",
                f"{nearest(label, labels)}Its labels are: {', '.join(labels)}.",
                field="metric.label",
            )
        self.label = labels[label]
        self.exclusive = len(labels) > 1 and config.problem_type != "multi_label_classification"
        # Some encoders count positions from 2.
        self.window = min(self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", 514) - 2)

    def __call__(self, prompts: list[str], texts: list[str]) -> np.ndarray:
        distinct = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        encoded = self.tokenizer(list(distinct), return_special_tokens_mask=True, verbose=False)
        by_text = list(map(self._windows, encoded["input_ids"], encoded["special_tokens_mask"]))
        windows = [window for own in by_text for window in own]
        scores = np.empty(len(windows))
        # Windows of one length run together, so that no padding can reach a score.
        lengths = np.array([len(window) for window in windows])
        for length in np.unique(lengths):
            rows = np.flatnonzero(lengths == length)
            scores[rows] = self._read(torch.tensor([windows[row] for row in rows]))
        owners = np.repeat(np.arange(len(by_text)), [len(own) for own in by_text])
        return (np.bincount(owners, scores) / np.bincount(owners))[[distinct[text] for text in texts]]

    def _windows(self, ids: list[int], added: list[int]) -> list[list[int]]:
        """Each between the special tokens that the whole text had."""
        if len(ids) <= self.window:
            return [ids or [self.tokenizer.eos_token_id]]
        start, stop = added.index(0), len(ids) - added[::-1].index(0)
        room = self.window - len(ids) + stop - start
        return [ids[:start] + ids[at : min(at + room, stop)] + ids[stop:] for at in range(start, stop, room)]

    def _read(self, ids: torch.Tensor) -> np.ndarray:
        def work(part: slice) -> np.ndarray:
            batch = ids[part].to(self.model.device)
            logits = self.model(input_ids=batch, attention_mask=torch.ones_like(batch)).logits
            logits = logits.where(logits.isfinite().all(-1, keepdim=True), torch.nan)
            return (logits.softmax(-1) if self.exclusive else logits.sigmoid())[:, self.label].cpu().numpy()

        return np.concatenate(list(in_batches([ids.shape[1]] * len(ids), _CLASSIFIER_TOKENS, work)))

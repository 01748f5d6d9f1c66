"""A language model that can be steered, read and sampled from Python."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from defeater.backends.interface import UNSTEERED, Add, Arm, Exhibit, LogProbs, Resources
from defeater.backends.language.engine import Engine
from defeater.backends.language.loading import open_model
from defeater.backends.language.prompts import Prompt
from defeater.backends.language.proof import Job
from defeater.backends.language.readings import Reading
from defeater.backends.runtime.files import transformers_files
from defeater.errors import InputError
from defeater.record.hub import locate
from defeater.study.item import Item
from defeater.study.language import Function, LanguageSpec, Sampling
from defeater.study.positions import Positions
from defeater.study.section import Seed


class LanguageModel(Engine):
    """Any Hugging Face causal language model: `LanguageModel.load(source)` or `LanguageModel(model, tokenizer)`."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        spec: LanguageSpec | None = None,
        resources: Resources | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are as for `load`, but the model keeps its own dtype and attention kernel."""
        spec = spec or _valid(LanguageSpec, {"source": model.name_or_path or "-", **settings}, "settings")
        super().__init__(model, tokenizer, spec, resources or Resources({}))

    @classmethod
    def load(cls, source: Any, *, device: str | None = None, **settings: Any) -> Self:
        """From a hub id or a folder. `settings` are the keys of a study's `[model]` table, such as `dtype` or `chat`.

        `device` is CUDA if there is one, unless it is named. "auto" spreads the layers over all devices.
        """
        if "dtype" in settings:
            settings["dtype"] = str(settings["dtype"]).removeprefix("torch.")
        spec = _valid(LanguageSpec, {"source": str(source), **settings}, "settings")
        resources = Resources({spec.source: locate(spec.source, transformers_files, spec.revision).folder}, device)
        return cls(*open_model(spec, resources), spec, resources)

    def sweep(
        self, prompts: Sequence[str], site: str, vectors: Any, positions: Any = "last", *, answers: Sequence[str]
    ) -> Tensor:
        """Each answer's log-probability `[arm, prompt, answer]`, with each row of `vectors` added at the site."""
        arms = _arms(site, vectors, positions, reply=False)
        [scores] = self.measure(_items(prompts), arms, [LogProbs(tuple(_texts(answers, "answers")))])
        return torch.from_numpy(scores[:, :, 0]).float()

    def generate(
        self,
        prompts: Sequence[str],
        site: str | None = None,
        vectors: Any = None,
        positions: Any = "last",
        *,
        reply: bool = False,
        seed: int = 0,
        **sampling: Any,
    ) -> list[list[str]]:
        """Continuations `[arm][prompt]`, with each row of `vectors` added at the site. With none, one unsteered arm.

        `reply` goes on editing each sampled token. `sampling` takes `tokens`, `temperature`, `top_k` and `top_p`.
        """
        if (site is None) != (vectors is None):
            raise InputError("an edit needs both a site and vectors", "Give both, or neither.")
        arms = [UNSTEERED] if site is None else _arms(site, vectors, positions, reply)
        items, settings = _items(prompts), _valid(Sampling, sampling, "sampling")
        seeds = [_valid(Seed, seed, "seed")]
        [texts] = self.measure(items, arms, [Exhibit(Function(name="-", sampling=settings))], seeds)
        return texts[:, :, 0].tolist()

    def chosen(self, prompt: str, positions: Any) -> list[tuple[int, str]]:
        """The index and text of each token that `positions` names."""
        [tokenized] = self._prompter.prompts(_items([prompt]))
        indices = tokenized.chosen(_valid(Positions, positions, "positions"))
        return list(zip(indices, self._prompter.labels([tokenized.ids[index] for index in indices]), strict=True))

    @property
    def start(self) -> list[int]:
        """The start token that prompts get, or nothing. Rows of training text begin with the same."""
        return self._prompter.start

    @property
    def special_ids(self) -> frozenset[int]:
        return self._prompter.special

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """With no special tokens and no chat template."""
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def read(self, token_ids: Any, sites: Sequence[str]) -> list[Tensor]:
        """Float32 activations `[row, position, d]` at each site. Nothing past the last site is run."""
        rows = torch.as_tensor(token_ids).tolist()
        prompts = [Prompt(Item(f"row {index}", ""), ids) for index, ids in enumerate(rows)]
        batches = [activations for _, activations in self._trace(prompts, sites, "every")]
        return [torch.cat(parts).unflatten(0, (len(rows), -1)) for parts in zip(*batches, strict=True)]

    def sample_corpus(self, rows: int, length: int, seed: int, start: int = 0) -> Tensor:
        """Rows `start` to `start + rows` of the model's own text, as token ids `[row, length]`.

        A row depends on the seed and its number alone. It begins with `self.start` and has no other special token.
        """
        self._mount()
        opener = self._prompter.opener
        prompt = Prompt(Item(f"corpus {seed}", ""), self.tokenize(["\n"])[0] if opener is None else [opener])
        sampling, numbers = Sampling.model_construct(tokens=length - len(self.start)), range(start, start + rows)
        self._prompter.fit(prompt, sampling.tokens)
        with self._arithmetic():
            runner = self._referee.runner(Job(Reading(self._prompter, [prompt], []), [UNSTEERED], sampling.tokens))
            replies = self._writer.write(runner, [prompt], [UNSTEERED], numbers, sampling, endless=True)
        if replies.broken.any():
            raise InputError("the model's logits are not finite", "Use float32.", field="model.dtype")
        return torch.from_numpy(np.hstack([np.tile(np.array(self.start, int), (rows, 1)), replies.tokens[0, 0]]))


_adapter = cache(TypeAdapter)


def _valid(kind: Any, value: Any, name: str) -> Any:
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0]) if first["loc"] and kind is not Positions else name
        raise InputError(f"{first['input']!r} is refused", f"{first['msg']}.", field=field) from None


def _texts(texts: Sequence[str], name: str) -> list[str]:
    return _valid(list[str], [texts] if isinstance(texts, str) else texts, name)


def _items(prompts: Sequence[str]) -> list[Item]:
    # Named by their text, which also seeds their noise, so that no result depends on their order.
    return [Item(prompt, prompt) for prompt in _texts(prompts, "prompts")]


def _arms(site: str, vectors: Any, positions: Any, reply: bool) -> list[Arm]:
    rows = torch.atleast_2d(torch.as_tensor(vectors).detach().float()).cpu().numpy()
    if rows.ndim != 2:
        raise InputError(f"they have shape {rows.shape}", "Give one row for each arm: [arms, d].", field="vectors")
    where = _valid(Positions, positions, "positions")
    return [Arm(str(index), (Add(site, where, row, reply),)) for index, row in enumerate(rows)]

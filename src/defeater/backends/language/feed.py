"""What feeds an SAE's training on text: activations, one buffer at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from defeater.backends.runtime.buffers import gathered
from defeater.backends.runtime.hooks import twin, visiting
from defeater.errors import InputError
from defeater.progress import log
from defeater.sae.family import Fill
from defeater.study.corpus import Diet, is_held_out
from defeater.study.sae import Recipe

if TYPE_CHECKING:
    from defeater.backends.language.model import LanguageModel

_TOKENS_AT_ONCE = {"cpu": 2048, "cuda": 32_768}
_DOCUMENTS_AT_ONCE = 256


def _checking_positions(recipe: Recipe) -> int:
    return min(max(recipe.tokens // 16, 512), 16_384)


class TextFeed:
    """Rows of general text, with every task prompt in each buffer. The first rows are kept back for checking."""

    def __init__(self, model: "LanguageModel", sites: Sequence[str], diet: Diet) -> None:
        recipe = diet.recipe
        if model.context and recipe.context > model.context:
            cause = f"rows of {recipe.context} tokens overrun the model's context of {model.context}"
            raise InputError(cause, "Lower `context`.")
        self._model, self._recipe, self._sites = model, recipe, sites
        self._diet, self._network = diet, twin(model.model)
        self._rows_at_once = max(1, _TOKENS_AT_ONCE.get(model.device.type, 2048) // recipe.context)
        self.start_token, self.context = bool(model.start), recipe.context

        wanted = max(1, _checking_positions(recipe) // recipe.context)
        if not recipe.corpus:
            self._checking_rows = self._sample(0, wanted)
            self._kept_back = wanted
            return
        opening = list(islice(self._packed(), 5 * wanted))
        if len(opening) < 5:
            raise InputError(f"the corpus fills fewer than five rows of {recipe.context} tokens", "Give more text.")
        self._kept_back = len(opening) // 5
        self._checking_rows = torch.tensor(opening[: self._kept_back])

    def fills(self, first: int) -> Iterator[list[Fill]]:
        task = self._task_activations()
        for rows in self._rounds(first):
            yield self._fill(rows, task)

    def checking(self) -> list[Tensor]:
        """By site, the activations `[position, d]` of the rows that were kept back."""
        usable = self._usable(self._checking_rows)
        return [site[usable.to(site.device)] for site in self._model.read(self._checking_rows, self._sites)]

    @torch.no_grad()
    def loss(self, site: str | None = None, change: Callable[[Tensor], Tensor] | None = None) -> float:
        """The cross-entropy of a quarter of those rows, with `change` applied at their usable positions."""
        total, scored = 0.0, 0
        quarter = self._checking_rows[: max(4, len(self._checking_rows) // 4)]
        for rows in quarter.split(max(1, self._rows_at_once // 16)):
            rows = rows.to(self._model.device)
            usable = self._usable(rows)

            def visit(seen: Tensor, written: Tensor, usable: Tensor = usable) -> Tensor:
                assert change is not None
                shift = (change(seen.float()) - seen.float()) * usable[..., None].to(seen.device)
                return (written.float() + shift).to(written.dtype)

            with visiting(self._network, [(site, visit)] if site else []):
                logits = self._network(input_ids=rows, use_cache=False).logits
            asked = usable[:, :-1].to(logits.device)
            following = rows[:, 1:].to(logits.device)[asked]
            total += float(torch.nn.functional.cross_entropy(logits[:, :-1][asked].float(), following, reduction="sum"))
            scored += len(following)
        return total / max(1, scored)

    def _rounds(self, first: int) -> Iterator[Tensor]:
        recipe = self._recipe
        size = max(1, recipe.tokens // recipe.context // recipe.fills)
        if not recipe.corpus:
            yield from (self._sample(self._kept_back + number * size, size) for number in count(first))
        yield from map(torch.tensor, islice(self._corpus_rounds(size), first, None))

    def _corpus_rounds(self, size: int) -> Iterator[list[list[int]]]:
        def again() -> Iterator[list[int]]:
            log.warning(f"The corpus holds fewer than the {self._recipe.tokens:,} tokens asked for, and is reused.")
            while True:
                yield from islice(self._packed(), self._kept_back, None)

        once = islice(self._packed(), self._kept_back, None)
        rows = list(islice(once, size))
        # A corpus that fits in one buffer needs no second reading.
        rest = chain(once, again())
        if len(rows) < size:
            log.warning(f"The corpus holds only {len(rows) * self._recipe.context:,} tokens to train on.")
        while True:
            yield rows
            rows = rows if len(rows) < size else list(islice(rest, size))

    def _packed(self) -> Iterator[list[int]]:
        """The documents end to end, a line break after each, cut into rows."""
        start = list(self._model.start)
        room, waiting = self._recipe.context - len(start), list[int]()
        texts = self._diet.documents()
        while batch := [f"{text}\n" for text in islice(texts, _DOCUMENTS_AT_ONCE)]:
            waiting += chain.from_iterable(self._model.tokenize(batch))
            used = len(waiting) // room * room
            yield from (start + waiting[at : at + room] for at in range(0, used, room))
            waiting = waiting[used:]

    def _sample(self, start: int, size: int) -> Tensor:
        rows = self._model.sample_corpus(size, self._recipe.context, self._recipe.data_seed, start=start)
        if not self._diet.held_out:
            return rows
        texts = self._model.tokenizer.batch_decode(rows, skip_special_tokens=True)
        return rows[torch.tensor([not is_held_out(text, self._diet.held_out) for text in texts])]

    def _usable(self, rows: Tensor) -> Tensor:
        usable = ~torch.isin(rows, torch.tensor(sorted(self._model.special_ids), dtype=torch.long, device=rows.device))
        usable[:, 0] = False
        return usable

    def _task_activations(self) -> tuple[list[Tensor], Tensor] | None:
        if not self._diet.task_items:
            return None
        traces, weights = [], []
        for trace in self._model.trace(self._diet.task_items, self._sites, "all"):
            traces.append(trace.activations)
            weights += [1] * (len(trace.labels) - 1) + [self._recipe.last_weight] * bool(trace.labels)
            if len(weights) > self._recipe.buffer:
                cause = f"the task prompts have more tokens than the buffer's {self._recipe.buffer:,}"
                raise InputError(cause, "Raise `buffer`, or give fewer task prompts.")
        return [torch.cat(site) for site in zip(*traces, strict=True)], torch.tensor(weights, dtype=torch.long)

    def _fill(self, rows: Tensor, task: tuple[list[Tensor], Tensor] | None) -> list[Fill]:
        weights = self._usable(rows).flatten().long()
        parts: Iterator[list[Tensor]] = (
            [site.flatten(0, 1) for site in self._model.read(chunk, self._sites)]
            for chunk in rows.split(self._rows_at_once)
        )
        if task:
            parts, weights = chain(parts, [task[0]]), torch.cat([weights, task[1]])
        return [Fill.of(site, weights, has_outliers=True) for site in gathered(parts, len(weights))]

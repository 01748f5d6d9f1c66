"""Text into tokens, and positions into indices of those tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from jinja2 import TemplateError

from defeater.errors import InputError, nearest
from defeater.study.item import Item
from defeater.study.language import LanguageSpec
from defeater.study.positions import Positions, Region, Span

# Some chat templates write today's date, which would make a frozen study drift.
_TODAY = date(2024, 7, 26)
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARK = "\ue000"


@dataclass(frozen=True)
class Prompt:
    """An item as the model sees it."""

    item: Item
    ids: Sequence[int]
    special: frozenset[int] = frozenset()
    text: str = ""  # with the chat template around it
    spans: Sequence[tuple[int, int]] = ()  # each token's characters in `text`
    content: tuple[int, int] = (0, 0)  # the characters that the item itself supplied

    def refusal(self, cause: str, fix: str) -> InputError:
        return InputError(f"item {self.item.id[:60]!r} {cause}", fix)

    def chosen(self, positions: Positions) -> list[int]:
        """The indices that `positions` names, in order. Never empty."""
        found = self.matching(positions)
        if not found:
            raise self.refusal(
                f"has no token at positions {positions!r}",
                'Lengthen the prompt, or choose other positions: "all" leaves out the first and special tokens.',
            )
        return found

    def matching(self, positions: Positions) -> list[int]:
        every = range(len(self.ids))
        match positions:
            case "last":
                return [every[-1]]
            case "every":
                return list(every)
            case "all":
                return [at for at in every[1:] if self.ids[at] not in self.special]
            case "content":
                return sorted(set(self._covering(*self.content)) & set(self.matching("all")))
            case "template":
                return sorted(set(every[1:]) - set(self._covering(*self.content)))
            case Span():
                return self._within(self._span(positions), 0)
            case Region():
                raise InputError("rows, columns and steps are positions in a picture", "Choose tokens instead.")
            case tuple():
                return sorted({every[at] for at in self._within(positions, -len(every))})
        raise InputError(
            f"{positions!r} names no positions", 'Choose "last", "all", "every", "content", "template" or indices.'
        )

    def _within(self, indices: Sequence[int], lowest: int) -> list[int]:
        if outside := [at for at in indices if not lowest <= at < len(self.ids)]:
            raise self.refusal(f"has {len(self.ids)} tokens, so no position {outside[0]}", "Choose one that it has.")
        return list(indices)

    def _span(self, span: Span) -> list[int]:
        columns = self.item.columns
        if span.column and span.column not in columns:
            raise self.refusal(f"has no column {span.column!r}", f"{nearest(span.column, columns)}Add it to the table.")
        piece = columns[span.column] if span.column else span.text
        start = self.text.rfind(piece, *self.content) if piece else -1
        if not piece or start < 0:
            raise self.refusal(f"does not contain {piece!r}", "A span must match the prompt letter for letter.")
        found = self._covering(start, start + len(piece))
        return [at + span.offset for at in {"all": found, "first": found[:1], "last": found[-1:]}[span.part]]

    def _covering(self, start: int, stop: int) -> list[int]:
        if not self.spans:
            raise InputError("this tokenizer cannot say which text a token covers", "Give positions as indices.")
        # Some tokenizers report a token that is only white space as an empty span at its end.
        return [
            at
            for at, (left, right) in enumerate(self.spans)
            if (left < stop and right > start) or start < left == right <= stop
        ]


class Prompter:
    """The one place where special tokens are added, so that training, calibration and test agree."""

    def __init__(self, tokenizer: Any, spec: LanguageSpec, context: int | None, vocabulary: int) -> None:
        self.tokenizer, self.spec, self.context, self.vocabulary = tokenizer, spec, context, vocabulary
        if spec.chat and not tokenizer.chat_template:
            raise InputError("this tokenizer has no chat template", "Set chat = false.", field="model.chat")
        if spec.system and not spec.chat:
            raise InputError("a system prompt needs the chat template", "Set chat = true.", field="model.system")
        self.opener: int | None = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        unknown = {tokenizer.unk_token_id} - {tokenizer.bos_token_id, tokenizer.eos_token_id}
        self.special = frozenset((added | set(tokenizer.all_special_ids)) - unknown)
        by_default = tokenizer("a")["input_ids"][:1] == [self.opener]
        wanted = by_default if spec.start_token is None else spec.start_token
        if wanted and self.opener is None:
            raise InputError("this tokenizer has no start token", "Set it to false.", field="model.start_token")
        self.start = [self.opener] if wanted and self.opener is not None else []
        self._answers: dict[str, tuple[int, ...]] = {}
        self._labels: dict[int, str] = {}

    def prompts(self, items: Sequence[Item]) -> list[Prompt]:
        if not items:
            return []
        spec = self.spec
        texts = [self._wrapped(item.prompt) for item in items]
        before, _, after = self._wrapped(_MARK).partition(_MARK)
        # A chat template writes its own special tokens.
        by_default = not spec.chat and spec.start_token is None
        encoded = self.tokenizer(texts, add_special_tokens=by_default, return_offsets_mapping=True, verbose=False)
        prompts = []
        for index, (item, text) in enumerate(zip(items, texts, strict=True)):
            ids = encoded["input_ids"][index]
            spans = encoded["offset_mapping"][index] if "offset_mapping" in encoded else []
            if spec.start_token and ids[:1] != self.start:
                ids, spans = self.start + ids, spans and [(0, 0), *spans]
            prompts.append(Prompt(item, ids, self.special, text, spans, (len(before), len(text) - len(after))))
            if not item.prompt or not ids:
                raise prompts[-1].refusal("is empty", "Write a prompt, or remove the item.")
        return prompts

    def answer(self, text: str) -> tuple[int, ...]:
        """Encoded apart from the prompt: the tokens of joined text need not split at the join."""
        if text not in self._answers:
            ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            if not ids:
                raise InputError(f"the answer {text!r} has no tokens", "Write an answer, or remove it.")
            self._known(ids)
            self._answers[text] = tuple(ids)
        return self._answers[text]

    def labels(self, ids: Sequence[int]) -> list[str]:
        for token in set(ids) - self._labels.keys():
            self._labels[token] = self.tokenizer.decode([token], clean_up_tokenization_spaces=False)
        return [self._labels[token] for token in ids]

    def fit(self, prompt: Prompt, following: int) -> None:
        """Refuse a prompt that leaves no room for `following` tokens, the last of which is never fed back."""
        self._known(prompt.ids)
        if self.context and len(prompt.ids) + max(following - 1, 0) > self.context:
            raise prompt.refusal(
                f"has {len(prompt.ids):,} tokens{f' and {following:,} to follow' if following > 1 else ''}, "
                f"but the model's context holds {self.context:,}",
                "Shorten it: nothing is ever cut off silently.",
            )

    def continuations(self, prompt: Prompt, replies: Sequence[Sequence[int]]) -> list[str]:
        # Decoded after the prompt's end, since some tokenizers drop a space at the start of a text.
        tail = [] if self.spec.chat else list(prompt.ids[-4:])
        before, *texts = self.tokenizer.batch_decode(
            [tail, *([*tail, *reply] for reply in replies)],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        return [text[len(before) :] for text in texts]

    def _known(self, ids: Sequence[int]) -> None:
        if max(ids) >= self.vocabulary:
            raise InputError(
                f"the tokenizer gives token {max(ids):,}, but the model knows {self.vocabulary:,}",
                "Use the tokenizer that the model was trained with.",
            )

    def _wrapped(self, prompt: str) -> str:
        if not self.spec.chat:
            return prompt
        turns = [{"role": "system", "content": self.spec.system}] if self.spec.system else []
        try:
            return self.tokenizer.apply_chat_template(
                [*turns, {"role": "user", "content": prompt}],
                tokenize=False,
                add_generation_prompt=True,
                chat_template=_NOW.sub(lambda call: repr(_TODAY.strftime(call[2])), self.tokenizer.get_chat_template()),
            )
        except TemplateError as error:
            raise InputError(
                f"the chat template refuses the conversation ({error})",
                "If it has no system role, remove the system prompt.",
                field="model.chat",
            ) from error

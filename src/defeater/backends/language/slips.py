"""Likely slips in prompts and answers. Text is scored exactly as written, so these are warnings, never repairs."""

from collections.abc import Iterator, Sequence

from defeater.backends.language.prompts import Prompt, Prompter


def slips(prompter: Prompter, prompts: Sequence[Prompt], answers: Sequence[Sequence[str]]) -> list[str]:
    """One line for each kind of slip, with its first case. `answers` are by prompt."""
    cases: dict[str, list[str]] = {}
    for prompt, own in zip(prompts, answers, strict=True):
        for kind, detail in _slips(prompter, prompt, own):
            cases.setdefault(kind, []).append(f"item {prompt.item.id!r}{detail}")
    return [f"{kind}: {first}{f', and {len(rest)} more' if rest else ''}" for kind, (first, *rest) in cases.items()]


def _slips(prompter: Prompter, prompt: Prompt, answers: Sequence[str]) -> Iterator[tuple[str, str]]:
    end = prompt.text[-1]
    if end == " ":
        yield "A prompt ends with a space, which most tokenizers expect at the start of the answer instead", ""
    if prompt.item.prompt not in prompt.text:
        yield "The chat template trims or rewrites a prompt", ""
    if list(prompt.ids[:2]) == [prompter.opener] * 2:
        yield "A prompt has two start tokens", ""
    unknown = prompter.tokenizer.unk_token_id
    for answer in answers:
        ids = prompter.answer(answer)
        runs_on = end.isascii() and (end.isalnum() or end in ".,:;!?") and answer[0].isascii() and answer[0].isalnum()
        if runs_on and not prompter.spec.chat:
            yield "An answer has no leading space, so it runs on from the prompt", f" with {answer!r}"
        if answer.endswith(" "):
            yield "An answer ends with a space, which is scored as part of it", f" with {answer!r}"
        if unknown in ids and unknown not in prompter.special:
            yield "The tokenizer does not know part of an answer", f" with {answer!r}"

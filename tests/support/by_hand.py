"""Steering done the slow and obvious way, one sequence at a time, sharing no code with the engine."""

from contextlib import ExitStack, contextmanager

import numpy as np
import torch

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def blocks(model):
    for stack in ("transformer.h", "gpt_neox.layers", "model.layers", "model.decoder.layers", "backbone.layers"):
        if any(name == stack for name, _ in model.named_modules()):
            return [f"{stack}.{index}" for index in range(len(model.get_submodule(stack)))]
    raise LookupError(type(model))


def indices(length, positions):
    return {"last": [length - 1], "all": list(range(1, length))}.get(positions) or [at % length for at in positions]


@contextmanager
def hooked(model, changes):
    """Each change is a module path and a function from its output `[position, d]` to the new one."""

    def hook(change):
        def apply(module, args, output):
            if isinstance(output, tuple):
                return (change(output[0][0].clone())[None], *output[1:])
            return change(output[0].clone())[None]

        return apply

    with ExitStack() as stack:
        for path, change in changes:
            stack.enter_context(model.get_submodule(path).register_forward_hook(hook(change)))
        yield


def adding(vector, at):
    def change(hidden):
        hidden[at] += torch.as_tensor(vector).to(hidden)
        return hidden

    return change


def log_probs(model, ids, changes=()):
    """`[position, vocabulary]`"""
    with hooked(model, changes), torch.no_grad():
        logits = model(torch.tensor([ids], device=model.device), use_cache=False).logits
    return logits[0].double().log_softmax(-1).cpu()


def answer(model, prompt, ids, changes=()):
    table = log_probs(model, [*prompt, *ids[:-1]], changes)
    return sum(table[len(prompt) - 1 + at, token].item() for at, token in enumerate(ids))


def output_of(model, ids, path, changes=()):
    kept = []
    log_probs(model, ids, [*changes, (path, lambda hidden: kept.append(hidden) or hidden)])
    return kept[0].cpu()


def sweep(model, tokenizer, prompts, site, vectors, positions, answers):
    scores = np.empty((len(vectors), len(prompts), len(answers)))
    for arm, item, column in np.ndindex(scores.shape):
        ids = tokenizer(prompts[item])["input_ids"]
        change = site, adding(vectors[arm], indices(len(ids), positions))
        scores[arm, item, column] = answer(
            model, ids, tokenizer.encode(answers[column], add_special_tokens=False), [change]
        )
    return scores


def greedy(model, ids, steps, site, vector, positions, reply):
    """With no cache: the whole text again for each token."""
    text = list(ids)
    for _ in range(steps):
        at = indices(len(ids), positions) + (list(range(len(ids), len(text))) if reply else [])
        text.append(int(log_probs(model, text, [(site, adding(vector, at))])[-1].argmax()))
        if text[-1] == model.config.eos_token_id:
            break
    return text[len(ids) :]

"""Sampling under an edit, and sampling a corpus, beside `model.generate` with a hook."""

import torch

from benchmarks.harness import Comparison, main, stopwatch
from benchmarks.language_models import Workload, best_batch, llama_8b, steered, workload
from defeater import LanguageModel

TOKENS = 24
_COMPARED = 4  # tokens of greedy text; sampled text differs by the random numbers alone


def compare(job: Workload, sizes: tuple[int, ...]) -> Comparison:
    lm, device = job.lm, job.lm.device.type

    def ours(arms: int, **sampling) -> list[list[str]]:
        return lm.generate(job.prompts, job.site, job.vectors[:arms], "all", reply=True, **sampling)

    def hooked(arms: int, tokens: int, **sampling) -> torch.Tensor:
        ids, vectors = job.rows(arms)
        with steered(job, vectors, "all"):
            mask = torch.ones_like(ids)
            made = lm.model.generate(ids, attention_mask=mask, max_new_tokens=tokens, pad_token_id=0, **sampling)
        return made[:, ids.shape[1] :]

    [greedy] = ours(1, tokens=_COMPARED, temperature=0)
    expected = lm.tokenizer.batch_decode(hooked(1, _COMPARED, do_sample=False), skip_special_tokens=True)
    same = sum(one.split() == other.split() for one, other in zip(greedy, expected, strict=True))
    seconds, _ = stopwatch(lambda: ours(len(job.vectors), tokens=TOKENS), device, 2 if device == "cuda" else 1)
    peer, _ = best_batch(job, lambda arms: hooked(arms, TOKENS, do_sample=True, top_k=0), sizes, repeats=1)
    return Comparison(
        f"steered sampling, {job.name}, {len(job.prompts)} x {job.ids.shape[1]} + {TOKENS} tokens, "
        f"{len(job.vectors)} arms",
        seconds,
        {"generate with a hook": peer},
        goal="2x",
        note=f"{same} of {len(greedy)} greedy texts equal",
    )


def corpus(lm: LanguageModel, rows: int, length: int = 32) -> Comparison:
    seconds, _ = stopwatch(lambda: lm.sample_corpus(rows, length, seed=0))
    start = torch.full((rows, 1), lm.tokenizer.bos_token_id)
    options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": True, "top_k": 0, "pad_token_id": 0}
    peer, _ = stopwatch(lambda: lm.model.generate(start, attention_mask=torch.ones_like(start), **options))
    return Comparison(f"corpus, distilgpt2, {rows} x {length} tokens", seconds, {"generate": peer}, goal="2x")


def run(device: str, quick: bool) -> list[Comparison]:
    if device.startswith("cuda"):
        return [compare(workload("Llama-8B shape, layer 19", llama_8b(device), "model.layers.19", 32, 64), (32, 64))]
    small = LanguageModel.load("distilbert/distilgpt2", device=device)
    results = [compare(workload("distilgpt2, block 3", small, "transformer.h.3", 16, 16), (8,))]
    if not quick:
        gpt2 = LanguageModel.load("openai-community/gpt2", device=device)
        results += [compare(workload("GPT-2, block 8", gpt2, "transformer.h.8", 16, 16), (4, 8)), corpus(small, 256)]
    return results


if __name__ == "__main__":
    main(run)

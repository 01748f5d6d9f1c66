"""Models, prompts and the plain steering hook that the language benchmarks share."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.harness import stopwatch
from defeater import LanguageModel

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@dataclass(frozen=True)
class Workload:
    name: str
    lm: LanguageModel
    site: str
    prompts: list[str]
    ids: torch.Tensor
    vectors: torch.Tensor
    answers: list[str]

    def rows(self, arms: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The token ids and the vector of every prompt under each of the first arms."""
        return self.ids.repeat(arms, 1), self.vectors[:arms].repeat_interleave(len(self.ids), 0)


def workload(name: str, lm: LanguageModel, site: str, prompts: int, arms: int, tokens: int = 32) -> Workload:
    """Prompts of random words, each one token, and random vectors of a fifth of the activations' norm."""
    rng = np.random.default_rng(0)
    words = sorted(token.replace("Ġ", " ") for token in lm.tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{4,6}", token))
    texts = ["".join(rng.choice(words, tokens)) for _ in range(prompts)]
    ids = torch.tensor(lm.tokenizer(texts)["input_ids"], device=lm.device)
    norm = lm.read(ids[:1], [site])[0].norm(dim=-1).median()
    vectors = torch.from_numpy(rng.normal(size=(arms, lm.width(site)))).float().to(lm.device)
    vectors *= 0.2 * norm / vectors.norm(dim=-1, keepdim=True)
    return Workload(name, lm, site, texts, ids, vectors, [str(word) for word in rng.choice(words, 2)])


def llama_8b(device: str) -> LanguageModel:
    """Its shape, with random weights in bfloat16."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA_8B, bos_token_id=None, eos_token_id=None)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    letters = str.maketrans("0123456789", "abcdefghij")
    vocabulary = {f"Ġ{index:06}".translate(letters): index for index in range(config.vocab_size)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="Ġaaaaaa"))
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return LanguageModel(model, transformers.PreTrainedTokenizerFast(tokenizer_object=words))


def add(hidden: torch.Tensor, vectors: torch.Tensor, positions: str) -> torch.Tensor:
    """In place. A pass over one token is a cached step, in which that token is edited."""
    hidden[:, -1 if positions == "last" or hidden.shape[1] == 1 else 1 :] += vectors[:, None]
    return hidden


@contextmanager
def steered(job: Workload, vectors: torch.Tensor, positions: str) -> Iterator[None]:
    block = job.lm.model.get_submodule(job.site)
    with block.register_forward_hook(lambda _, args, hidden: add(hidden, vectors, positions)), torch.inference_mode():
        yield


def best_batch(
    job: Workload, batch: Callable[[int], object], sizes: Sequence[int], repeats: int = 2
) -> tuple[float, object]:
    """Seconds for all arms, from the fastest of these batches of arms, and that batch's result.

    A peer does the same work again for every batch, so its time is that of one batch times their number.
    """
    device, timings = job.lm.device.type, []
    for arms in sizes:
        seconds, result = stopwatch(lambda arms=arms: batch(arms), device, repeats)
        timings.append((seconds * len(job.vectors) / arms, result))
    return min(timings, key=lambda timing: timing[0])

"""Training TopK SAEs, beside eai-sparsify and SAELens on the same model, tokens, width, k and steps."""

import contextlib
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from torch import Tensor

from benchmarks import sae_peers
from benchmarks.harness import Comparison, main, stopwatch
from benchmarks.processes import in_new_process
from defeater.backends.language.model import LanguageModel
from defeater.backends.runtime.hooks import Stop, visiting
from defeater.sae.dictionary import Conventions
from defeater.sae.learner import Learner
from defeater.sae.quality import Unexplained
from defeater.study.sae import Recipe
from defeater.workflows.train import train

PEERS = {"eai-sparsify": "sparsify", "SAELens": "sae_lens"}
ROUNDS = 3  # on a shared machine, the speed of a core drifts by a fifth within a minute
RATE = 3e-3  # of 1e-3, 3e-3 and 1e-2, the learning rate at which both peers do best on both jobs


class Prepared(LanguageModel):
    """A random GPT-2 whose text is tokens in hand, as the peers' is. Their frequencies follow Zipf's law."""

    def __init__(self, rows: int, context: int, device: str, **shape) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            model = transformers.GPT2LMHeadModel(
                transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **shape)
            ).eval()
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        super().__init__(model.to(dtype), transformers.PreTrainedTokenizerFast(tokenizer_object=words))
        self.rows = (model.config.vocab_size ** torch.rand(rows, context)).long() - 1

    def sample_corpus(self, rows: int, length: int, seed: int, start: int = 0) -> Tensor:
        return self.rows[start : start + rows]


class Lookup(torch.nn.Module):
    """Stands in for a model in sparsify's trainer, so that only its step is timed: token n gives activation n."""

    def __init__(self, activations: Tensor, tick: Callable[[], None]) -> None:
        super().__init__()
        self.table, self.tick = torch.nn.Embedding.from_pretrained(activations), tick
        self.device, self.dummy_inputs = activations.device, {"ids": torch.zeros(1, 1, dtype=torch.long)}

    @property
    def base_model(self) -> "Lookup":
        return self

    def forward(self, ids: Tensor) -> None:
        self.tick()
        self.table(ids)


@torch.no_grad()
def unexplained(rebuilds: list[sae_peers.Rebuild], x: Tensor) -> float:
    total = Unexplained()
    for rebuild in rebuilds:
        total.add(x, rebuild(x))
    return total.value


def summary(fvu: dict[str, float]) -> str:
    absent = [f"{name} is not installed" for name in PEERS if name not in fvu]
    return "; ".join(["held-out FVU: " + ", ".join(f"{name} {value:.3f}" for name, value in fvu.items()), *absent])


def step(recipe: Recipe, activations: Tensor) -> Comparison:
    """The median time of a step on the same batches. The trainers take turns, and each keeps its best round."""
    held_out, activations = activations[:2048], activations[2048:]
    picks = torch.randint(len(activations), (recipe.steps, recipe.batch), generator=torch.Generator().manual_seed(0))
    ticks: list[float] = []

    def tick() -> None:
        ticks.append(time.perf_counter())

    def batches() -> Iterator[Tensor]:
        for rows in picks:
            tick()
            yield activations[rows]

    def ours() -> list[sae_peers.Rebuild]:
        learner = Learner.start(recipe, activations)
        for batch in batches():
            learner.step(batch)
        return [learner.dictionary(Conventions("saelens", "topk")).reconstruct]

    rows = [{"input_ids": row} for row in picks.view(-1, recipe.context)]
    trainers = {
        "ours": ours,
        "eai-sparsify": lambda: sae_peers.sparsify(Lookup(activations, tick), "table", rows, [recipe], RATE),
        "SAELens": lambda: sae_peers.saelens(batches(), activations, [recipe], RATE),
    }
    seconds, fvu = {}, {}
    for name, trainer in [*trainers.items()] * ROUNDS:
        if find_spec(PEERS.get(name, "defeater")):
            ticks.clear()
            fvu[name] = unexplained(trainer(), held_out)
            median = statistics.median(after - before for before, after in pairwise(ticks))
            seconds[name] = min(seconds.get(name, median), median)
    job = f"one step, {activations.shape[1]} to {recipe.width}, k {recipe.k}, batch {recipe.batch}"
    return Comparison(job, seconds.pop("ours"), seconds, goal="3x", note=f"after {recipe.steps} steps, {summary(fvu)}")


def real_activations(rows: int) -> Tensor:
    """distilgpt2's third block on Python's reference manual, which every installation has."""
    lm = LanguageModel.load("distilbert/distilgpt2", device="cpu")
    [ids] = lm.tokenize([" ".join(" ".join(topics.values()).split())])
    text = torch.tensor(ids[: len(ids) // 32 * 32]).view(-1, 32)
    chosen = text[torch.randperm(len(text), generator=torch.Generator().manual_seed(0))[:rows]]
    return lm.read(chosen, ["transformer.h.2"])[0][:, 1:].flatten(0, 1)


def family(recipe: Recipe, device: str, block: int, **shape) -> Comparison:
    """Eight seeds from tokens to saved files. Ours also measures each SAE's FVU and spliced loss on the way."""
    lm, site = (
        Prepared(recipe.tokens // recipe.context + 1024, recipe.context, device, **shape),
        f"transformer.h.{block}",
    )
    held_out = lm.read(lm.rows[-32:], [site])[0][:, 1:].flatten(0, 1)

    def read(rows: Tensor) -> Tensor:
        caught = []

        def catch(seen: Tensor, _: Tensor) -> None:
            caught.append(seen)
            raise Stop

        with torch.no_grad(), visiting(lm.model, [(site, catch)]), contextlib.suppress(Stop):
            lm.model(rows.to(device), use_cache=False)
        return caught[0].flatten(0, 1).float()

    def trainers(recipe: Recipe, folder: Path) -> dict[str, Callable[[], list]]:
        text, recipes = (
            lm.rows[: recipe.tokens // recipe.context],
            [recipe.model_copy(update={"seed": n}) for n in range(8)],
        )
        rows, chunks = [{"input_ids": row} for row in text], text.split(recipe.batch // recipe.context)
        return {
            "ours": lambda: train(lm, folder, sites=site, seeds=range(8), **recipe.model_dump(exclude={"seed"})),
            "eai-sparsify": lambda: sae_peers.sparsify(lm.model.transformer, f"h.{block}", rows, recipes, RATE),
            "SAELens": lambda: sae_peers.saelens(map(read, chunks), read(chunks[0]), recipes, RATE),
        }

    seconds, fvu = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        warm_ups = trainers(recipe.model_copy(update={"steps": 4, "tokens": 4 * recipe.batch}), Path(folder, "warm"))
        for name, trainer in trainers(recipe, Path(folder, "timed")).items():
            if find_spec(PEERS.get(name, "defeater")):
                warm_ups[name]()
                seconds[name], made = stopwatch(trainer, device)
                fvu[name] = unexplained([one.load().reconstruct for one in made] if name == "ours" else made, held_out)
    job = f"8 SAEs of width {recipe.width}, k {recipe.k}, on {recipe.tokens:,} tokens, end to end"
    return Comparison(job, seconds.pop("ours"), seconds, goal="2x", note=summary(fvu))


def peak_memory(tokens: int) -> tuple[float, float]:
    lm = Prepared(tokens // 32 + 512, 32, "cpu", n_layer=1, n_embd=256, n_head=4, n_inner=64, vocab_size=512)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"tokens": tokens, "steps": tokens // 512, "buffer": 32_768, "width": 256}
        seconds, _ = stopwatch(lambda: train(lm, folder, sites="transformer.h.0", **settings))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(tokens: int) -> Comparison:
    (seconds, peak), (longer, higher) = (in_new_process(peak_memory, count) for count in (tokens, 10 * tokens))
    note = (
        f"peak {higher:.0f} MiB, against {peak:.0f} MiB and {seconds:.1f} s for a tenth of the tokens; "
        f"all the activations would take {10 * tokens * 256 * 4 / 2**20:.0f} MiB"
    )
    return Comparison(
        f"training on {10 * tokens:,} tokens with a buffer of 32,768", longer, goal="flat memory", note=note
    )


def run(device: str, quick: bool) -> list[Comparison]:
    if device == "cpu":
        recipe = Recipe(width=6144, k=32, batch=2048, steps=8 if quick else 30)
        # Memory comes first, because a child process inherits its parent's peak.
        return [memory(32_768 if quick else 65_536), step(recipe, real_activations(192 if quick else 512))]
    steps = 64 if quick else 512
    recipe = Recipe(width=6144, k=32, batch=4096, steps=steps, tokens=4096 * steps, context=128)
    return [family(recipe, device, block=8)]


if __name__ == "__main__":
    main(run)

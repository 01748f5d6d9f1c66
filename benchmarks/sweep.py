"""Many steering vectors on many prompts, beside hooks, nnsight and TransformerLens."""

import copy
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch

from benchmarks.harness import Comparison, main, stopwatch
from benchmarks.language_models import Workload, add, best_batch, llama_8b, steered, workload
from benchmarks.processes import in_new_process
from defeater import LanguageModel
from defeater.backends.runtime.memory import peak_bytes

GPT2 = "openai-community/gpt2"
Batch = Callable[[int], torch.Tensor]  # a number of arms, to their logits after each prompt


def hooks(job: Workload, positions: str) -> Batch:
    def batch(arms: int) -> torch.Tensor:
        ids, vectors = job.rows(arms)
        with steered(job, vectors, positions):
            return job.lm.model(ids, use_cache=False, logits_to_keep=1).logits

    return batch


def cached_hooks(job: Workload) -> tuple[float, Batch]:
    """For a last-token edit: the seconds to cache the earlier tokens once, and a batch that copies that cache."""
    with torch.inference_mode():
        seconds, prefix = stopwatch(lambda: job.lm.model.base_model(job.ids[:, :-1]), job.lm.device.type, 2)

    def batch(arms: int) -> torch.Tensor:
        ids, vectors = job.rows(arms)
        with steered(job, vectors, "last"):
            return job.lm.model(ids[:, -1:], past_key_values=_repeated(prefix.past_key_values, arms)).logits

    return seconds, batch


def nnsight(job: Workload, positions: str) -> Batch:
    from nnsight import NNsight

    model = NNsight(copy.deepcopy(job.lm.model))
    block = model.get(job.site)

    def batch(arms: int) -> torch.Tensor:
        ids, vectors = job.rows(arms)
        with torch.no_grad(), model.trace(ids, use_cache=False, logits_to_keep=1):
            add(block.output, vectors, positions)
            logits = model.output.logits.save()
        return logits  # noqa: RET504 (a trace cannot be returned from)

    return batch


def transformer_lens(job: Workload, positions: str) -> tuple[float, Batch]:
    """With its key-value cache where the edit allows one. Its `start_at_layer` still runs the earlier blocks."""
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(job.lm.spec.source, device=job.lm.device, dtype=torch.float32)
    hook, seconds = f"blocks.{job.site.rpartition('.')[2]}.hook_out", 0.0
    if positions == "last":
        with torch.inference_mode():
            seconds, (_, prefix) = stopwatch(
                lambda: model(job.ids[:, :-1], return_type="logits_and_cache", use_cache=True, logits_to_keep=1),
                job.lm.device.type,
                2,
            )

    def batch(arms: int) -> torch.Tensor:
        ids, vectors = job.rows(arms)
        with torch.inference_mode(), model.hooks([(hook, lambda hidden, hook: add(hidden, vectors, positions))]):
            if positions == "last":
                return model(ids[:, -1:], past_key_values=_repeated(prefix, arms))
            return model(ids, use_cache=False, logits_to_keep=1)

    return seconds, batch


def _repeated(cache, times: int):
    fresh = copy.deepcopy(cache)
    for layer in fresh.layers:
        layer.keys, layer.values = layer.keys.repeat(times, 1, 1, 1), layer.values.repeat(times, 1, 1, 1)
    return fresh


def compare(job: Workload, positions: str, goal: str, libraries: bool) -> Iterator[Comparison]:
    device = job.lm.device.type
    whole, cached = ((1, 2), (10, 25)) if device == "cpu" else ((8, 32), (32, 128))
    answers = [ids[0] for ids in job.lm.tokenize(job.answers)]

    def ours() -> torch.Tensor:
        return job.lm.sweep(job.prompts, job.site, job.vectors, positions, answers=job.answers)

    first, found = stopwatch(ours, device)
    seconds, _ = stopwatch(ours, device, repeats=5 if device == "cuda" else 3)

    def timed(setup: float, batch: Batch, sizes: tuple[int, ...]) -> tuple[float, float]:
        seconds, scores = best_batch(job, lambda arms: batch(arms)[:, -1].float().log_softmax(-1)[:, answers], sizes)
        return setup + seconds, float((scores.cpu() - found.flatten(0, 1)[: len(scores)]).abs().max())

    name = f"sweep, {job.name}, {positions}, {len(job.prompts)} x {job.ids.shape[1]} tokens, {len(job.vectors)} arms"
    plain, difference = timed(0, hooks(job, positions), whole)
    note = f"first call, with its self-check: {first:.3g} s"
    yield Comparison(name, seconds, {"batched hooks": plain}, difference, goal, note)

    peers, absent = {}, [name for name in ("nnsight", "transformer_lens") if not find_spec(name)]
    if positions == "last":
        peers["hooks on a cached prefix"] = timed(*cached_hooks(job), cached)
    if libraries and "nnsight" not in absent:
        peers["nnsight"] = timed(0, nnsight(job, positions), whole)
    if libraries and "transformer_lens" not in absent:
        peers["TransformerLens"] = timed(*transformer_lens(job, positions), cached if positions == "last" else whole)
    if peers:
        times, difference = {peer: peers[peer][0] for peer in peers}, max(gap for _, gap in peers.values())
        note = f"not installed: {', '.join(absent)}" if libraries and absent else ""
        yield Comparison("the same, beside other peers", seconds, times, difference, "2x", note)


def memory(arms: tuple[int, ...]) -> Comparison:
    """Run in a process of its own, whose peak is then the sweep's."""
    job = workload("GPT-2", LanguageModel.load(GPT2, device="cpu"), "transformer.h.8", 16, max(arms))
    peaks = []
    for count in arms:
        seconds, _ = stopwatch(
            lambda n=count: job.lm.sweep(job.prompts, job.site, job.vectors[:n], answers=job.answers)
        )
        peaks.append(f"{peak_bytes()['host'] / 1e9:.2f} GB at {count} arms")
    return Comparison(f"peak memory, GPT-2, last, {arms[-1]} arms", seconds, goal="flat", note=", ".join(peaks))


def run(device: str, quick: bool) -> list[Comparison]:
    if device.startswith("cuda"):
        job = workload("Llama-8B shape, layer 19", llama_8b(device), "model.layers.19", 32, 128)
        return [*compare(job, "last", "50x", False), *compare(job, "all", "2x", False)]
    # Memory comes first, because a child process inherits its parent's peak.
    results = [] if quick else [in_new_process(memory, (128, 640))]
    job = workload("GPT-2, block 8", LanguageModel.load(GPT2, device=device), "transformer.h.8", 16, 100)
    results += compare(job, "last", "40x", not quick)
    if not quick:
        results += compare(job, "all", "5x", True)
        smol = LanguageModel.load("HuggingFaceTB/SmolLM2-135M-Instruct", device=device)
        results += compare(workload("SmolLM2, block 15", smol, "model.layers.15", 8, 50, 48), "last", "", False)
    return results


if __name__ == "__main__":
    main(run)

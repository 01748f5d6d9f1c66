"""A whole strict steering study, from start-up through hashing to the verdict, beside a well-batched hook script."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Comparison, main, stopwatch
from benchmarks.processes import command, in_new_process

DOSES, CALIBRATION, REFERENCE = [0.05, 0.1, 0.2, 0.4], 16, 128
STUDY = """kind = "steering"
claim = "An arbitrary latent, with every control measured"
model = {{ source = {model}, dtype = "{dtype}" }}
sae = {{ source = {sae} }}
feature = {{ label = "any", latents = [0], site = "{site}" }}
items = {{ calibration = {calibration}, reference = {reference}, test = {test} }}
metric = {{ target = {target}, contrast = {contrast} }}
steer = {{ positions = "{positions}", doses = {doses} }}
controls = {{ curtail = false }}
rule = {{ min_effect = 1.0, max_collateral = 100.0 }}
"""


def prepare(scratch: Path, device: str, items: int, tokens: int) -> dict:
    """The study's values. Its SAE is both signs of a random basis, which passes the load check honestly."""
    import torch

    from benchmarks.language_models import llama_8b, workload
    from defeater import LanguageModel
    from defeater.sae.dictionary import Conventions, Dictionary
    from defeater.sae.formats import saelens

    if device == "cpu":
        source, site, dtype = "openai-community/gpt2", "transformer.h.8", "float32"
        lm = LanguageModel.load(source, device=device)
    else:
        source, site, dtype, lm = str(scratch / "model"), "model.layers.19", "bfloat16", llama_8b(device)
        lm.model.save_pretrained(source, max_shard_size="2GB")
        lm.tokenizer.save_pretrained(source)
    job, d = workload("", lm, site, CALIBRATION + REFERENCE + items, 1, tokens), lm.width(site)
    basis = torch.linalg.qr(torch.randn(d, d, device=device)).Q.cpu()
    rows = torch.cat([basis, -basis])
    sae = Dictionary(
        rows, torch.zeros(2 * d), rows.clone(), torch.zeros(d), Conventions("saelens", "topk", d, view="output")
    )
    (scratch / "sae").mkdir()
    for name, content in saelens.write(sae).items():
        (scratch / "sae" / name).write_bytes(content)
    calibration, reference, test = (part.tolist() for part in np.split(np.array(job.prompts), [CALIBRATION, -items]))
    values = {"model": source, "sae": str(scratch / "sae"), "calibration": calibration, "reference": reference}
    return values | {"test": test, "target": job.answers[:1], "contrast": job.answers[1:], "site": site, "dtype": dtype}


def script(values: dict, positions: str, dose: float, device: str, began: float) -> tuple[float, np.ndarray]:
    """The same forward passes, with no hashing, positive control, statistics or record. Returns the feature's effects.

    It unembeds only the rows that it reads. Every held-out arm costs it the same, so a few are timed at each batch size
    and the best rate is scaled to all 105.
    """
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(values["model"])
    model = AutoModelForCausalLM.from_pretrained(values["model"], dtype=values["dtype"], device_map=device).eval()
    rows = load_file(Path(values["sae"]) / "sae_weights.safetensors")["W_dec"].to(device)
    ids = {
        split: torch.tensor(tokenizer(values[split])["input_ids"], device=device)
        for split in ("calibration", "reference", "test")
    }
    target, contrast = (tokenizer.encode(values[side][0])[0] for side in ("target", "contrast"))
    block, edited = model.get_submodule(values["site"]), slice(-1 if positions == "last" else 1, None)
    torch.set_grad_enabled(False)

    def activations(tokens):
        seen = []
        with block.register_forward_hook(lambda _, args, hidden: seen.append(hidden[:, 1:].flatten(0, 1).float())):
            model.base_model(tokens, use_cache=False)
        return seen[0]

    def logits(tokens, vectors, keep=1):
        def add(_, args, hidden):
            hidden[:, edited] += vectors.repeat_interleave(len(tokens), 0)[:, None]

        with block.register_forward_hook(add):
            out = model(tokens.repeat(len(vectors), 1), use_cache=False, logits_to_keep=keep).logits
        return out.unflatten(0, (len(vectors), -1)).float()

    def effects(tokens, vectors):
        last = logits(tokens, vectors)[:, :, -1]
        return (last[..., target] - last[..., contrast]).cpu()

    def divergence(tokens, vectors):
        keep = len(tokens[0, edited])
        arms = (logits(tokens, vector[None], keep).log_softmax(-1) for vector in vectors)
        plain = next(arms)
        return [float((plain.exp() * (plain - arm)).sum(-1).mean()) for arm in arms]

    x = activations(ids["calibration"])
    push = x.norm(dim=1).quantile(0.5) * rows[0]
    float(((x @ rows.T).relu() @ rows - x).square().sum() / x.var(0).sum())
    (activations(ids["reference"]) @ rows.T > 0).float().mean(0).cpu()
    curve = torch.tensor([0, *DOSES], device=device)[:, None] * push
    effects(ids["calibration"], curve)
    divergence(ids["reference"][::2], curve)
    divergence(ids["reference"][1::2], curve[:3])
    before_the_arms = time.time() - began

    pair = torch.stack([0 * push, dose * push])
    rates = [stopwatch(lambda n=n: effects(ids["test"], pair.repeat(2, 1)[:n]), device, 2)[0] / n for n in (1, 2, 4)]
    return before_the_arms + 105 * min(rates), effects(ids["test"], pair).diff(dim=0)[0].numpy()


def ours(folder: Path, device: str, began: float) -> float:
    import defeater

    defeater.freeze(folder, device=device)
    defeater.run(folder, device=device)
    return time.time() - began


def compare(scratch: Path, device: str, items: int, tokens: int, everywhere: bool) -> Iterator[Comparison]:
    from defeater.record.measurement import read_measurement
    from defeater.record.record import Record

    values = in_new_process(prepare, scratch, device, items, tokens)
    written = {key: value if key in ("site", "dtype") else json.dumps(value) for key, value in values.items()}
    for positions in ("last", "all")[: 1 + everywhere]:
        (folder := scratch / positions).mkdir()
        (folder / "study.toml").write_text(STUDY.format(**written, positions=positions, doses=DOSES))
        twin = shutil.copytree(folder, scratch / f"{positions}-again")
        seconds = in_new_process(ours, folder, device, time.time())
        record = Record(folder)
        scores = read_measurement(record, "test-1")
        peer, expected = in_new_process(script, values, positions, record.sealed().choices["dose"], device, time.time())
        difference = float(
            abs((scores.of("score", "feature") - scores.of("score", "unsteered"))[:, 0] - expected).max()
        )
        name = f"steering study, {values['site']}, {positions}, {items} x {tokens} tokens, 105 arms"
        yield Comparison(f"{name}, from Python", seconds, {"hook script": peer}, difference, "2x")
        if device == "cpu":
            freezing, running = (command(step, twin, "--device", device)[0] for step in ("freeze", "run"))
            note = f"freeze {freezing:.1f} s, run {running:.1f} s"
            yield Comparison("the same, as two commands", freezing + running, {"hook script": peer}, None, "2x", note)


def run(device: str, quick: bool) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as scratch:
        items, tokens = (64, 12) if device == "cpu" else (512, 64)
        yield from compare(Path(scratch), device, items, tokens, everywhere=not quick)


if __name__ == "__main__":
    main(run)

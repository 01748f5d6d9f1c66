"""The mouth study on random weights, beside the stock pipeline with a hook and the stock CLIP processor.

Full size needs a GPU and 14 GB of disk. On a CPU, or with --quick, the models are tiny. Heavy imports stay inside the
functions, because the cold starts are timed in new processes.
"""

import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Comparison, main, stopwatch
from benchmarks.processes import in_new_process

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))  # for the builders of models

PICTURES = 2400  # 5 calibration prompts under 4 arms and 20 test prompts under 23, each with 5 seeds
ARMS = 22
STOCK_BATCHES = 1, 11, 22, 44
GPU_BYTES = 15e9  # a card of 16 GB, less the CUDA context


def run(device: str, quick: bool) -> Iterator[Comparison]:
    full = device.startswith("cuda") and not quick
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRITON_CACHE_DIR"] = f"{scratch}/kernels"  # a cold start compiles them
        folder = _prepare(Path(scratch), device, full)
        freezing, _ = _cold(_freeze, folder, device)
        running, (outcome, peak) = _cold(_run, folder, device)
        seconds, (timing, rates, stock_scores, stock_pictures) = _cold(_stock, folder, device)

        stock = {f"stock, batch {batch}": rates[batch] for batch in (1, min(rates, key=rates.get))}
        start_up = seconds - timing
        yield Comparison(
            f"mouth study, {'full size' if full else 'tiny'}, `freeze` and `run`, each from a cold start",
            freezing + running,
            {name: start_up + PICTURES * rate for name, rate in stock.items()},
            goal="5x batch 1, and faster than the best batch",
            note=f"{outcome}; {peak / 1e9:.1f} GB of GPU memory; {freezing:.0f} s of it is `freeze`. Stock: "
            f"{start_up:.0f} s to start and {PICTURES} pictures at its measured rate",
        )
        for decoder, goal in (("float32", "14 ms"), ("bfloat16", "9 ms"))[: 2 if device.startswith("cuda") else 1]:
            rate, scores, pictures = _steady(folder, device, decoder)
            difference = float(abs(scores - stock_scores).max())
            note = (
                f"pictures are {_levels(pictures, stock_pictures):.2f} levels from the stock ones, "
                f"and two arms' are {_levels(stock_pictures[1:], stock_pictures[:-1]):.1f} apart"
            )
            yield Comparison(f"mouth study, one scored picture, {decoder} decoder", rate, stock, difference, goal, note)


def _prepare(scratch: Path, device: str, full: bool) -> Path:
    import mouth_study

    from benchmarks.mouth_models import save_full_weights

    if full:
        save_full_weights(scratch, device)
    else:
        mouth_study.save_tiny_weights(scratch)
    folder = mouth_study.start(scratch, 512 if full else 64, device)
    mouth_study.fit_sae(folder, device, **({} if full else {"steps": 150, "batch": 64}))
    _release()
    return folder


def _freeze(folder: Path, device: str) -> None:
    import defeater

    defeater.freeze(folder, device=device)


def _run(folder: Path, device: str) -> tuple[str, int]:
    import torch

    import defeater

    if device.startswith("cuda"):
        torch.cuda.set_per_process_memory_fraction(min(1.0, GPU_BYTES / torch.cuda.mem_get_info()[1]))
    verdict = defeater.run(folder, device=device)
    if verdict.outcome.value not in ("PASS", "FAIL"):
        raise RuntimeError(f"the study did not run to its end: {verdict.reason}")
    return verdict.outcome.value, torch.cuda.max_memory_reserved()


def _stock(folder: Path, device: str):
    """The seconds spent past the first picture, the seconds a picture by batch size, and one cell under each arm."""
    import diffusers
    import numpy as np
    import stock_pipelines
    import torch

    study, items = _read(folder)
    dtype = getattr(torch, study.model.dtype)
    pipeline = diffusers.StableDiffusionXLPipeline.from_pretrained(
        folder / study.model.source, variant="fp16", torch_dtype=dtype, add_watermarker=False
    ).to(device)
    pipeline.set_progress_bar_config(disable=True)
    clip = stock_pipelines.Clip(folder / study.metric.source, dtype, device)
    site, prompt, size = pipeline.unet.down_blocks[2].attentions[1], items[0].prompt, study.model.height
    vectors = _vectors(site.in_channels)

    def score(batch: int):
        generators = [torch.Generator(device).manual_seed(0) for _ in range(batch)]
        options = {"num_inference_steps": 1, "guidance_scale": 0.0, "height": size, "width": size}
        with stock_pipelines.adding(site, vectors[np.arange(batch) % ARMS], slice(4, 12), slice(4, 12)):
            images = pipeline(prompt, num_images_per_prompt=batch, generator=generators, **options).images
        cosines = clip.percent(images, [*study.metric.target, *study.metric.contrast, prompt])
        return cosines[:, 0] - cosines[:, 1], images

    def rates() -> dict[int, float]:
        return {n: stopwatch(partial(score, n), device, repeats=10 if n == 1 else 2)[0] / n for n in STOCK_BATCHES}

    score(1)
    seconds, (measured, (scores, images)) = stopwatch(lambda: (rates(), score(ARMS)), device)
    return seconds, measured, scores, np.stack(images)


def _steady(folder: Path, device: str, decoder: str):
    """One chunk as the study measures them, on new prompts, so that their text and shared prefix are counted."""
    from defeater.backends.diffusion import open_backend
    from defeater.backends.interface import Add, Arm, Damage, Exhibit, Resources, Score

    study, items = _read(folder)
    folders = {source: folder / source for source in (study.model.source, study.metric.source)}
    spec = study.model.model_copy(update={"decoder_dtype": decoder})
    backend, site = open_backend(spec, Resources(folders, device, expected_cells=PICTURES)), study.feature.site
    arms = [Arm(str(n), (Add(site, study.steer.positions, v),)) for n, v in enumerate(_vectors(backend.width(site)))]
    readouts = [Score(study.metric), Damage("subject", study.metric)]
    measure = partial(backend.measure, arms=arms, readouts=readouts, seeds=study.steer.seeds)
    measure(items[4:8])
    seconds, (scores, _) = stopwatch(partial(measure, items[:4]), device)
    (pictures,) = backend.measure(items[:1], arms, [Exhibit(study.metric)])
    del backend, measure
    _release()
    return seconds / scores.size, scores[:, 0, 0], pictures[:, 0, 0]


def _levels(ours, theirs) -> float:
    """The root-mean-square distance, in levels of 255."""
    return float(((ours.astype("float32") - theirs) ** 2).mean() ** 0.5)


def _read(folder: Path):
    from defeater.study.load import parse_study, read_toml

    study = parse_study(read_toml(folder / "study.toml"))
    return study, study.read_items(folder)["test"]


def _vectors(width: int):
    import numpy as np

    return 30 * np.random.default_rng(0).standard_normal((ARMS, width), np.float32)


def _cold(work, *arguments):
    return stopwatch(lambda: in_new_process(work, *arguments))


def _release() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    main(run)

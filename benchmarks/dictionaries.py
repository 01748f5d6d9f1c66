"""Loading an SAE and matching its latents with another's, at two sizes."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import defeater
from benchmarks.harness import Comparison, main, stopwatch
from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.formats import saelens

ROWS = 4096


def saved(folder: Path, d: int, width: int) -> Path:
    rows = torch.nn.functional.normalize(torch.randn(width, d))
    sae = Dictionary(rows, torch.zeros(width), rows.clone(), torch.zeros(d), Conventions("saelens", "topk", 32))
    folder.mkdir()
    for name, content in saelens.write(sae).items():
        (folder / name).write_bytes(content)
    return folder


def run(device: str, quick: bool) -> Iterator[Comparison]:
    torch.manual_seed(0)
    for d, width in ((768, 4096), (2048, 16_384))[: 1 if quick else 2]:
        with tempfile.TemporaryDirectory() as scratch:
            folders = [saved(Path(scratch, name), d, width) for name in "ab"]
            seconds, first = stopwatch(partial(defeater.load_sae, folders[0]), repeats=2)
            yield Comparison(f"loading an SAE, {d} to {width}", seconds)
            match = partial(defeater.match_latents, first, defeater.load_sae(folders[1]))
            yield Comparison("matching it with another, by direction", stopwatch(match)[0])
            yield Comparison(f"the same on {ROWS} activations", stopwatch(partial(match, torch.randn(ROWS, d)))[0])


if __name__ == "__main__":
    main(run)

"""The `chord`, `impostor` and `structure` templates, from start-up to the verdict, training included."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import defeater
from benchmarks.harness import Comparison, main
from benchmarks.processes import command


def run(device: str, quick: bool) -> Iterator[Comparison]:
    if quick:
        return  # a study small enough to be quick could not pass the gates, and freezing refuses it
    for template, goal in ("chord", "300 s, 4 GB"), ("impostor", ""), ("structure", ""):
        with tempfile.TemporaryDirectory() as scratch:
            folder = defeater.init(Path(scratch), template)
            seconds, peaks = zip(
                *(command(step, folder, "--device", device) for step in ("freeze", "run")), strict=True
            )
            note = f"{max(peaks):.2f} GB; {defeater.verify(folder).verdict.outcome}"
            yield Comparison(f"the {template} template", sum(seconds), goal=goal, note=note)


if __name__ == "__main__":
    main(run)

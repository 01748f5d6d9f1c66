"""The demo, then every light command on its record, from the command line and from Python; and large item files."""

import io
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import defeater
from benchmarks.harness import Comparison, main, stopwatch
from benchmarks.processes import command, python

_READ = "import sys, pathlib, defeater.study.items as i; i.read_items(sys.argv[1], 'test', pathlib.Path())"


def light(study: Path, scratch: Path) -> Iterator[Comparison]:
    table, fresh = scratch / "table.csv", (scratch / f"new-{number}" for number in count())
    with table.open("w") as stream:
        defeater.export(study, stream)
    jobs = {
        "--help": ("0.3 s", lambda: [], None),
        "init": ("", lambda: [next(fresh)], defeater.init),
        "verify": ("1 s", lambda: [study], defeater.verify),
        "report": ("3 s", lambda: [study], defeater.report),
        "export": ("", lambda: [study], lambda folder: defeater.export(folder, io.StringIO())),
        "judge": ("", lambda: [table], defeater.judge),
        "bundle": ("", lambda: [study, next(fresh)], defeater.bundle),
        "lab": ("1 s", lambda: [], defeater.lab),
    }
    for name, (goal, arguments, function) in jobs.items():
        seconds = min(command(name, *arguments())[0] for _ in range(3))
        inner = function and stopwatch(lambda f=function, a=arguments: f(*a()), repeats=2)[0]
        yield Comparison(f"`{name}`", seconds, goal=goal, note=f"from Python: {inner:.2g} s" if inner else "")


def heavy(study: Path, device: str) -> Iterator[Comparison]:
    jobs = {
        "explore": lambda: defeater.explore(study, device=device),
        "pilot": lambda: defeater.pilot(study, device=device),
        "verify --recompute": lambda: defeater.verify(study, recompute=True, device=device),
    }
    for name, work in jobs.items():
        seconds, peak = command(*name.split(), study, "--device", device)
        yield Comparison(f"`{name}`", seconds, note=f"{peak:.1f} GB; from Python: {stopwatch(work)[0]:.2g} s")


def training(scratch: Path, device: str) -> Comparison:
    model, site = "distilbert/distilgpt2", "transformer.h.3"
    seconds, peak = command(
        "train", model, "--out", scratch / "a", "--site", site, "--tokens", 8192, "--device", device
    )
    inner, _ = stopwatch(lambda: defeater.train(model, scratch / "b", sites=site, tokens=8192, device=device))
    return Comparison("`train`, 8,192 tokens", seconds, note=f"{peak:.1f} GB; from Python: {inner:.2g} s")


def reading(scratch: Path) -> Iterator[Comparison]:
    for rows in 2_000, 20_000, 200_000:
        lines = (
            f'"Prompt number {row}, about as long as real ones are, ends with the", dog, car\n' for row in range(rows)
        )
        (file := scratch / "items.csv").write_text("prompt,target,contrast\n" + "".join(lines))
        seconds, peak = python("-c", _READ, file)
        yield Comparison(f"reading {rows:,} items", seconds, goal="linear", note=f"{peak * 1000:.0f} MB")


def run(device: str, quick: bool) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        yield from reading(scratch)  # first, because a child process inherits its parent's peak
        seconds, peak = command("demo", scratch / "demo", "--device", device)
        yield Comparison("`demo`", seconds, goal="180 s, 3 GB", note=f"{peak:.1f} GB")
        yield from light(scratch / "demo" / "religion", scratch)
        if not quick:
            yield from heavy(scratch / "demo" / "religion", device)
            yield training(scratch, device)
            yield Comparison("`error-rates`", command("error-rates")[0], goal="60 s")


if __name__ == "__main__":
    main(run)

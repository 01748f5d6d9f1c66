"""An audit of 100 labels on distilgpt2, against the same labels as separate studies.

Set DEFEATER_AUDIT to a finished run of the `audit` template to reuse its SAE and labels instead of running it.
"""

import csv
import os
import re
import shutil
import tempfile
from pathlib import Path

import defeater
from benchmarks.harness import Comparison, main, stopwatch
from benchmarks.processes import in_new_process
from defeater.record.record import Record

SEPARATE_STUDIES = 3  # timed, then scaled to all the labels


def _carry_out(folders: list[Path], device: str):
    from defeater.backends.runtime.memory import peak_bytes

    def work():
        for folder in folders:
            defeater.freeze(folder, device=device)
            yield defeater.run(folder, device=device)

    defeater.LanguageModel.load("distilbert/distilgpt2", device=device)  # imports are not what is compared
    return *stopwatch(lambda: list(work()), device), peak_bytes()["host"] / 2**30


def carry_out(folders: list[Path], device: str):
    """Freeze and run them in a new process. Its seconds, their verdicts and its peak memory in GiB."""
    return in_new_process(_carry_out, folders, device)


def suggested(template: Path) -> tuple[Path, list[tuple[int, str]]]:
    """The SAE that a finished run of the template trained, and the labels that it suggested."""
    sae = next(template.glob("record/*/saes/*/cfg.json")).parent
    return sae, [(row["latent"], row["label"]) for row in Record(template).read("labels")["labels"]]


def variant(folder: Path, **tables: str) -> Path:
    """The template, with the bodies of some tables replaced. The SAE is named by `sae`, and is not trained."""
    text = (defeater.init(folder, "audit") / "study.toml").read_text().replace("[sae.train]", "[sae]")
    for name, body in tables.items():
        text = re.sub(rf"^\[{name}\].*\n(.+\n)*", "", text, flags=re.MULTILINE) + f"\n[{name}]\n{body}\n" * bool(body)
    (folder / "study.toml").write_text(text)
    return folder


def table_audit(folder: Path, sae: Path, labels: list[tuple[int, str]], **tables: str) -> Path:
    variant(folder, sae='source = "sae"', labels='source = "labels.csv"', **tables)
    shutil.copytree(sae, folder / "sae")
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("latent", "label"), *labels])
    return folder


def separate_study(folder: Path, sae: Path, row: dict, dose: float) -> Path:
    """One label at the audit's dose. With 99 controls to the audit's 399, and no dose to choose, it has less to do."""
    feature, steer = f'label = "one"\nlatents = [{row["latent"]}]', f'positions = "last"\ndoses = {dose}'
    study = variant(folder, sae=f"source = '{sae}'", labels="", feature=feature, steer=steer) / "study.toml"
    text = study.read_text().replace('"audit"', '"steering"').replace("false_discovery_rate = 0.05", "")
    study.write_text(text.replace('" {word}"', str(row["target"])))
    return folder


def compare(root: Path, device: str) -> list[Comparison]:
    results = []
    if not (template := Path(os.environ.get("DEFEATER_AUDIT", root / "template"))).is_dir():
        seconds, [verdict], peak = carry_out([defeater.init(template, "audit")], device)
        note = f"with training and top examples; {peak:.2f} GiB; {verdict.reason}"
        results.append(Comparison("the audit template", seconds, goal="600 s", note=note))
    sae, labels = suggested(template.resolve())

    seconds, [verdict], peak = carry_out([table_audit(root / "table", sae, labels)], device)
    rows = verdict.details["labels"][:SEPARATE_STUDIES]
    dose = verdict.details["dose"]
    studies = [separate_study(root / row["id"], sae, row, dose) for row in rows]
    apart, verdicts, _ = carry_out(studies, device)
    gap = max(abs(one.criteria[0].value - row["effect"]) for one, row in zip(verdicts, rows, strict=True))
    *_, fewer = carry_out([table_audit(root / "fewer", sae, labels[:10], controls="count = 99")], device)
    peers = {f"separate studies ({len(rows)} timed, scaled)": apart / len(rows) * len(labels)}
    note = f"{peak:.2f} GiB, and {fewer:.2f} GiB for 10 labels; {verdict.reason}"
    return [*results, Comparison(f"audit of {len(labels)} labels, SAE given", seconds, peers, gap, "5x", note)]


def run(device: str, quick: bool) -> list[Comparison]:
    if quick:
        return []  # an audit has no small size at which sharing controls means anything
    with tempfile.TemporaryDirectory() as root:
        return compare(Path(root), device)


if __name__ == "__main__":
    main(run)

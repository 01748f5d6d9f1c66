from pathlib import Path
from typing import Annotated, Any

import typer

from defeater.cli.common import AsJson, Device, option, print_json


def train(
    model: Annotated[str, typer.Argument(help="A hub id, a model's folder, or a study's folder.", show_default=False)],
    out: Annotated[Path, option("The folder in which each SAE gets a folder of its own.")],
    site: Annotated[list[str] | None, option("A module path or hook name. Repeat it for a family.")] = None,
    width: Annotated[list[int] | None, option("Latents [1024]. Repeat it for a family.")] = None,
    seed: Annotated[list[int] | None, option("[0]. Repeat it for a family.")] = None,
    architecture: Annotated[str | None, option("topk or batchtopk [topk].")] = None,
    k: Annotated[int | None, option("Active latents a position [16].", "--k")] = None,
    corpus: Annotated[
        list[str] | None, option("A .txt or .jsonl file, or hf:owner/name [the model's own samples].")
    ] = None,
    task: Annotated[Path | None, option("An item file of task prompts to mix in.")] = None,
    last_weight: Annotated[int | None, option("How many times a task prompt's last position counts [1].")] = None,
    hold_out: Annotated[list[Path] | None, option("A study or an item file whose prompts are kept out.")] = None,
    tokens: Annotated[int | None, option("Tokens of general text [32768].")] = None,
    context: Annotated[int | None, option("Tokens a row [32].")] = None,
    buffer: Annotated[int | None, option("Positions in memory at once, for each site [131072].")] = None,
    steps: Annotated[int | None, option("[400]")] = None,
    batch: Annotated[int | None, option("Positions a step [512].")] = None,
    learning_rate: Annotated[float | None, option("[0.003, and less past 400 steps]")] = None,
    data_seed: Annotated[int | None, option("Draws the model's own samples [0].")] = None,
    dtype: Annotated[str | None, option("The model's: float32, bfloat16 or float16 [float32].")] = None,
    start_token: Annotated[bool | None, option("Begin each row with the start token [as the tokenizer does].")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Train one SAE, or a family. All sites, widths and seeds share one pass over the model. Repeat it to resume."""
    from defeater.reporting.terminal.saes import show_trained
    from defeater.workflows.train import train

    options: dict[str, Any] = {
        "sites": site,
        "widths": width,
        "seeds": seed,
        "architecture": architecture,
        "k": k,
        "corpus": corpus,
        "task": task,
        "last_weight": last_weight,
        "hold_out": hold_out,
        "tokens": tokens,
        "context": context,
        "buffer": buffer,
        "steps": steps,
        "batch": batch,
        "learning_rate": learning_rate,
        "data_seed": data_seed,
        "dtype": dtype,
        "start_token": start_token,
        "device": device,
    }
    family = train(model, out, **{name: value for name, value in options.items() if value is not None})
    if as_json:
        print_json({"saes": [member.as_json() for member in family]})
    else:
        show_trained(family)

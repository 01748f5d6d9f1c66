from typing import Annotated, Any

from defeater.cli.common import AsJson, Device, Folder, option, print_json


def explore(
    folder: Folder,
    words: Annotated[list[str] | None, option("Rank by firing on these words, separated by commas.")] = None,
    pairs: Annotated[str | None, option("Rank by the contrast with the prompts in this column.")] = None,
    variable: Annotated[str | None, option("Rank by this column of numbers or classes.")] = None,
    positive: Annotated[str | None, option("The class of that column that counts as 1.")] = None,
    score: Annotated[bool, option("Rank by the study's metric on unsteered items.", "--score")] = False,
    by: Annotated[str | None, option("correlation or difference [correlation for words, else difference].")] = None,
    count: Annotated[int | None, option("How many latents make up the feature [1].")] = None,
    latent: Annotated[list[int] | None, option("Describe this latent instead of ranking. Repeat it for more.")] = None,
    top: Annotated[int | None, option("How many candidates to show [10].")] = None,
    site: Annotated[str | None, option("A module path or hook name [the study's, or the SAE's own].")] = None,
    scan: Annotated[bool, option("Patch every layer and position between --pairs instead.", "--scan")] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Find and show candidate latents on discovery items. Test items are never read, and every look is logged."""
    from defeater.reporting.terminal.exploration import show_exploration
    from defeater.workflows.explore import explore

    options: dict[str, Any] = {
        "words": words and [word for listed in words for word in listed.split(",")],
        "pairs": pairs,
        "variable": variable,
        "positive": positive,
        "score": score or None,
        "by": by,
        "count": count,
        "latents": latent,
        "top": top,
        "site": site,
        "device": device,
    }
    found = explore(folder, scan=scan, **{name: value for name, value in options.items() if value is not None})
    if as_json:
        print_json(found.model_dump())
    else:
        show_exploration(found)

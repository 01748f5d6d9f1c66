"""The body of a steering verdict in the terminal."""

from rich.text import Text

from defeater.reporting.terminal.parts import criteria_table, facts_table, say
from defeater.reporting.text import literal, number
from defeater.rules.verdict import Verdict


def show(verdict: Verdict) -> None:
    details = verdict.details
    if verdict.criteria:
        say(criteria_table(verdict.criteria), "")

    if facts := _facts(details):
        say(facts_table(facts), "")

    for example in details.get("continuations", []):
        say(literal(example["prompt"], "bold"))
        say(*(Text.assemble((f"{arm:10}", "dim"), literal(example[arm])) for arm in ("unsteered", "steered")), indent=2)
    if details.get("continuations"):
        say()


def _facts(details: dict) -> list[tuple[str, str]]:
    facts = []
    if feature := details.get("feature"):
        unit = f"latent {', '.join(map(str, feature['latents']))}" if feature["latents"] else "a vector"
        facts.append(("feature", f"{feature['label']}: {unit} at {feature['site']}"))
        if feature["top_tokens"]:
            facts.append(("top tokens", ", ".join(f"{token!r} x{count}" for token, count in feature["top_tokens"])))
    if dose := details.get("dose"):
        facts.append(("dose", f"{number(dose)}, chosen on calibration items and sealed"))
    if len(seeds := details.get("per_seed", {}).get("effect", [])) > 1:
        facts.append(("effect by", ", ".join(f"{seed['name']}: {number(seed['mean'])}" for seed in seeds)))
    if engine := details.get("engine"):
        agreement = f"split at the edit; within {engine['difference'] or 0:.1e} of the plain forward pass"
        facts.append(("engine", agreement if engine["path"] == "split" else f"plain forward pass: {engine['note']}"))
    return facts

"""Looking at an SAE's latents on discovery items."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from defeater.backends.interface import Backend
from defeater.protocols.search.patching import Scan
from defeater.protocols.search.profiles import Profile
from defeater.protocols.search.selection import Candidate, Selected
from defeater.study.item import Item
from defeater.study.section import Section
from defeater.study.selection import Selection

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary


class Exploration(Section):
    split: str
    items: int
    site: str | None = None
    evidence: str = ""
    unexplained: float | None = None  # the SAE's FVU on these items
    candidates: tuple[Candidate | Profile, ...] = ()
    promoted: tuple[tuple[str, ...], ...] = ()  # by candidate, for text
    scan: Scan | None = None
    paste: str = ""  # lines for study.toml


def promoted_tokens(
    backend: Backend, sae: "Dictionary", site: str, latents: Sequence[int], items: Sequence[Item]
) -> list[list[str]]:
    if not hasattr(backend, "tokenize"):
        return []
    from defeater.backends.language.promotion import promoted

    return promoted(cast(Any, backend), site, sae.directions[list(latents)], [item.prompt for item in items])


def in_words(rule: Selection) -> str:
    if rule.words:
        return f"the words {', '.join(word.strip() for word in rule.words)}"
    if rule.pairs:
        return f"each item against its {rule.pairs}"
    if rule.variable:
        return f"{rule.variable} = {rule.positive}" if rule.positive else f"the variable {rule.variable}"
    return "the study's metric"


def feature_lines(site: str, feature: Selection | Selected | Sequence[int]) -> str:
    """The keys of a `[feature]` table that name a rule, what a rule chose, or some latents."""
    lines = ["[feature]", f"site = {_toml(site)}"]
    if isinstance(feature, Selection):
        keys = feature.model_dump(exclude_defaults=True)
        lines.append(f"select = {{ {', '.join(f'{key} = {_toml(value)}' for key, value in keys.items())} }}")
    elif isinstance(feature, Selected):
        lines.append(f"latents = {_toml(feature.latents)}")
        if feature.weights != (1.0,):
            lines.append(f"weights = {_toml([float(f'{weight:.4g}') for weight in feature.weights])}")
    else:
        lines.append(f"latents = {_toml(list(feature))}")
    return "\n".join(lines)


def _toml(value: Any) -> str:
    # These JSON values are TOML too, once every character that a terminal might obey is an escape.
    text = json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in text)

"""One prompt and what is known about it."""

import hashlib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Item:
    id: str
    prompt: str
    target: tuple[str, ...] = ()  # this item's own answers, which replace the metric's
    contrast: tuple[str, ...] = ()
    group: str | None = None  # items that are not independent share a group
    stratum: str | None = None  # stands in for seeds where the score is deterministic
    columns: Mapping[str, str] = field(default_factory=dict, hash=False)  # the rest of its row


def fingerprint(text: str) -> str:
    """Equal for texts that differ only in case, spacing or Unicode form, which are one item for leakage."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return hashlib.sha256(plain.encode()).hexdigest()[:16]

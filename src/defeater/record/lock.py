"""The study as frozen: every default, commit and hash written out."""

import hmac
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from defeater.record.pins import Pin
from defeater.study.section import Section

FORMAT = 1
LOCK = "study.lock"


class Input(Section):
    path: str
    sha256: str


class Amendment(Section):
    parent: str  # SHA-256 of the lock that this one replaces
    reason: str
    changes: list[str]
    held_out_seen: bool  # whether any earlier lock's held-out items had been opened
    reused_items: int  # this lock's held-out items that had already reached the model


class Lock(Section):
    format: int = FORMAT
    defeater: str
    protocol: int = 1  # the version of the phases and rules that judge it; a released one never changes
    study: dict[str, Any]
    inputs: dict[str, Input]  # by field
    items: str  # SHA-256 of the items as they were read
    pins: dict[str, Pin]  # by field
    saes: dict[str, dict[str, Any]]  # by field: the conventions under which each SAE file is read
    private: str | None  # the commitment to private.toml
    amendment: Amendment | None = None
    exploratory: list[str] = Field(default_factory=list)  # the settings in which this run departs from its study


def commitment(salt: bytes, content: bytes) -> str:
    """Reveals nothing without the salt, however short the list of likely contents."""
    return hmac.new(salt, content, "sha256").hexdigest()


def leaves_folder(path: str) -> bool:
    return Path(path).is_absolute() or path.startswith("~") or ".." in Path(path).parts


def aliases(paths: Iterable[str]) -> dict[str, str]:
    """Names for the paths outside the study's folder, which a lock must not give away."""
    outside = dict.fromkeys(filter(leaves_folder, paths))
    return {path: f"<outside {number}>/{Path(path).name}" for number, path in enumerate(outside, 1)}


def renamed(document: Any, names: Mapping[str, str]) -> Any:
    if isinstance(document, dict):
        return {key: renamed(value, names) for key, value in document.items()}
    if isinstance(document, list):
        return [renamed(value, names) for value in document]
    return names.get(document, document) if isinstance(document, str) else document

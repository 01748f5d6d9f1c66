"""Fused equivalents for the small functions that Transformers spells out step by step."""

from typing import Any


def quicken(model: Any, sites: set[str]) -> None:
    pass

"""The log of candidates looked at. It is outside the hashes, so any line of it may be damaged."""

from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from defeater.record.record import EXPLORED


class _Line(BaseModel):
    time: str
    site: str
    evidence: str
    latent: int
    score: float | None
    density: float | None
    tokens: list[str]


def explored(folder: Path) -> dict[str, Any]:
    path, read = folder / EXPLORED, []
    lines = [line for line in path.read_bytes().splitlines() if line.strip()] if path.is_file() else []
    for line in lines:
        with suppress(ValidationError):
            read.append(_Line.model_validate_json(line))
    looks = [
        {"site": site, "evidence": evidence, "candidates": [line.model_dump() for line in together]}
        for (_, site, evidence), together in groupby(read, lambda line: (line.time, line.site, line.evidence))
    ]
    return {
        "looks": looks,
        "latents": len({(line.site, line.latent) for line in read}),
        "unread": len(lines) - len(read),
    }

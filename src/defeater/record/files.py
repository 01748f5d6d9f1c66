"""Hashing, and writing that neither a crash nor a planted link can turn against the user."""

import hashlib
import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

from defeater.errors import InputError


def sha256(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    # Each piece must win back the interpreter's lock, so `file_digest`'s small ones stall while torch is imported.
    digest, piece = hashlib.sha256(), memoryview(bytearray(min(content.stat().st_size + 1, 2**23)))
    with content.open("rb") as file:
        while size := file.readinto(piece):
            digest.update(piece[:size])
    return digest.hexdigest()


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it, which is with null for NaN and infinity."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_bytes(value: Any) -> bytes:
    return (json.dumps(plain(value), indent=1, ensure_ascii=False) + "\n").encode()


def inside(folder: Path, name: str) -> Path:
    """`folder / name`, unless the name or a link among its parents leads elsewhere."""
    path = folder / name
    if not (path.parent.resolve() / path.name).is_relative_to(folder.resolve()) or path.name == "..":
        raise InputError("it leads outside the study's folder", "Replace the link with a real folder.", path)
    return path


def staged(path: Path) -> Path:
    return path.with_name(f".{path.name}.staged")


def stage(path: Path, content: bytes | Path) -> Path:
    """Put the content on the disk beside `path`, ready to be renamed to it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = staged(path)
    draft.unlink(missing_ok=True)
    with draft.open("xb") as file:
        if isinstance(content, bytes):
            file.write(content)
        else:
            with content.open("rb") as source:
                shutil.copyfileobj(source, file)
        file.flush()
        os.fsync(file.fileno())
    return draft


def write(path: Path, content: bytes) -> None:
    stage(path, content).replace(path)

"""What must not leave the author's machine, in a bundle or on a page."""

import getpass
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from defeater.record.lock import leaves_folder
from defeater.record.record import Record
from defeater.study.base import PRIVATE_FILE
from defeater.study.load import read_toml


def giveaways(record: Record) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for this machine's paths, and for those together with the user's name and the private fields."""
    lock, private = record.lock, record.base / PRIVATE_FILE
    named = [frozen.path for frozen in lock.inputs.values()] + [pin.source for pin in lock.pins.values()]
    places = [f"{Path.home()}/", str(record.base.resolve()), *filter(leaves_folder, named)]
    paths = [re.escape(form) for place in places if len(place) > 2 for form in (place, place.replace("\\", "\\\\"))]
    words = [_user(), *(_texts(read_toml(private)) if private.is_file() else ())]
    any_path = r"""["'](?:/|~/|[A-Za-z]:[\\/])[\w.-]+[\\/]"""
    personal = [*paths, any_path, *(rf"(?<!\w){re.escape(word)}(?!\w)" for word in words if word.strip())]
    return re.compile("|".join(paths)), re.compile("|".join(personal), re.IGNORECASE)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number that has no name
        return ""


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)

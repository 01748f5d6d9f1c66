"""What must not leave the author's machine, in a bundle or on a page."""

import getpass
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from defeater.record.lock import leaves_folder
from defeater.record.record import Record
from defeater.study.base import PRIVATE_FILE
from defeater.study.load import read_toml


class Giveaways(NamedTuple):
    """Each pattern matches all that the one before does."""

    paths: re.Pattern[str]  # this machine's
    secrets: re.Pattern[str]  # and the private fields
    personal: re.Pattern[str]  # and the user's name, and anything that looks like a path


def giveaways(record: Record) -> Giveaways:
    lock, private = record.lock, record.base / PRIVATE_FILE
    named = [frozen.path for frozen in lock.inputs.values()] + [pin.source for pin in lock.pins.values()]
    places = [f"{Path.home()}/", str(record.base.resolve()), *filter(leaves_folder, named)]
    paths = [re.escape(form) for place in places if len(place) > 2 for form in (place, place.replace("\\", "\\\\"))]
    secrets = paths + _whole_words(_texts(read_toml(private)) if private.is_file() else ())
    personal = [*secrets, *_whole_words([_user()]), r"""["'](?:/|~/|[A-Za-z]:[\\/])[\w.-]+[\\/]"""]
    return Giveaways(*(re.compile("|".join(parts), re.IGNORECASE) for parts in (paths, secrets, personal)))


def _whole_words(texts: Iterable[str]) -> list[str]:
    return [rf"(?<!\w){re.escape(text)}(?!\w)" for text in texts if text.strip()]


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

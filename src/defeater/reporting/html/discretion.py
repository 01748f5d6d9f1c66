"""Keeping the author's machine and private fields off a page that is meant to be shared."""

import re

from defeater.record.privacy import giveaways
from defeater.record.record import Record

_REST = r"""[^\s"')]*"""
_ANY_PATH = re.compile(rf"(?<![\w.:/>])(?:~|\.\.|[A-Za-z]:)?[\\/]+[\w.-]+[\\/]{_REST}")


class Discretion:
    def __init__(self, record: Record) -> None:
        paths, _, self._personal = giveaways(record)
        self._paths = re.compile(f"(?:{paths.pattern}){_REST}")

    def without_paths(self, text: str) -> str:
        return self._paths.sub("[a local path]", text)

    def guarded(self, text: str) -> str:
        """For what the author typed after the freeze.

        Not for the study's own text: a word blanked there could be read in a bundle, which would give it away.
        """
        return self._personal.sub("[withheld]", _ANY_PATH.sub("[a local path]", self.without_paths(text)))

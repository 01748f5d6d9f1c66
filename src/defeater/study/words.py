"""Finding whole words in a text."""

import re
from collections.abc import Sequence

# A letter of a script that sets its words apart. Thai, Lao and those of East Asia have no word edges to respect.
_SPACED = r"[^\W\u0e00-\u0eff\u2e80-\ud7ff\U00020000-\U0003ffff]"


def any_of(words: Sequence[str]) -> re.Pattern[str]:
    """In any case, and the longest first."""

    def edge(letter: str, guard: str) -> str:
        return guard if letter.isascii() or re.match(_SPACED, letter) else ""

    longest_first = sorted((word.strip() or word for word in words), key=len, reverse=True)
    patterns = [
        edge(word[0], f"(?<!{_SPACED})") + re.escape(word) + edge(word[-1], f"(?!{_SPACED})") for word in longest_first
    ]
    return re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)

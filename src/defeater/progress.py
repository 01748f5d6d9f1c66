"""Progress and warnings, on standard error."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger("defeater")
console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_SECONDS_BETWEEN_LINES = 30
_SECONDS_WORTH_A_LINE = 0.5


def warn(warnings: Iterable[str]) -> None:
    """Each once, however often it was met."""
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)


@contextmanager
def task(label: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show one piece of work: a bar on a terminal, an occasional line in a log. Yields a function that advances it."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    started = shown = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task(label, total=total)

        def advance(amount: float) -> None:
            nonlocal shown
            bars.advance(bar, amount)
            if total and not console.is_terminal and time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
                shown = time.monotonic()
                console.print(f"{label}: {bars.tasks[0].percentage:.0f}%")

        yield advance
    if (elapsed := time.monotonic() - started) > _SECONDS_WORTH_A_LINE:
        console.print(f"{label}: {elapsed:.1f} s", style="dim")

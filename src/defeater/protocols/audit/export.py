"""An audit's held-out measurements, as a table."""

from collections.abc import Iterator
from functools import partial
from typing import TextIO

from defeater.protocols.audit.bank import Walk, recorded
from defeater.protocols.audit.stored import Claim, Stored
from defeater.protocols.common.rows import COLUMNS, effect_rows
from defeater.record.record import Record
from defeater.rules.effects import Effects
from defeater.study.spreadsheets import write_rows


def export(record: Record, stream: TextIO) -> None:
    """A steering study's table for each label, told apart by the column `claim`."""
    stored = Stored(record)
    walk = Walk(stored, record.held_out(record.sealed()))

    def parts() -> Iterator[tuple[Claim, Effects]]:
        yield from ((tally.claim, tally.effects) for tally in walk.tallies)
        yield from ((claim, Effects(arms)) for claim, arms in walk.steps(partial(recorded, record)))

    rows = ([claim.id, *row] for claim, effects in parts() for row in effect_rows(effects, stored.study.rule))
    write_rows(["claim", *COLUMNS], rows, stream)

"""A steering study's held-out measurements, as a table."""

from typing import TextIO

from defeater.protocols.common.rows import write_effects
from defeater.protocols.steering.stored import Stored
from defeater.record.record import Record


def export(record: Record, stream: TextIO) -> None:
    stored = Stored(record)
    write_effects(stored.effects(stored.blocks()), stream, stored.study.rule)

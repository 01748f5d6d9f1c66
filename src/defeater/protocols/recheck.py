"""Measuring a sample of a finished record again."""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from defeater.backends.arms import for_items
from defeater.backends.interface import Arm, Exhibit, Readout
from defeater.errors import ChangedError
from defeater.protocols.kinds import conduct
from defeater.protocols.running.bench import Bench
from defeater.protocols.running.session import Session
from defeater.record.journal import RESTORE
from defeater.record.measurement import Measurement, read_measurement
from defeater.record.record import Record
from defeater.study.item import Item

_ITEMS, _FIRST_ARMS, _OTHER_ARMS = 3, 2, 3


def recheck(record: Record, bench: Bench) -> str:
    """Walk the protocol again, measuring a few cells of every grid. Returns a sentence on how they agreed."""
    session = _Recheck(record, bench)
    conduct(session)
    return f"{session.values} values, measured again, differ from the stored ones by at most {session.gap:.1e}."


class _Recheck(Session):
    values, gap = 0, 0.0

    def measure(
        self,
        name: str,
        items: Sequence[Item],
        arms: Sequence[Arm],
        readouts: Mapping[str, Readout],
        seeds: Sequence[int] = (0,),
    ) -> Measurement:
        stored = read_measurement(self.record, name)
        numeric = {key: readout for key, readout in readouts.items() if not isinstance(readout, Exhibit)}
        if not numeric:
            return stored
        # Not seeded: a forger must not know which cells will be looked at. The arms that matter most come first.
        rows = sorted(random.sample(range(len(items)), min(_ITEMS, len(items))))
        others = range(_FIRST_ARMS, len(arms))
        columns = [*range(len(arms))[:_FIRST_ARMS], *sorted(random.sample(others, min(_OTHER_ARMS, len(others))))]
        sample = (
            [items[row] for row in rows],
            for_items([arms[n] for n in columns], rows),
            list(numeric.values()),
            seeds,
        )
        tolerance = self.backend.prove(*sample).tolerance
        for key, again in zip(numeric, self.backend.measure(*sample), strict=True):
            before = stored.values[key][np.ix_(columns, rows)]
            if not np.allclose(again, before, rtol=tolerance, atol=tolerance, equal_nan=True):
                cause = f"measured again, the {key} of {name!r} differs by {np.nanmax(abs(again - before)):.3g}"
                raise ChangedError(f"{cause}, and rounding explains {tolerance:.3g}", RESTORE, self.record.folder)
            self.values += again.size
            self.gap = max(self.gap, float(np.nanmax(abs(again - before), initial=0)))
        return stored

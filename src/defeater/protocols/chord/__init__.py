"""The chord study: behaviour, SAEs, units and doses on discovery items; the seal; then one grain after another."""

from defeater.protocols.chord.check import check
from defeater.protocols.chord.conduct import conduct
from defeater.protocols.chord.export import export
from defeater.protocols.chord.judge import judge

__all__ = ["check", "conduct", "export", "judge"]

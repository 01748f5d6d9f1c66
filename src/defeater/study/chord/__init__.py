"""What the author of a chord study writes: the dossier, the plan and the crossed items."""

from defeater.study.chord.schema import ChordStudy

__all__ = ["ChordStudy"]

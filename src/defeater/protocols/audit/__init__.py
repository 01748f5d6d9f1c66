"""The audit: the steering study's phases, done once for a whole table of labels."""

from defeater.protocols.audit.check import check
from defeater.protocols.audit.conduct import conduct
from defeater.protocols.audit.export import export
from defeater.protocols.audit.judge import judge

__all__ = ["check", "conduct", "export", "judge"]

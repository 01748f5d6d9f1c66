"""The structure study: find each profile, seal it, then read held-out items as they are and with profiles switched."""

from defeater.protocols.structure.check import check
from defeater.protocols.structure.conduct import conduct
from defeater.protocols.structure.export import export
from defeater.protocols.structure.judge import judge

__all__ = ["check", "conduct", "export", "judge"]

"""The steering study: load check, controls, dose, seal, and only then the held-out items."""

from defeater.protocols.steering.check import check
from defeater.protocols.steering.conduct import conduct
from defeater.protocols.steering.export import export
from defeater.protocols.steering.judge import judge

__all__ = ["check", "conduct", "export", "judge"]

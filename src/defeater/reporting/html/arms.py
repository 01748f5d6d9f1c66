"""A steered unit beside its controls, for any kind of study that has them."""

from dataclasses import asdict
from typing import Any

from defeater.reporting.html.scale import thinned
from defeater.rules.bounds import mean_bound
from defeater.rules.effects import Cells, Effects


def estimate(cells: Cells, strict: bool = True) -> dict[str, float]:
    """As the study's rule sees it: the classic one has plain means and no bounds."""
    return asdict(mean_bound(cells)) if strict else {"mean": float(cells.values.mean())}


def compared(effects: Effects, strict: bool = True) -> dict[str, Any]:
    """Each other arm by its role, and the controls from the worst to the best."""
    controls = sorted((estimate(arm.effect, strict)["mean"], arm.name) for arm in effects.controls)
    return {arm.role: estimate(arm.effect, strict) for arm in effects.arms if arm.role != "control"} | {
        "controls": [{"name": name, "mean": mean} for mean, name in thinned(controls)],
        "measured": len(controls),
        "planned": effects.planned_controls or len(controls),
    }

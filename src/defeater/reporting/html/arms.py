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
    controls = [{"name": arm.name, "mean": estimate(arm.effect, strict)["mean"]} for arm in effects.controls]
    return {arm.role: estimate(arm.effect, strict) for arm in effects.arms if arm.role != "control"} | {
        "controls": thinned(sorted(controls, key=lambda control: control["mean"])),
        "measured": len(controls),
        "planned": effects.planned_controls or len(controls),
    }

"""What freezing refuses in a structure study."""

import numpy as np

from defeater.backends.interface import Activations, Add, Arm
from defeater.errors import InputError, blaming
from defeater.progress import warn
from defeater.protocols.common.checks import check_width
from defeater.protocols.running.bench import Bench
from defeater.protocols.structure.plan import cells, readouts
from defeater.rules.bounds import MIN_UNITS, unit_index
from defeater.study.base import HELD_OUT
from defeater.study.chord.items import figures, flags
from defeater.study.item import Item
from defeater.study.structure import Profile, StructureStudy

_PROBED_ITEMS = 4


def check(bench: Bench, items: dict[str, list[Item]], binding: bool) -> StructureStudy:
    study = bench.study
    assert isinstance(study, StructureStudy)
    _check_labels(study, items, binding)
    profiles = [profile.model_copy(update={"site": _site(bench, study, n)}) for n, profile in enumerate(study.profiles)]
    study = study.model_copy(update={"profiles": tuple(profiles)})

    warnings = []
    for readout in readouts(study, [profile.site for profile in profiles]).values():
        for split in ("discovery", HELD_OUT):
            with blaming(field=f"items.{split}"):
                warnings += bench.backend.check(items[split], readout.positions, [readout], readout.site)
    with blaming(field="items.reference"):
        warnings += bench.backend.check(items["reference"], "all", [], profiles[0].site)
    warn(warnings)

    for number, relation in enumerate(study.relations):
        first, second = (profiles[end] for end in study.ends(relation))
        with blaming(field=f"relations[{number}]"):
            if relation.kind == "transition" and first.position == second.position:
                raise InputError("a transition takes two positions", f"Give {first.name} an earlier `position`.")
            _check_downstream(bench, first, second, items["discovery"][:_PROBED_ITEMS])
    return study


def _check_labels(study: StructureStudy, items: dict[str, list[Item]], binding: bool) -> None:
    for split in ("discovery", HELD_OUT):
        with blaming(field=f"items.{split}"):
            for column in study.items.nuisances:
                figures(items[split], column)
            for profile in study.profiles:
                if len(set(flags(items[split], profile.column))) < 2:
                    raise InputError(f"{profile.column!r} never varies", "Give items with 0 and items with 1 there.")
    with blaming(field="items"):
        if unseen := set(cells(study, items[HELD_OUT])) - set(cells(study, items["discovery"])):
            cause = f"no discovery item has {min(unseen)}, so the independent account could not be fitted there"
            raise InputError(cause, "Give the discovery items every combination of labels that a held-out item has.")
    units = unit_index([item.group for item in items[HELD_OUT]], len(items[HELD_OUT])).max() + 1
    if binding and units < MIN_UNITS:
        cause = f"the structure test cannot pass with {units} independent test items (a group or pair counts once)"
        raise InputError(cause, f"Give it at least {MIN_UNITS}; a modest link takes about 900.", field="items.test")


def _site(bench: Bench, study: StructureStudy, profile: int) -> str:
    with blaming(field=f"profiles[{profile}].site"):
        site = bench.backend.resolve(study.profiles[profile].site)
    if (field := study.sae_field(profile)) in bench.pins:
        check_width(bench.read_sae(field), bench.backend, site, f"{field}.source")
    return site


def _check_downstream(bench: Bench, first: Profile, second: Profile, items: list[Item]) -> None:
    """Ask the model, since the order of its modules cannot be read from their names."""
    push = np.random.default_rng(0).standard_normal(bench.backend.width(first.site))
    arms = [Arm(f"{sign:+}", (Add(first.site, first.position, sign * push),)) for sign in (1, -1)]
    [(up, down)] = bench.backend.measure(items, arms, [Activations(second.site, second.position)])
    if first.site == second.site or np.allclose(up, down, rtol=1e-5, atol=1e-5):
        raise InputError(
            f"{second.name} is not read downstream of {first.name}, so no edit could tell a link from a common cause",
            f"Give {second.name} a later layer, at the same or a later position, or swap `first` and `second`.",
        )

"""What freezing refuses in a chord study, so that no gate is found to be out of reach in mid-run."""

import re
from collections.abc import Sequence
from typing import TypeVar, cast

import numpy as np

from defeater.backends.interface import Activations, Readout, Score
from defeater.errors import InputError, blaming
from defeater.progress import warn
from defeater.protocols.chord import family, plan
from defeater.protocols.chord.evidence import facets
from defeater.protocols.chord.family import Member, Ready
from defeater.protocols.chord.readouts import OUTCOME, damage
from defeater.protocols.common.checks import check_width
from defeater.protocols.common.design import reference_halves, units
from defeater.protocols.running.bench import Bench
from defeater.rules.gates.design import Design, obstacles
from defeater.rules.gates.invariance import MIN_SEEDS
from defeater.rules.gates.statistics import count_units
from defeater.study.base import HELD_OUT
from defeater.study.chord import ChordStudy
from defeater.study.chord.items import irrelevant, opposed
from defeater.study.item import Item
from defeater.study.sae import Recipe
from defeater.study.section import Section

S = TypeVar("S", bound=Section)


def check(bench: Bench, items: dict[str, list[Item]], binding: bool) -> ChordStudy:
    study = cast(ChordStudy, bench.study)
    plan.check_dossier(study, bench.base)
    plan.check_rivals(study, items)
    plan.check_indicators(study, items)
    plan.check_mentions(items)

    benches = [bench, *map(bench.on, list(study.models())[1:])]
    ready = family.from_files(bench)
    study = _resolved(study, benches, ready)
    members = family.members(study, ready)
    _check_family(bench, members, ready)
    _check_grains(study, members)
    _check_items(study, benches, items)
    if binding:
        plan.check_order(study, bench.base)
        _check_size(study, items, members)
        _check_layers(study, members)
    return study


def _resolved(study: ChordStudy, benches: Sequence[Bench], ready: Ready) -> ChordStudy:
    """The study with canonical sites, each SAE file being known to fit its own."""

    def site(name: str, field: str, sae_field: str = "", model: int = 0) -> str:
        backend = benches[model].backend
        with blaming(field=field):
            name = backend.resolve(name)
            if (sae := ready.get(sae_field)) is None:
                return name
            check_width(sae, backend, name, field)
            return f"{name}:update" if sae.conventions.view == "update" and ":" not in name else name

    def moved(section: S, **changes: object) -> S:
        return section.model_copy(update=changes)

    own, kin = site(study.unit.site, "unit.site", "sae"), study.family
    files = {f"family.saes[{number}]": sae for number, sae in enumerate(kin.saes)}
    others = {f"family.models[{number}]": other for number, other in enumerate(kin.models)}
    return moved(
        study,
        unit=moved(study.unit, site=own),
        steer=moved(study.steer, doses=tuple(sorted(set(study.steer.doses)))),
        grains=tuple(moved(one, sites=tuple(site(name, "grains") for name in one.sites)) for one in study.grains),
        indicators=tuple(
            moved(one, site=site(one.site or own, "indicators")) if one.kind in ("probe", "patch") else one
            for one in study.indicators
        ),
        family=moved(
            kin,
            sites=tuple(site(name, "family.sites") for name in kin.sites),
            saes=tuple(moved(sae, site=site(sae.site, field, field)) for field, sae in files.items()),
            models=tuple(
                moved(other, site=site(other.site, field, f"{field}.sae", model))
                for model, (field, other) in enumerate(others.items(), 1)
            ),
        ),
    )


def _check_family(bench: Bench, members: Sequence[Member], ready: Ready) -> None:
    """A copy would agree with its original, and pass for a replication."""
    seen: dict[object, str] = {}
    for field in bench.study.models():
        weights = frozenset(
            digest for name, digest in bench.pins[field].files.items() if name.endswith((".safetensors", ".bin"))
        )
        if (first := seen.setdefault(weights, field)) != field:
            raise InputError(f"it has the weights of {first}", "Name another model, or remove it.", field=field)
    for member in members:
        if isinstance(member.origin, Recipe):
            if member.origin.k > member.width:
                cause = f"k = {member.origin.k} latents cannot be active at width {member.width}"
                raise InputError(cause, "Choose a larger width.", field="family.widths")
            continue
        # Sorted, so that reordering the latents does not disguise a copy.
        rows = np.sort(ready[member.origin].directions.numpy(), axis=0)
        if (
            first := seen.setdefault((member.model, member.site, hash(rows.tobytes())), member.origin)
        ) != member.origin:
            fix = "Name an SAE that was trained from another seed."
            raise InputError(f"it is a copy of {first}, and a copy repeats nothing", fix, field=member.origin)


def _check_grains(study: ChordStudy, members: Sequence[Member]) -> None:
    homes = {_tensor(site) for site in (study.unit.site, *study.family.sites)}
    for number, grain in enumerate(study.grains):
        with blaming(field=f"grains[{number}]"):
            if grain.latents > (narrowest := min(member.width for member in members)):
                raise InputError(f"one SAE has only {narrowest} latents", "Lower `latents`.")
            if grain.kind == "hierarchy" and not any(family.is_wider(member, members[0]) for member in members):
                raise InputError("a hierarchy needs an SAE wider than the reference", "Add one to [family] widths.")
            if grain.kind != "circuit":
                continue
            if study.family.models:
                raise InputError("a circuit's sites belong to one model", "Test each model in a study of its own.")
            if len(set(map(_tensor, grain.sites)) - homes) < len(grain.sites):
                fix = "Give each node a site of its own, apart from the unit's and from [family] sites."
                raise InputError("a site is used twice", fix)
            firsts = [members[index].site for index in family.replicates(study, members)]
            blocks = [max(_block(site) for site in firsts), *map(_block, grain.sites)]
            if blocks != sorted(blocks):
                fix = "List `sites` in the order of the forward pass, after the unit's site and the adjacent layer."
                raise InputError("an edit cannot reach a node that comes before it", fix)
            for site in grain.sites:
                if (have := len(family.at_site(members, site))) < MIN_SEEDS:
                    raise InputError(f"the node at {site} has {have} SAEs", f"Give it at least {MIN_SEEDS} seeds.")


def _check_items(study: ChordStudy, benches: Sequence[Bench], items: dict[str, list[Item]]) -> None:
    unit, warnings = study.unit, []

    def try_out(split: str, some: Sequence[Item], readout: Readout, model: int = 0) -> None:
        site = study.family.models[model - 1].site if model else unit.site
        positions = readout.positions if isinstance(readout, Activations) else "last"
        with blaming(field=f"items.{split}"):
            warnings.extend(benches[model].backend.check(some, positions, [readout], site))

    if isinstance(unit.position, tuple) or getattr(unit.position, "part", "last") != "all":
        position = Activations(unit.site, unit.position)
    else:
        raise InputError("a unit is read at one token", 'Add part = "last" to the span.', field="unit.position")
    for model in range(len(benches)):
        for split in "discovery", HELD_OUT:
            try_out(split, items[split], Score(OUTCOME), model)
            try_out(split, items[split], position, model)
    for token in unit.course.values():
        try_out(HELD_OUT, items[HELD_OUT], Activations(unit.site, token))
    try_out(HELD_OUT, list(irrelevant(items[HELD_OUT]).values()), position)
    if "probe" in items:
        try_out("probe", items["probe"], position)
    try_out("reference", items["reference"], damage(study))
    warn(warnings)


def _check_size(study: ChordStudy, items: dict[str, list[Item]], members: Sequence[Member]) -> None:
    test = items[HELD_OUT]
    groups, reference = [item.group for item in test], members[0]
    own = [members[index] for index in family.replicates(study, members) if not members[index].model]
    against = {rival.name: opposed(test, rival.column) for rival in study.rivals}
    with blaming(field="items.test"):
        levels = {facet: np.array(by_item) for facet, by_item in facets(test).items()}
    design = Design(
        items=len(test),
        units=len(set(groups)),
        indicators=len(study.indicators),
        opposed={name: (count_units(groups, ~side), count_units(groups, side)) for name, side in against.items()},
        facets={
            facet: {level: count_units(groups, of == level) for level in of.tolist()} for facet, of in levels.items()
        },
        mentions=(len({groups[index] for index in irrelevant(test)}),) * 2,
        doses=len(study.steer.doses),
        controls=study.steer.controls,
        collateral_units=len(units(reference_halves(items["reference"])[1])),
        seeds=sum((member.site, member.width) == (reference.site, reference.width) for member in own),
        widths=len({member.width for member in own if member.site == reference.site}),
        sites=len({member.site for member in own}),
    )
    for field, cause, fix in obstacles(design, study.thresholds):
        halved = " Half of the reference items serve calibration, so write twice that." * (field == "items.reference")
        field = field.replace("sae.", "family.").replace("controls.count", "steer.controls")
        raise InputError(cause, fix + halved, field=field)


def _check_layers(study: ChordStudy, members: Sequence[Member]) -> None:
    own = _block(study.unit.site)
    others = {_block(members[index].site) for index in family.replicates(study, members) if not members[index].model}
    if not others & {own - 1, own + 1}:
        raise InputError(
            f"no SAE reads a layer adjacent to {study.unit.site}", "Add the one before or after.", field="family.sites"
        )


def _tensor(site: str) -> str:
    """A block's input is the output of the one before, under another name."""
    return re.sub(r"(?<=\.)([1-9]\d*):input$", lambda block: str(int(block[1]) - 1), site)


def _block(site: str) -> int:
    """-1 for a site outside the numbered blocks."""
    number = re.search(r"\.(\d+)\b", _tensor(site))
    return int(number[1]) if number else -1

"""Which SAEs a chord study has, and getting hold of them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from defeater.errors import InputError
from defeater.protocols.running.bench import Bench
from defeater.protocols.running.session import Session
from defeater.study.chord import ChordStudy
from defeater.study.sae import Recipe
from defeater.study.section import Section

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary

Ready = Mapping[str, "Dictionary"]  # the SAEs that come from files, by field


class Member(Section):
    model: int  # its place among the study's models; 0 is the study's own
    site: str
    width: int
    seed: int  # an SAE from a file states none, and takes the next free number
    origin: Recipe | str  # a recipe, or the field that names its file


def from_files(bench: Bench) -> Ready:
    return {field: bench.read_sae(field) for field in bench.study.saes() if field in bench.pins}


def members(study: ChordStudy, ready: Ready) -> list[Member]:
    """The reference SAE first. The study's sites must be resolved."""
    family, site, recipe, specs = study.family, study.unit.site, study.sae.train, study.saes()
    found: list[Member] = []

    def trained(model: int, site: str, **changes: int) -> None:
        if recipe is None:
            fix = "List ready SAEs under [[family.saes]], or give [sae.train] in place of a `source`."
            raise InputError("there is no recipe by which to train further SAEs", fix, field="family")
        origin = recipe.model_copy(update=changes)
        found.append(Member(model=model, site=site, width=origin.width, seed=origin.seed, origin=origin))

    def declared(model: int, site: str, field: str) -> None:
        if own := specs[field].train:
            found.append(Member(model=model, site=site, width=own.width, seed=own.seed, origin=own))
            return
        width = ready[field].width
        taken = [member.seed for member in found if (member.model, member.site, member.width) == (model, site, width)]
        found.append(Member(model=model, site=site, width=width, seed=max(taken, default=-1) + 1, origin=field))

    variants = [{"seed": seed} for seed in family.seeds] + [{"width": width} for width in family.widths]
    declared(0, site, "sae")
    for changes in variants:
        trained(0, site, **changes)
    for other in family.sites:
        trained(0, other)
    for node in node_sites(study) if recipe else ():
        for changes in [{}, *variants]:
            trained(0, node, **changes)
    for number, sae in enumerate(family.saes):
        declared(0, sae.site, f"family.saes[{number}]")
    for number, model in enumerate(family.models):
        if model.sae:
            declared(number + 1, model.site, f"family.models[{number}].sae")
        else:
            trained(number + 1, model.site)
    return list(dict.fromkeys(found))


def node_sites(study: ChordStudy) -> list[str]:
    return list(dict.fromkeys(site for grain in study.grains for site in grain.sites))


def replicates(study: ChordStudy, family: Sequence[Member]) -> list[int]:
    """The members in which the unit is looked for. The others serve only as a circuit's further nodes."""
    return [index for index, member in enumerate(family) if member.model or member.site not in node_sites(study)]


def at_site(family: Sequence[Member], site: str) -> list[int]:
    return [index for index, member in enumerate(family) if (member.model, member.site) == (0, site)]


def is_wider(member: Member, reference: Member) -> bool:
    return (member.model, member.site) == (reference.model, reference.site) and member.width > reference.width


def obtain(sessions: Sequence[Session], family: Sequence[Member], ready: Ready) -> "list[Dictionary]":
    """Those that are not ready are trained, from one pass over each model."""
    record = sessions[0].record
    task_items = record.items("training") or record.items("discovery")
    saes = {member: ready[member.origin] for member in family if isinstance(member.origin, str)}
    for model, session in enumerate(sessions):
        if wanted := {m: (m.site, m.origin) for m in family if m.model == model and isinstance(m.origin, Recipe)}:
            trained = session.train(list(wanted.values()), f"saes-{model}", task_items=task_items)
            saes |= zip(wanted, trained, strict=True)
    return [saes[member] for member in family]

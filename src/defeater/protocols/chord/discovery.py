"""Everything that is found on discovery items: each grain's unit in every SAE, the rivals, and the probes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from defeater.protocols.chord.family import Member, at_site, is_wider, replicates
from defeater.protocols.chord.units import Found, Handle, Searcher, mean_difference, probe
from defeater.protocols.running.session import Session
from defeater.protocols.search.profiles import observe
from defeater.protocols.search.selection import Selected
from defeater.study.chord import ChordStudy
from defeater.study.chord.items import flags, opposed
from defeater.study.chord.schema import GrainSpec
from defeater.study.section import Section

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary


class Repeat(Section):
    """A grain's unit in one replicate: node 0, then a circuit's further nodes. None where nothing was found."""

    member: int
    nodes: tuple[Found | None, ...]


class Candidate(Section):
    selected: Selected  # in the reference SAE, with the runners-up
    repeats: tuple[Repeat, ...]  # the reference first
    rivals: dict[str, Found | None]  # by column
    error_gains: tuple[float | None, ...]  # by dose
    rounding: tuple[float | None, ...]  # by dose: the share of the edit that the model's dtype puts astray

    @property
    def unit(self) -> Found:
        return cast(Found, self.repeats[0].nodes[0])


class Discovery(Section):
    family: tuple[Member, ...]
    norms: tuple[float, ...]  # by member
    candidates: tuple[Candidate | None, ...]  # by grain; None where the rule finds no unit of the declared size
    baselines: dict[str, tuple[float, ...]]  # directions that need no SAE
    probe: tuple[float, ...] = ()  # the indicator, fitted on the probe split

    def handle(self, found: Found, saes: "Sequence[Dictionary]") -> Handle:
        return Handle(found, saes[found.member], self.family[found.member].site, self.norms[found.member])


def discover(sessions: Sequence[Session], family: Sequence[Member], saes: "Sequence[Dictionary]") -> Discovery:
    record = sessions[0].record
    study, items = cast(ChordStudy, record.study), record.items("discovery")
    if study.unit.select_on == "agreeing":
        against = np.any([opposed(items, rival.column) for rival in study.rivals if rival.lexical], axis=0)
        items = [item for item, left_out in zip(items, against, strict=True) if not left_out]

    observed = {}
    for model, session in enumerate(sessions):
        sites = list(dict.fromkeys(member.site for member in family if member.model == model))
        for site, seen in zip(sites, observe(session.backend, items, sites, study.unit.position), strict=True):
            observed[model, site] = seen
    searchers = [
        Searcher(index, sae, observed[member.model, member.site], items, study.unit.by)
        for index, (member, sae) in enumerate(zip(family, saes, strict=True))
    ]
    norms = [float(np.median(np.linalg.norm(searcher.activations, axis=1))) for searcher in searchers]
    search = _Search(study, family, searchers, flags(items, "level"), norms[0], sessions[0].backend.dtype)
    fits = {"probe": probe, "mean difference": mean_difference}
    return Discovery(
        family=family,
        norms=norms,
        candidates=[search.candidate(grain) for grain in study.grains],
        baselines={name: fit(searchers[0].activations, search.level).tolist() for name, fit in fits.items()},
        probe=_indicating_probe(sessions[0], study),
    )


def _indicating_probe(session: Session, study: ChordStudy) -> list[float]:
    for indicator in study.indicators:
        if indicator.kind == "probe":
            items = session.record.items("probe")
            [seen] = observe(session.backend, items, [str(indicator.site)], study.unit.position)
            return probe(seen.activations.cpu().numpy(), flags(items, "level")).tolist()
    return []


@dataclass(frozen=True)
class _Search:
    study: ChordStudy
    family: Sequence[Member]
    searchers: Sequence[Searcher]  # by member
    level: np.ndarray
    norm: float
    dtype: str

    def candidate(self, grain: GrainSpec) -> Candidate | None:
        from defeater.backends.survey import rounding_error

        study, reference = self.study, self.searchers[0]
        selected = reference.select(self.level, grain.latents)
        unit = selected and reference.fit(selected.latents, selected.weights, grain.rank)
        if not (selected and unit and len(unit.basis) == grain.rank):
            return None
        handle, activations = Handle(unit, reference.sae, study.unit.site, self.norm), reference.activations
        repeats = []
        for number, member in enumerate(replicates(study, self.family)):
            # Replicates take the SAEs of a further node in turn, so that the node is repeated too.
            further = [saes[number % len(saes)] for saes in (at_site(self.family, site) for site in grain.sites)]
            nodes = [self.searchers[index].find(self.level, grain.latents, grain.rank) for index in further]
            repeats.append(
                Repeat(member=member, nodes=[self._again(grain, handle, member) if member else unit, *nodes])
            )
        return Candidate(
            selected=selected,
            repeats=repeats,
            rivals={
                rival.column: reference.find(flags(reference.items, rival.column), grain.latents, grain.rank)
                for rival in study.rivals
            },
            error_gains=[handle.error_gain(activations, dose) for dose in study.steer.doses],
            rounding=[
                rounding_error(activations, dose * self.norm * unit.direction, self.dtype) for dose in study.steer.doses
            ],
        )

    def _again(self, grain: GrainSpec, original: Handle, member: int) -> Found | None:
        """One latent is matched to the reference's. Several are found again by the rule, as their basis may rotate."""
        searcher = self.searchers[member]
        if grain.latents > 1:
            return searcher.find(self.level, grain.latents, grain.rank)
        latent, sign = original.latents(self.searchers[0].activations), original.found.weights[0]
        if grain.kind == "hierarchy" and is_wider(self.family[member], self.family[0]):
            return searcher.children(latent, sign, self.study.thresholds.nesting)
        return searcher.match(latent, sign)

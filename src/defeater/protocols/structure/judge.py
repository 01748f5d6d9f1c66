"""From a structure study's record to its verdict."""

from dataclasses import replace

from defeater.protocols.structure.stored import Stored
from defeater.record.record import Record
from defeater.rules import structure
from defeater.rules.gates.trial import non_finite
from defeater.rules.verdict import Halt, Outcome, Verdict
from defeater.study.chord.items import figures


def judge(record: Record) -> Verdict:
    try:
        stored = Stored(record)
    except Halt as halt:
        return replace(halt.verdict, details=structure.IDENTITY)
    # Before any threshold, which would turn a NaN into a state.
    if fault := non_finite({"unedited": stored.unseen, "switched": stored.switched}, "the held-out items"):
        return Verdict(Outcome.INVALID, fault, details=structure.IDENTITY)
    study = stored.study
    profiles = [
        structure.Profile(profile.name, score, figures(stored.test, profile.column))
        for profile, score in zip(study.profiles, stored.scores(), strict=True)
    ]
    relations = [stored.relation(number) for number in range(len(study.relations))]
    groups = [item.group for item in stored.test]
    verdict = structure.judge(structure.Structure(profiles, relations, groups, study.thresholds, study.seed))
    units = [
        {"name": profile.name, "site": reader.site, "latents": record.read(f"unit{n}")["latents"]}
        for n, (profile, reader) in enumerate(zip(study.profiles, stored.readers, strict=True))
    ]
    return replace(verdict, details=verdict.details | {"profiles": units})

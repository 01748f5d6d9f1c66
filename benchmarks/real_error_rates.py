"""False passes and power of both steering rules on distilgpt2: `python -m benchmarks.real_error_rates DIR`.

300 claims are frozen and measured as one audit, with every control. Each is then judged alone, as a steering study
would be. 200 are false by construction; the truth of the other 100 comes from prompts that the study never saw.
DIR keeps the work, so that a second call only judges. DEFEATER_AUDIT names a finished `audit` template to start from.
"""

import os
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import defeater
from benchmarks.audit import suggested, table_audit
from defeater.backends.interface import UNSTEERED, Add, Arm, Damage, Score
from defeater.protocols.audit.bank import Walk, recorded
from defeater.protocols.audit.stored import Stored
from defeater.record.record import Record, is_frozen
from defeater.rules.bounds import share_bound
from defeater.rules.effects import Effects
from defeater.rules.steering import judge
from defeater.sae.formats import saelens
from defeater.study.item import Item
from defeater.study.rule import Rule

# Model-written. Every pairing is one prompt of the population from which both samples are drawn.
SUBJECTS = """She, He, They, We, My friend, The teacher, Our guest, The old man, A student, Her father, The reporter,
Everyone, His wife, The author, A neighbour, The girl, My boss, The visitors, Nobody, The captain"""
ENDINGS = """wrote about the, asked about a, described the, mentioned a, was reading about the, talked about their,
pointed to the, imagined a, remembered the, worried about the, found a, went to the, explained the, heard of a,
looked at the, wanted a, praised the, forgot about the, chose a, returned to the"""
TESTED, MINIMA, LIMIT = 64, (1.0, 0.5), 0.5


def prompts() -> tuple[list[str], list[str]]:
    population = [f"{a.strip()} {b.strip()}" for a in SUBJECTS.split(",") for b in ENDINGS.split(",")]
    shuffled = np.random.default_rng(0).permutation(population).tolist()
    return shuffled[:TESTED], shuffled[TESTED:]


def prepare(folder: Path, template: Path) -> None:
    """Each label on its own latent, on another label's, and on an untrained one appended to the dictionary."""
    source, labels = suggested(template)
    sae, rng = defeater.load_sae(source), np.random.default_rng(1)
    ring = rng.permutation([latent for latent, _ in labels]).tolist()
    false = [*(ring[ring.index(latent) - 1] for latent, _ in labels), *range(sae.width, sae.width + len(labels))]
    claims = labels + [(latent, label) for latent, (_, label) in zip(false, labels * 2, strict=True)]
    table_audit(folder, source, claims, controls="count = 99\ncurtail = false")
    rows = torch.nn.functional.normalize(torch.tensor(rng.standard_normal((len(labels), sae.d_in))).float())
    silent = torch.cat([sae.encoder_bias, torch.full([len(rows)], -1e9)])
    wider = {"encoder": torch.cat([sae.encoder, rows]), "directions": torch.cat([sae.directions, rows])}
    for name, content in saelens.write(replace(sae, encoder_bias=silent, **wider)).items():
        (folder / "sae" / name).write_bytes(content)
    (folder / "test.txt").write_text("\n".join(prompts()[0]))
    defeater.freeze(folder)


def large_measurement(stored: Stored, count: int) -> np.ndarray:
    """`[claim, (effect, collateral)]` on the other prompts, and on the reference items that judged nothing."""
    record, model = stored.record, defeater.LanguageModel.load(stored.study.model.source)
    directions, chosen = defeater.load_sae(record.folder / "sae").directions.numpy(), record.sealed().choices
    size, claims = chosen["dose"] * record.read("load")["norm"], stored.claims[:count]
    arms = [UNSTEERED, *(Arm(c.id, (Add(chosen["site"], "last", size * directions[c.label.latent]),)) for c in claims)]
    scores = model.measure([Item(text, text) for text in prompts()[1]], arms, [Score(c.metric) for c in claims])
    [harm] = model.measure(stored.neutral(0), arms, [Damage("kl", claims[0].metric)])
    return np.array([((own[n] - own[0]).mean(), harm[n].mean()) for n, own in enumerate(scores, 1)])


def claims_with_controls(stored: Stored) -> list[Effects]:
    walk = Walk(stored, stored.record.held_out(stored.record.sealed()))
    arms = defaultdict(list, {tally.claim.id: list(tally.effects.arms) for tally in walk.tallies})
    for claim, controls in walk.steps(partial(recorded, stored.record)):
        arms[claim.id] += controls
    return [Effects(own) for own in arms.values()]


def rate(claims: list[Effects], rule: Rule) -> str:
    kept = None if rule.name == "strict" else 5 + 20  # the classic rule has 20 controls
    verdicts = [judge(Effects(claim.arms[:kept]), rule) for claim in claims]
    counts = Counter(verdict.outcome.value for verdict in verdicts)
    bound = share_bound(counts.pop("PASS", 0), len(claims), 0.025)
    unmet = Counter(found.id for verdict in verdicts for found in verdict.criteria if found.result != "met")
    print(f"{rule.name}: {dict(counts)}, not met: {dict(unmet)}", file=sys.stderr)
    return f"{bound.mean:.1%} ({bound.lower:.1%} to {bound.upper:.1%})"


def report(folder: Path) -> None:
    template = Path(os.environ.get("DEFEATER_AUDIT", folder / "template"))
    if not template.is_dir():
        defeater.freeze(defeater.init(template, "audit"))
        defeater.run(template)
    if not is_frozen(study := folder / "claims"):
        prepare(study, template)
    audited = defeater.run(study)
    stored = Stored(Record(study))
    claims = claims_with_controls(stored)
    count = len(claims) // 3
    if not (kept := folder / "large.npy").is_file():
        np.save(kept, large_measurement(stored, count))
    effect, harm = np.load(kept).T

    passed = [at for at, row in enumerate(audited.details["labels"]) if row["outcome"] == "PASS"]
    dose, false = audited.details["dose"], sum(at >= count for at in passed)
    print(f"Dose {dose}. As one audit, {len(passed)} pass, of which {false} are false by construction.")
    print("\n| minimum | claims | truth | count | strict PASS | classic PASS |\n" + "|---" * 6 + "|")
    for minimum in MINIMA:
        true = (effect >= minimum) & (harm <= LIMIT)
        groups = [
            ("another label's latent", "false", range(count, 2 * count)),
            ("an untrained latent", "false", range(2 * count, 3 * count)),
            ("its own latent, under the minimum or too costly", "false", np.flatnonzero(~true)),
            ("its own latent, 1 to 1.25 times the minimum", "true", np.flatnonzero(true & (effect < 1.25 * minimum))),
            (
                "its own latent, 1.25 times the minimum or more",
                "true",
                np.flatnonzero(true & (effect >= 1.25 * minimum)),
            ),
        ]
        for name, truth, members in groups:
            rules = (Rule(name=rule, min_effect=minimum, max_collateral=LIMIT) for rule in ("strict", "classic"))
            rates = " | ".join(rate([claims[at] for at in members], rule) for rule in rules)
            print(f"| {minimum} | {name} | {truth} | {len(members)} | {rates} |", flush=True)


if __name__ == "__main__":
    report(Path(sys.argv[1]))

"""A design that cannot support a gate is refused at freeze, with its fix."""

import shutil
import tomllib

import chord_world as world
import pytest
from chord_world import ADJACENT, DESIGN, LATER, SITE, updated, write_toml

import defeater
from defeater.errors import InputError

LABEL, BEHAVIOUR, PROBE = ({"kind": kind} for kind in ("label", "behaviour", "probe"))
PRAISE = {"column": "praise", "name": "praise", "lexical": True}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return world.write(tmp_path_factory.mktemp("written"), nodes=True)


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "study")


def refusal(folder, design=None, **changes):
    write_toml(folder / "study.toml", updated(tomllib.loads((folder / "study.toml").read_text()), changes))
    write_toml(folder / "items.toml", updated(DESIGN, design or {}))
    with pytest.raises(InputError) as refused:
        defeater.freeze(folder)
    assert not (folder / "study.lock").exists()
    return str(refused.value)


def saes(*numbers, adjacent=ADJACENT):
    return {"saes": [{"source": f"sae-{number}", "site": adjacent if number == 6 else SITE} for number in numbers]}


def column(name, evidence):
    return {"kind": "column", "column": name, "evidence": evidence}


def circuit(*sites):
    return [{"kind": "circuit", "sites": list(sites), "edges": [[0, 1]]}]


def with_levels(**slots):
    """A design whose variable also sets these slots, to their first value at level 0 and their second at level 1."""
    levels = DESIGN["factors"]["level"]
    return {"level": {n: levels[n] | {slot: values[int(n)] for slot, values in slots.items()} for n in levels}}


CASES = {
    "decided outside the model": {"dossier": {"boundary": "retrieval"}},
    "dossier.is_not": {"dossier": {"is_not": "  "}},
    "dossier.name: it gives away the source term": {"dossier": {"name": "the ZOON unit"}},
    "mandatory rival that is missing: positive and negative words": {"dossier": {"construct": "evaluation"}},
    "Did you mean 'orienting'": {"dossier": {"construct": "orientation"}},
    "no lexical counterfactual": {"rivals": [PRAISE | {"lexical": False}]},
    "has no opposed items": {"design": {"factors": with_levels(echo="01")}, "rivals": [PRAISE | {"column": "echo"}]},
    "is not crossed": {"design": {"factors": with_levels(flat="11")}, "rivals": [PRAISE | {"column": "flat"}]},
    "Did you mean 'praise'": {"rivals": [PRAISE | {"column": "prize"}]},
    "only 8 independent discovery items": {"design": {"discovery": {"pairs": 8}}},
    "'probe' and 'probe' rest on the same": {"indicators": [LABEL, PROBE, PROBE | {"site": ADJACENT}]},
    "'a' and 'b' rest on the same": {"indicators": [LABEL, column("a", "Top examples"), column("b", "top  examples")]},
    "'label' and 'rating' rest on the same": {
        "design": {"factors": with_levels(rating="27")},
        "indicators": [LABEL, BEHAVIOUR, column("rating", "a rater")],
    },
    "cannot pass with 2 indicators": {"indicators": [LABEL, BEHAVIOUR]},
    "do not test mere mention": {"design": {"irrelevant": {"size": None, "unused": "no"}}},
    "Add a `probe` split": {"design": {"probe": None}},
    "cannot pass with 140 held-out items": {"design": {"test": {"pairs": 70}}},
    "has no 'domain'": {"design": {"factors": {"domain": None}, "fillers": {"place": ["city", "river"]}}},
    "only 2 independent discovery items": {"items": {"templates": "sampled"}},
    "steer.controls": {"steer": {"controls": 20}},
    "cannot pass with 1 doses": {"steer": {"doses": [0.1, 0.1]}},
    "cannot pass with 4 SAE seeds": {"family": saes(1, 2, 3, 5, 6)},
    "cannot pass with 1 SAE widths": {"family": saes(1, 2, 3, 4, 6)},
    "it is a copy of sae": {"family": saes(0, 1, 2, 3, 5, 6)},
    "no SAE reads a layer adjacent": {"family": saes(1, 2, 3, 4, 5, 6, adjacent=f"{LATER}:input")},
    "no recipe by which to train": {"family": {"seeds": [1]}},
    "it has the weights of model": {
        "family": {"models": [{"model": {"source": "model"}, "site": SITE, "sae": {"source": "sae-1"}}]}
    },
    "needs an SAE wider": {"grains": [{"kind": "hierarchy"}], "family": saes(1, 2, 3, 4, 6)},
    "a site is used twice": {"grains": circuit(f"{LATER}:input")},
    "cannot reach a node that comes before it": {"grains": circuit(ADJACENT)},
    f"the node at {LATER} has 0 SAEs": {"grains": circuit(LATER), "family": saes(1, 2, 3, 4, 5, 6)},
    "keep `rank` at or below `latents`": {"grains": [{"kind": "subspace", "latents": 2, "rank": 3}]},
    "unit.site": {"unit": {"site": "model.layers.9"}},
    "a unit is read at one token": {"unit": {"position": {"column": "verb"}}},
    "items.test": {"unit": {"cue": {"text": "giraffe"}}},
}


@pytest.mark.parametrize("words", CASES)
def test_freeze_refuses(folder, words):
    message = refusal(folder, **CASES[words])

    assert words in message
    assert "Zōon" not in message


def test_freeze_refuses_a_dossier_without_its_source_side(folder):
    (folder / "private.toml").write_text('term = "Zōon"\n', "utf-8")
    assert "private.toml: passage: this key is missing" in refusal(folder)

    (folder / "private.toml").unlink()
    assert "no source side" in refusal(folder)


def test_freeze_refuses_a_dossier_written_after_exploring(folder):
    (folder / "explored.jsonl").write_text('{"latent": 3}\n')

    assert "looked at before this dossier was frozen" in refusal(folder)

"""A three-block Llama with every weight set by formula, SAEs written down for it, and a chord study of the two.

An animal in the prompt makes the model answer " yes", unless it follows "no". Block 0 gathers that into the coordinate
U, with the animal's kind in K, the domain in N and the rival word in R. Block 2 writes V, which the answer reads.
"""

import copy
import itertools
import math

import studies
import tiny
import torch

import defeater
from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.formats import saelens

D, BIAS = 32, 4.0  # coordinate 0 holds BIAS, which makes every RMSNorm nearly a constant factor
U, K, N, R, V = 5, 6, 7, 8, 9  # coordinates 1 to 4 hold the tokens' own U, K, N and R
NOISE, UNREAD = 10, 28  # from here on random, and from here on missed by every SAE
LENGTH = 7
ADJACENT, SITE, LATER = (f"model.layers.{block}" for block in range(3))
ANIMALS, THINGS = {"dog": 1.2, "cat": 0.9, "horse": 1.1, "bird": 0.8}, ["car", "table", "chair", "door"]
AXES = torch.eye(D)
_SOURCE = {"term": "Zōon"} | dict.fromkeys(
    ["passage", "translation", "function", "occurs", "presupposes", "excludes", "purpose"], "secret"
)


def save_model(folder, wiring="through V", seed=0):
    """ "through V": U to V to the answer. "past V": the answer reads U. "past U": V comes from the tokens anew."""
    model = tiny.model("llama", layers=3, width=D, num_key_value_heads=4, tie_word_embeddings=False)
    ids = {word: tiny.tokenizer().encode(f" {word}")[0] for word in tiny.WORDS}
    scale = BIAS / math.sqrt(D)  # undoes an RMSNorm
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(scale if "norm" in name else 0.0)
        embedding = model.model.embed_tokens.weight
        embedding[:, NOISE:] = 0.1 * torch.randn(len(embedding), D - NOISE, generator=torch.manual_seed(seed))
        embedding[:, 0] = BIAS
        for number, (word, strength) in enumerate(ANIMALS.items()):
            embedding[ids[word], 1:3] = torch.tensor([strength, strength if number < 2 else -strength])
        for word, coordinate, value in ("no", 1, -1), ("city", 3, 0.5), ("river", 3, -0.5), ("good", 4, 1.5):
            embedding[ids[word], coordinate] = value

        def gather(block, sources, targets, gain):
            attention = model.model.layers[block].self_attn  # with no queries or keys, it takes the prompt's mean
            attention.v_proj.weight[targets, sources] = gain
            attention.o_proj.weight[targets, targets] = 1.0

        gather(0, [1, 2, 3, 4], [U, K, N, R], LENGTH)
        gather(1, list(range(NOISE, D)), list(range(NOISE, D)), 1.0)
        if wiring == "past U":
            gather(2, [1], [V], LENGTH)
        else:
            mlp = model.model.layers[2].mlp
            mlp.gate_proj.weight[0, 0], mlp.up_proj.weight[0, U], mlp.down_proj.weight[V, 0] = 2.5, 0.13, 1.0
        model.lm_head.weight[ids["yes"], [0, U if wiring == "past V" else V]] = torch.tensor([-1 / BIAS, 2.0])
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def plane(angle, other=N):
    """Four latents that span U and another coordinate, turned by `angle` degrees. K is left unread."""
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    rows = torch.stack([cos * AXES[U] + sin * AXES[other], cos * AXES[other] - sin * AXES[U]])
    return torch.cat([rows, -rows]), torch.cat([rows, -rows]), [U, K, other]


def children():
    """One latent for each kind of animal, and none for animals as such."""
    return torch.stack([AXES[K], -AXES[K]]), torch.stack([AXES[U] + AXES[K], AXES[U] - AXES[K]]), [U, K]


def axis(coordinate=U):
    return AXES[[coordinate]], AXES[[coordinate]], [coordinate]


def save_sae(folder, seed, planted, width=200, blind=(), centre=0.0):
    """The planted latents, both signs of every other axis, and faint random latents up to `width`, shuffled."""
    encoder, rows, spanned = planted
    generator = torch.Generator().manual_seed(seed)
    others = AXES[[c for c in range(1, UNREAD) if c not in (*spanned, *blind)]]
    encoder, rows = torch.cat([encoder, others, -others]), torch.cat([rows, others, -others])
    threshold = torch.cat([torch.full((len(rows),), 0.02), torch.zeros(width - len(rows))])
    faint = torch.randn(2, width - len(rows), D, generator=generator)
    encoder, rows = torch.cat([encoder, 1e-4 * faint[0]]), torch.cat([rows, faint[1] / D**0.5])
    order, mean = torch.randperm(width, generator=generator), BIAS * AXES[0] + centre * AXES[U]
    conventions = Conventions("saelens", "jumprelu")
    sae = Dictionary(encoder[order], torch.zeros(width), rows[order], mean, conventions, threshold[order])
    folder.mkdir(parents=True)
    for name, content in saelens.write(sae).items():
        (folder / name).write_bytes(content)
    return folder.name


DESIGN = {
    "high": " yes",
    "low": " one",
    "irrelevant": {"size": "no"},
    "factors": {
        "level": {"0": {"noun": "{thing}", "size": "{adjective}"}, "1": {"noun": "{animal}", "size": "{adjective}"}},
        "praise": {"0": {"word": "bad"}, "1": {"word": "good"}},
        "domain": {"town": {"place": "city"}, "country": {"place": "river"}},
    },
    "fillers": {
        "animal": list(ANIMALS),
        "thing": THINGS,
        "adjective": ["old", "new", "big", "small", "red", "blue"],
        "verb": ["saw", "said", "likes", "has", "went", "opened"],
    },
    **{
        split: {
            "pairs": pairs,
            "templates": [
                f"{opening} {{size}} {{noun}} {{word}} near {{place}} {{verb}}",
                f"{opening} {{word}} {{place}} {{size}} {{noun}} and {{verb}}",
            ],
        }
        for split, pairs, opening in (("discovery", 48, "The"), ("test", 96, "A"), ("probe", 24, "My"))
    },
}
_NEUTRAL = list(itertools.product(tiny.WORDS[:4], tiny.WORDS[4:12], tiny.WORDS[12:16]))


def document(**changes):
    """The study, less its SAEs. Each keyword updates a table or replaces a key."""
    study = {
        "kind": "chord",
        "claim": "A unit carries whether an animal is present",
        "dossier": {
            "name": "an animal's presence",
            "variable": "1 if an animal is there",
            "is_not": "praise",
            "task": "the planted task",
            "boundary": "weights",
            "grounds": "The defaults.",
        },
        "model": {"source": "model"},
        "unit": {"site": SITE, "cue": {"column": "noun"}},
        "grains": [{"kind": "latent"}],
        "items": {"design": "items.toml", "reference": "reference.txt"},
        "rivals": [{"column": "praise", "name": "praise", "lexical": True}],
        "indicators": [{"kind": "label"}, {"kind": "behaviour"}, {"kind": "probe"}],
        "steer": {"doses": [0.05, 0.1]},
    }
    return updated(study, changes)


def updated(table, changes):
    table = copy.deepcopy(table)
    for key, change in changes.items():
        table[key] = table.get(key, {}) | change if isinstance(change, dict) else change
    return table


def write_toml(path, table):
    path.write_text("\n".join(studies._pairs(table)) + "\n", "utf-8")


def write(folder, *, wiring="through V", planted=None, nodes=False, centre=0.0, design=None, **changes):
    """`planted` lists the latents of the reference, four more seeds, a wider SAE and one at the adjacent layer."""
    save_model(folder / "model", wiring)
    places = [(SITE, 200)] * 5 + [(SITE, 240), (ADJACENT, 200)]
    saes = [
        {"source": save_sae(folder / f"sae-{seed}", seed, latents, width, centre=centre), "site": site}
        for seed, ((site, width), latents) in enumerate(zip(places, planted or [axis()] * 7, strict=True))
    ]
    for seed in range(7, 12 if nodes else 7):
        saes.append({"source": save_sae(folder / f"sae-{seed}", seed, axis(V), blind=[U]), "site": LATER})
    study = document(sae={"source": saes[0]["source"]}, family={"saes": saes[1:]})
    write_toml(folder / "study.toml", updated(study, changes))
    write_toml(folder / "items.toml", updated(DESIGN, design or {}))
    write_toml(folder / "private.toml", _SOURCE)
    (folder / "reference.txt").write_text("".join(f"It {' '.join(words)}\n" for words in _NEUTRAL))
    return folder


def run(folder, **changes):
    defeater.freeze(write(folder, **changes))
    return defeater.run(folder)


def unmet(verdict):
    """The result of every check that was not met, by id."""
    return {one.id: str(one.result) for one in verdict.criteria if "." in one.id and one.result != "met"}

"""A structure study of a small network in which the link is planted, or is only a common cause."""

import itertools

import studies
import tiny
import torch

A, B = 0, 2  # the coordinates of the two profiles
WORDS = tiny.WORDS[:64]
VARIABLES = {word: (n % 2, n // 2 % 2) for n, word in enumerate(WORDS)}


def save_weights(folder, linked):
    """A word's embedding holds its two variables, and a hidden trait that pushes A. The trait also pushes B: through
    the second block, which reads A, if they are linked, or else in the embedding."""
    model, tokenizer = tiny.model(layers=2, activation_function="relu"), tiny.tokenizer()
    with torch.no_grad():
        for name, weight in model.transformer.named_parameters():
            if "ln_" not in name:
                weight.zero_()
        embedding = model.transformer.wte.weight
        embedding[:, -2:] = torch.tensor([400.0, -400.0])  # keeps the layer norm linear, at 1 / 100
        for n, word in enumerate(WORDS):
            a, b = (2.0 * value - 1 for value in VARIABLES[word])
            trait, noise = [-1.2, 1.2][n // 4 % 2], [-1.0, 1.0][n // 8 % 2]
            row = embedding[tokenizer.encode(f" {word}")[0]]
            row[A], row[B] = a + trait, b + noise + (0 if linked else 0.4 * (a + trait))
        if linked is True:
            mlp = model.transformer.h[1].mlp
            mlp.c_fc.weight[A, :2], mlp.c_proj.weight[:2, B] = torch.tensor([100.0, -100.0]), torch.tensor([0.4, -0.4])
        if linked == "by attention":  # which is even, so each position gets the mean of A over those up to it
            attention = model.transformer.h[1].attn
            attention.c_attn.weight[A, 64], attention.c_proj.weight[0, B] = 100.0, 1.2
            embedding[[tokenizer.encode(f" {word}")[0] for word in WORDS[16:]], A] = 0
            embedding[[tokenizer.encode(f" {word}")[0] for word in WORDS[:16]], B] *= 5
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    studies.save_sae(folder / "sae", torch.cat([torch.eye(32), -torch.eye(32)]), scale=1.0)
    return folder


def write(folder, weights, sites=(0, 1), kind="co-occurrence", test_words=WORDS, column="b"):
    for split, openings, words in ("discovery", WORDS[:4], WORDS), ("test", WORDS[4:14], test_words):
        rows = [
            f"The {opening} {word},{'{},{}'.format(*VARIABLES[word])}"
            for opening, word in itertools.product(openings, words)
        ]
        (folder / f"{split}.csv").write_text("\n".join(["prompt,a,b", *rows]))
    (folder / "study.toml").write_text(f"""
        kind = "structure"
        claim = "A brings on B"
        model.source = '{weights / "model"}'
        sae.source = '{weights / "sae"}'
        items = {{ discovery = "discovery.csv", test = "test.csv", reference = {[f"My {word}" for word in WORDS]} }}
        profiles = [
            {{ name = "A", column = "a", site = "transformer.h.{sites[0]}", latents = 2 }},
            {{ name = "B", column = "{column}", site = "transformer.h.{sites[1]}", latents = 2 }},
        ]
        relations = [{{ kind = "{kind}", first = "A", second = "B" }}]
    """)
    return folder

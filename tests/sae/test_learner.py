import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from defeater.errors import InputError
from defeater.sae import kernels
from defeater.sae.dictionary import Conventions
from defeater.sae.family import Fill, Member, train
from defeater.sae.learner import Learner
from defeater.study.sae import Recipe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
WEIGHTS = ("encoder", "encoder_bias", "directions", "decoder_bias")


def planted(rows=4096, features=32, d=24, active=2):
    """Sums of a few known directions, far from the origin and from unit scale."""
    generator = torch.Generator().manual_seed(0)
    directions = normalize(torch.randn(features, d, generator=generator))
    chosen = torch.rand(rows, features, generator=generator).topk(active).indices
    codes = torch.zeros(rows, features).scatter(1, chosen, 1 + torch.rand(rows, active, generator=generator))
    return 40 * codes @ directions + 100, directions


def fitted(x, tmp_path, **settings):
    fill = Fill.of(x, torch.ones(len(x), dtype=torch.long), has_outliers=True)
    return train([Member(0, Recipe(**settings), tmp_path / "checkpoint")], lambda _: iter([[fill]]), lambda _: None)[0]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 5), st.sampled_from([17, 64, 320, 1024]), st.integers(1, 8), st.booleans())
def test_the_grouped_search_finds_the_largest_scores(rows, width, k, across_rows):
    scores = torch.randn(rows, width, generator=torch.Generator().manual_seed(rows + k))
    wanted = scores.flatten().topk(k * rows) if across_rows else scores.topk(k)

    found = kernels.winners(scores, k, across_rows)

    assert len(found.unique()) == k * rows
    # Scores that differ only in their last ten bits may change places.
    assert sorted(scores.take(found).tolist()) == pytest.approx(sorted(wanted.values.flatten().tolist()), rel=2**-13)
    assert ((found // width).diff() >= 0).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["topk", "batchtopk"])
def test_the_gradients_are_autograds(device, architecture):
    x = planted(256)[0].to(device)
    learner = Learner.start(Recipe(architecture=architecture, width=320, k=3), x)
    for _ in range(3):
        learner.step(x)
    state = learner.state()
    x = (x - state["mean"]) / state["scale"]

    _, gradients, code = learner.gradients(x)

    encoder, bias, directions, offset = weights = [state[name].clone().requires_grad_() for name in WEIGHTS]
    pre = (x @ encoder.T + bias).view(-1 if architecture == "topk" else 1, 320 if architecture == "topk" else 256 * 320)
    kept = torch.zeros_like(pre).scatter(1, pre.topk(3 * 256 // len(pre)).indices, 1)
    ((pre.relu() * kept).view(256, 320) @ normalize(directions) + offset - x).square().sum().div(2).backward()
    # bfloat16 changes the order of latents that nearly tie.
    tolerance = 1e-4 if device == "cpu" else 0.15
    for gradient, weight in zip(gradients, weights, strict=True):
        assert (gradient - weight.grad).norm() < tolerance * weight.grad.norm()
    assert len(code.values) == 3 * 256


@pytest.mark.parametrize("across_rows", [False, True])
def test_the_dense_products_equal_the_sparse_ones(across_rows):
    # Small whole numbers, which bfloat16 holds exactly. The bias leaves no ties among the winners.
    generator = torch.Generator().manual_seed(0)
    x, encoder = torch.randint(-1, 2, (6, 3), generator=generator), torch.randint(-1, 2, (8, 3), generator=generator)

    def products(kind):
        rows, latents = kind.operand(x.float()), kind.operand(encoder.float())
        code = kind(rows, encoder.float(), torch.arange(8) / 8, 2, across_rows)
        dots = code.dots(rows, latents)
        return code.decode(latents), code.collect(dots, rows), code.totals(dots)

    torch.testing.assert_close(products(kernels.DenseCode), products(kernels.SparseCode))


@pytest.mark.parametrize("across_rows", [False, True])
def test_the_integer_screen_loses_almost_nothing_and_values_stay_exact(monkeypatch, across_rows):
    monkeypatch.setattr(kernels, "_WORTH_QUANTISING", 0)
    generator = torch.Generator().manual_seed(0)
    x, encoder, bias = (torch.randn(*shape, generator=generator) for shape in [(200, 96), (512, 96), (512,)])
    x[:, 0], encoder[:, 0] = 100 * x[:, 0], encoder[:, 0] / 100  # one huge coordinate, as residual streams have
    exact = x @ encoder.T + bias
    best = exact.flatten().topk(8 * 200).values if across_rows else exact.topk(8).values

    code = kernels.SparseCode(x, encoder, bias, 8, across_rows)

    latents = code.decode(torch.eye(512))
    torch.testing.assert_close(latents[latents > 0], exact[latents > 0])
    assert latents.sum() > 0.999 * best.sum()
    assert not across_rows or code.cut_off() == pytest.approx(float(best.min()), rel=0.02)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["topk", "batchtopk"])
def test_planted_directions_are_recovered_in_raw_units(tmp_path, device, architecture):
    x, directions = (tensor.to(device) for tensor in planted())

    learner = fitted(x, tmp_path, architecture=architecture, width=48, k=2, steps=400, batch=128, learning_rate=0.02)

    sae = learner.dictionary(Conventions("saelens", "topk"))
    # Over six seeds TopK reaches 0.997, and BatchTopK from 0.94 to 0.99. Random directions reach about 0.45.
    assert (directions @ sae.directions.T).amax(1).median() > (0.98 if architecture == "topk" else 0.9)
    assert (x - sae.reconstruct(x)).square().mean() < 0.15 * x.var(0).mean()
    torch.testing.assert_close(sae.directions.norm(dim=1), torch.ones(48, device=device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["topk", "batchtopk"])
def test_a_copy_of_the_state_goes_on_as_the_original_does(device, architecture):
    batches = planted()[0].to(device).split(128)
    original = Learner.start(Recipe(architecture=architecture, width=320, k=2, steps=32, batch=128), batches[0])
    original._patience = 4
    for batch in batches:
        copy = Learner(original.recipe, {name: tensor.cpu().clone() for name, tensor in original.state().items()})
        copy.move(batch.device)
        copy._patience = 4

        original.step(batch)
        copy.step(batch)

        torch.testing.assert_close(copy.state(), original.state(), rtol=0, atol=0)


def test_dead_latents_are_revived():
    x = planted()[0]

    def dead_share(revive):
        learner = Learner.start(Recipe(width=32, k=4, steps=100, batch=256), x)
        learner.state()["encoder_bias"][:16] = -100
        if not revive:
            learner._revive = lambda _: None
        for batch in x.split(256) * 7:
            if learner.steps_done < 100:
                learner.step(batch)
        return learner.dead_share()

    assert (dead_share(False), dead_share(True)) == (0.5, 0)


def test_outliers_are_never_trained_on(tmp_path):
    x = planted(1000)[0]
    spiked = torch.cat([x, 8 * x[:50]])

    with_them, without = (fitted(rows, tmp_path, width=16, k=2, steps=10, batch=64).state() for rows in (spiked, x))

    assert all(torch.equal(with_them[name], without[name]) for name in WEIGHTS)


@pytest.mark.parametrize(("value", "message"), [(torch.nan, "not finite"), (1.0, "the same at every position")])
def test_activations_that_cannot_be_learnt_are_refused(tmp_path, value, message):
    with pytest.raises(InputError, match=message):
        fitted(torch.full((64, 4), value), tmp_path, width=8, k=1, steps=2)

import json
from itertools import cycle
from pathlib import Path

import pytest
import tiny
import torch

import defeater
from defeater.backends.language.model import LanguageModel
from defeater.errors import InputError
from defeater.sae import family
from defeater.sae.learner import Learner
from defeater.study.load import load_study
from defeater.workflows.train import train

SITE = "transformer.h.1"
SMALL = {"k": 4, "steps": 40, "batch": 64, "tokens": 1024, "context": 16}


@pytest.fixture(scope="module")
def lm():
    return LanguageModel(tiny.model(), tiny.tokenizer())


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "corpus.txt"
    picks = torch.randint(len(tiny.WORDS), (600, 9), generator=torch.Generator().manual_seed(0))
    path.write_text("".join(" ".join(tiny.WORDS[pick] for pick in row) + "\n" for row in picks.tolist()))
    return path


def small(lm, out, **settings):
    return train(lm, out, **{"sites": SITE, "widths": [64]} | SMALL | settings)


def weights(trained):
    return (trained.folder / "sae_weights.safetensors").read_bytes()


def plain_activations(lm, ids, block=1):
    with torch.no_grad():
        return lm.model(input_ids=ids, output_hidden_states=True).hidden_states[block + 1]


def texts_read(lm, monkeypatch):
    """Collects the text of everything that reaches the model."""
    seen, read, trace = [], lm.read, lm.trace
    monkeypatch.setattr(lm, "read", lambda ids, sites: seen.extend(lm.tokenizer.batch_decode(ids)) or read(ids, sites))
    monkeypatch.setattr(lm, "trace", lambda items, *a: seen.extend(item.prompt for item in items) or trace(items, *a))
    return seen


@pytest.mark.parametrize("architecture", ["topk", "batchtopk"])
def test_a_member_equals_that_seed_trained_alone(lm, tmp_path, architecture):
    settings = {"architecture": architecture, "buffer": 400}
    members = small(lm, tmp_path / "all", sites=[SITE, "transformer.h.2"], widths=[32, 64], seeds=[0, 1], **settings)
    [alone] = small(lm, tmp_path / "one", seeds=[1], **settings)

    assert len({weights(member) for member in members}) == 8
    assert (members[3].site, members[3].recipe) == (alone.site, alone.recipe)
    assert weights(members[3]) == weights(alone)


@pytest.mark.parametrize(("killed_at", "architecture"), [(3, "topk"), (20, "batchtopk"), (47, "topk"), (79, "topk")])
def test_a_killed_run_resumes_to_the_same_bytes(lm, corpus, tmp_path, monkeypatch, killed_at, architecture):
    settings = {"seeds": [0, 1], "buffer": 256, "architecture": architecture, "corpus": corpus if killed_at % 2 else ()}
    unbroken = small(lm, tmp_path / "unbroken", **settings)
    step, taken = Learner.step, []

    def counted(self, batch):
        taken.append(len(taken) != killed_at)
        if not taken[-1]:
            raise KeyboardInterrupt
        step(self, batch)

    monkeypatch.setattr(Learner, "step", counted)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(family, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        small(lm, tmp_path / "killed", **settings)
    resumed = small(lm, tmp_path / "killed", **settings)

    assert list(map(weights, resumed)) == list(map(weights, unbroken))
    assert [member.quality for member in resumed] == [member.quality for member in unbroken]
    assert sum(taken) == 80, "no step is taken twice"
    assert not list(tmp_path.rglob("checkpoint*"))


def test_the_reported_figures_are_those_of_the_file_on_a_plain_forward_pass(lm, tmp_path):
    [trained] = small(lm, tmp_path, steps=150)
    sae, quality, rows = trained.load(), trained.quality, lm.sample_corpus(32, 16, 0)
    x = plain_activations(lm, rows)[:, 1:].flatten(0, 1)

    def loss(change):
        hook = lm.model.transformer.h[1].register_forward_hook(
            lambda *a: torch.cat([a[2][:, :1], change(a[2][:, 1:])], 1)
        )
        with hook, torch.no_grad():
            logits = lm.model(input_ids=rows[:8]).logits
        return torch.nn.functional.cross_entropy(logits[:, 1:-1].flatten(0, 1), rows[:8, 2:].flatten()).item()

    assert quality.fvu == pytest.approx(float((x - sae.reconstruct(x)).square().mean() / x.var(0, False).mean()), 1e-3)
    assert quality.fvu < 0.7 and quality.l0 == pytest.approx(4, abs=0.05)
    assert quality.loss == pytest.approx(loss(lambda h: h), abs=1e-4)
    assert quality.spliced_loss == pytest.approx(loss(sae.reconstruct), abs=1e-3)
    assert quality.loss < quality.spliced_loss < quality.mean_loss
    assert (sae.conventions.site, sae.conventions.context, sae.conventions.start_token) == (SITE, 16, False)


def test_batchtopk_is_saved_with_a_threshold_that_keeps_about_k(lm, tmp_path):
    [trained] = small(lm, tmp_path, architecture="batchtopk", steps=150)

    assert not trained.load().couples_positions
    assert trained.quality.l0 == pytest.approx(4, rel=0.15)


def test_a_family_takes_one_pass_and_stops_at_the_last_site(corpus, tmp_path, monkeypatch):
    model, deepest = tiny.model(), []
    model.transformer.h[3].register_forward_hook(lambda *_: deepest.append(1))
    lm = LanguageModel(model, tiny.tokenizer())
    lm.read([[5, 6, 7]], ["transformer.h.0", SITE])  # the engine checks its fast path once
    seen, read = texts_read(lm, monkeypatch), lm.read

    def watched(ids, sites):
        deepest.clear()
        activations = read(ids, sites)
        assert not deepest
        return activations

    monkeypatch.setattr(lm, "read", watched)
    small(lm, tmp_path, sites=["transformer.h.0", SITE], seeds=[0, 1], corpus=corpus, buffer=256)

    assert len(seen) == len(set(seen)) == (1024 + 512) // 16


def test_held_out_prompts_of_the_enclosing_study_never_reach_the_model(lm, tmp_path, monkeypatch):
    (tmp_path / "study.toml").write_text('[model]\nsource = "m"\n[items]\ntest = ["The zebra ran"]\n')
    lines = ["the  ZEBRA ran", "The zebra ran, and then sat down", "The dog saw a cat near the river"]
    (tmp_path / "corpus.txt").write_text("\n".join(lines * 200))
    seen = texts_read(lm, monkeypatch)

    small(lm, tmp_path / "saes", corpus=tmp_path / "corpus.txt", task=["The zebra ran", "My horse went"])

    assert "My horse went" in seen and "dog" in seen[0]
    assert "zebra" not in "".join(seen).lower()


@pytest.mark.parametrize("template", ["chord", "structure"])
def test_held_out_prompts_that_a_design_builds_never_reach_the_model(lm, tmp_path, monkeypatch, template):
    study = defeater.init(tmp_path / "study", template)
    held_out = load_study(study).read_items(study)["test"][0].prompt
    (tmp_path / "corpus.txt").write_text(f"{held_out}\nThe dog saw a cat near the river\n" * 200)
    seen = texts_read(lm, monkeypatch)

    small(lm, tmp_path / "saes", corpus=tmp_path / "corpus.txt", hold_out=study)

    assert "dog saw" in seen[0]
    assert held_out[:12] not in "".join(seen)


def test_a_sampled_row_that_opens_with_a_held_out_prompt_is_dropped(lm, tmp_path, monkeypatch):
    rows = torch.tensor(lm.tokenize(["The dog saw a cat", "The cow saw a bird", "My fish went down a"]))
    monkeypatch.setattr(lm, "sample_corpus", lambda size, *_, **__: rows.repeat(size, 1)[:size])
    (tmp_path / "test.txt").write_text("The cow saw\n")
    seen = texts_read(lm, monkeypatch)

    small(lm, tmp_path / "saes", context=5, hold_out=tmp_path / "test.txt")

    assert set(seen) == {"The dog saw a cat", "My fish went down a"}


def test_weighting_the_last_position_improves_its_reconstruction(lm, tmp_path):
    prompts = [f"The {word} saw a{end}" for word, end in zip(tiny.WORDS[:40], cycle([" cat", " dog"]))]
    last = torch.stack([plain_activations(lm, torch.tensor([ids]))[0, -1] for ids in lm.tokenize(prompts)])

    def error(weight):
        [trained] = small(lm, tmp_path / str(weight), task=prompts, last_weight=weight)
        return (last - trained.load().reconstruct(last)).square().sum()

    assert error(30) < 0.7 * error(1)


def test_files_are_read_in_turns_and_a_short_corpus_is_reused(lm, tmp_path, monkeypatch, caplog):
    (tmp_path / "a.txt").write_text("the dog went down the road\n" * 40, encoding="utf-8-sig")
    (tmp_path / "b.jsonl").write_text((json.dumps({"text": "a cat sit on a chair"}) + "\n") * 40)
    seen = texts_read(lm, monkeypatch)

    small(lm, tmp_path / "out", corpus=[tmp_path / "a.txt", tmp_path / "b.jsonl"], buffer=256)

    assert "dog" in seen[0] and "cat" in seen[0]
    assert "reused" in caplog.text


def test_finished_work_is_reused_and_never_overwritten(lm, corpus, tmp_path, monkeypatch):
    [first] = small(lm, tmp_path, corpus=corpus)
    before = weights(first)
    monkeypatch.setattr(Learner, "step", None)

    assert small(lm, tmp_path, corpus=corpus) == [first]
    for change in ({"steps": 41, "corpus": corpus}, {}, {"corpus": corpus, "task": ["The dog"]}):
        with pytest.raises(InputError, match="another model, recipe or text"):
            small(lm, tmp_path, **change)
    with pytest.raises(InputError, match="another model"):
        small(LanguageModel(tiny.model(seed=1), tiny.tokenizer()), tmp_path, corpus=corpus)
    assert weights(first) == before


def test_a_second_run_on_the_same_sae_is_refused(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(Learner, "step", lambda *_: small(lm, tmp_path))

    with pytest.raises(InputError, match="another process"):
        small(lm, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 65}, "cannot be active"),
        ({"stepz": 3}, "steps"),
        ({"steps": 0}, "steps"),
        ({"sites": "transformer.h.9"}, "no site"),
        ({"sites": []}, "no site is given"),
        ({"seeds": [1, 1]}, "twice"),
        ({"widths": [10**10]}, "GB of memory"),
        ({"context": 512}, "overrun"),
        ({"corpus": "absent.txt"}, "no such file"),
        ({"corpus": "latin.txt"}, "not UTF-8"),
        ({"corpus": "short.txt"}, "fewer than five rows"),
        ({"corpus": "bad.jsonl"}, "line 1"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(lm, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    Path("latin.txt").write_bytes(b"caf\xe9\n")
    Path("short.txt").write_text("the dog\n")
    Path("bad.jsonl").write_text('{"words": "the"}\n')

    with pytest.raises(InputError, match=message):
        small(lm, "out", **settings)
    assert not Path("out").exists()


def test_an_image_model_trains_on_the_update_of_a_block(tmp_path):
    tiny_pipelines = pytest.importorskip("tiny_pipelines")
    tiny_pipelines.ddpm().save_pretrained(tmp_path / "model")
    study = '[model]\nkind = "diffusion"\nsource = "model"\nsteps = 2\n[items]\ndiscovery = ["one", "two"]\n'
    (tmp_path / "study.toml").write_text(study)

    [trained] = train(
        tmp_path, tmp_path / "saes", sites="unet.mid_block:update", widths=[32], k=4, steps=80, batch=64, tokens=1024
    )

    assert trained.quality.fvu < 0.5 and trained.quality.loss is None
    assert (trained.load().conventions.site, trained.load().conventions.view) == ("mid_block", "update")


def test_the_command_prints_each_sae_with_its_figures(tmp_path):
    from typer.testing import CliRunner

    from defeater.cli.app import app

    options = f"--site {SITE} --seed 0 --seed 1 --width 32 --k 4 --steps 10 --batch 32 --tokens 256"
    command = ["train", str(tiny.save(tmp_path / "model")), "--out", str(tmp_path / "saes"), *options.split()]
    saes = json.loads(CliRunner().invoke(app, [*command, "--json"], catch_exceptions=False).stdout)["saes"]
    table = CliRunner().invoke(app, command, catch_exceptions=False).stdout

    assert [sae["recipe"]["seed"] for sae in saes] == [0, 1]
    assert all(f"{sae['fvu']:.3g}" in table and Path(sae["folder"]).name in table for sae in saes)


@pytest.mark.parametrize("architecture", ["topk", "batchtopk"])
def test_saelens_loads_what_is_written(lm, tmp_path, architecture):
    sae_lens = pytest.importorskip("sae_lens")
    [trained] = small(lm, tmp_path, architecture=architecture)
    x = plain_activations(lm, lm.sample_corpus(4, 16, 5))

    theirs, ours = sae_lens.SAE.load_from_disk(trained.folder), trained.load()

    torch.testing.assert_close(theirs.encode(x), ours.encode(x))
    torch.testing.assert_close(theirs(x), ours.reconstruct(x))
    assert theirs.cfg.metadata.hook_name == SITE


def test_a_hub_data_set_is_streamed(lm, tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.jsonl").write_text((json.dumps({"body": "the horse went down the road"}) + "\n") * 400)
    seen = texts_read(lm, monkeypatch)

    small(lm, tmp_path / "out", corpus=f"hf:{tmp_path / 'set'}#body")

    assert all("horse" in row for row in seen)
    with pytest.raises(InputError, match="no column 'text'"):
        small(lm, tmp_path / "other", corpus=f"hf:{tmp_path / 'set'}")

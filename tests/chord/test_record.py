"""A chord study's order of events, its secret, and its stored measurements."""

import csv
import io
import shutil
import subprocess
import sys

import chord_world as world
import numpy as np
import pytest
import tiny
import torch
from studies import cli, snapshot
from transformers import AutoModelForCausalLM

import defeater
from defeater.errors import ChangedError
from defeater.protocols.chord.held_out import HeldOut
from defeater.record.record import Record

INDICATORS = [{"kind": "label"}, {"kind": "behaviour"}, {"kind": "patch", "site": "model.embed_tokens"}]


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("passed")
    assert world.run(folder, indicators=INDICATORS).outcome == "PASS"
    return folder


@pytest.fixture(scope="module")
def table(passed):
    return list(csv.DictReader(io.StringIO(cli("export", passed).out)))


def steps(folder):
    return [entry.name for entry in Record(folder).entries]


def leaks(folder):
    """The files, other than private.toml, that hold anything of the dossier's source side."""
    words = "Zōon".encode(), rb"Z\u014don", b"secret"
    files = snapshot(folder)
    return [name for name in files if name != "private.toml" and any(word in files[name] for word in words)]


def test_behaviour_comes_before_any_sae_and_the_seal_before_any_held_out_item(passed):
    order = [steps(passed).index(name) for name in ("behaviour.0", "load", "units", "calibration.0", "seal", "test")]

    assert order == sorted(order)
    assert all(not name.startswith(("grain", "test", "cue", "irrelevant")) for name in steps(passed)[: order[-1]])


def test_exported_measurements_are_those_of_a_plain_forward_pass(passed, table):
    record, tokenizer = Record(passed), tiny.tokenizer()
    model, seal = AutoModelForCausalLM.from_pretrained(passed / "model"), record.sealed()
    twin, item = record.held_out(seal)[:2]

    @torch.no_grad()
    def read(prompt, change=lambda u: u):
        """The outcome and the planted coordinate, which is changed at the last token."""
        seen = []

        def hook(module, inputs, output):
            seen.append(float(output[0, -1, world.U]))
            output[0, -1, world.U] = change(seen[0])

        with model.get_submodule(world.SITE).register_forward_hook(hook):
            logits = model(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1]
        return float(logits[tokenizer.encode(" yes")[0]] - logits[tokenizer.encode(" one")[0]]), seen[0]

    (unsteered, own), (of_twin, twins) = read(item.prompt), read(twin.prompt)
    push = seal.choices["grains"][0]["dose"] * record.read("units")["norms"][0]
    rest = np.mean([read(one.prompt)[1] for one in record.items("discovery")])
    expected = {
        "unsteered": unsteered,
        "score-replicate-0-node-0": own,
        "score-irrelevant": max(0, read(item.columns["irrelevant"])[1]),
        "indicator-patch": unsteered - of_twin,  # the twins differ in that one token
        "feature": read(item.prompt, lambda u: u + push)[0] - unsteered,
        "reverse": read(item.prompt, lambda u: u - push)[0] - unsteered,
        "ablation": read(item.prompt, lambda u: rest)[0] - unsteered,
        "patch-after": read(item.prompt, lambda u: twins)[0] - unsteered,
    }
    rows = [row for row in table if row["item"] in (item.id, f"{item.id}-irrelevant")]
    found = {row["arm"]: float(row["effect"] or row["value"]) for row in rows if row["arm"] in expected}

    assert found == pytest.approx(expected, abs=1e-4)
    assert sum(row["role"] == "control" for row in rows) == 99


def test_only_a_pass_names_the_term(passed, tmp_path):
    assert "account of Zōon." in " ".join(cli("run", passed).out.split())

    assert world.run(tmp_path / "study", wiring="past U").outcome == "FAIL"
    commands = ["run"], ["run", "--json"], ["verify"], ["export"], ["report"]
    said = [cli(name, tmp_path / "study", *rest) for name, *rest in commands]
    assert [ran.code for ran in said] == [10, 10, 0, 0, 0]
    assert not any("Zōon" in ran.out + ran.err or "u014d" in ran.out for ran in said)
    assert leaks(tmp_path / "study") == []


def test_an_exploratory_run_permits_no_mapping(passed, tmp_path):
    folder = shutil.copytree(passed, tmp_path / "study")

    verdict = cli("run", folder, "--explore", "steer.doses=[0.04, 0.08]", "--json").json

    assert (verdict["rung"], verdict["decision"], verdict["sentence"]) == (5, "mapping withheld", None)
    assert leaks(folder / "exploratory") == [] and snapshot(folder / "exploratory")


def test_a_bundle_gives_the_same_verdict_without_the_private_file_or_torch(passed, tmp_path):
    defeater.bundle(passed, tmp_path / "bundle")
    script = "import sys, defeater; print(ascii(defeater.verify(sys.argv[1]).verdict.reason), 'torch' in sys.modules)"

    ran = subprocess.run([sys.executable, "-c", script, tmp_path / "bundle"], capture_output=True, text=True)

    assert ran.stdout.strip() == f"{defeater.run(passed).reason!a} False"
    assert not any(b"secret" in content for content in snapshot(tmp_path / "bundle").values())


def test_recomputing_reaches_the_scores_that_the_saes_gave(passed, monkeypatch):
    assert defeater.verify(passed, recompute=True).verdict.outcome == "PASS"

    honest = HeldOut._scores
    monkeypatch.setattr(HeldOut, "_scores", lambda *given: honest(*given) | {"irrelevant": np.ones(96)})
    with pytest.raises(ChangedError, match="do not give the stored 'irrelevant'"):
        defeater.verify(passed, recompute=True)


def test_a_stopped_run_resumes_to_the_same_verdict(passed, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("defeater.protocols.chord.arms.Arms.patches", stop)
        world.run(tmp_path, indicators=INDICATORS)

    assert defeater.verify(tmp_path).verdict is None
    assert defeater.run(tmp_path).criteria == defeater.run(passed).criteria


def test_a_model_that_does_not_do_the_task_is_not_run_and_no_sae_is_opened(tmp_path):
    verdict = world.run(tmp_path, design={"high": " one", "low": " yes"})

    assert verdict.outcome == "NOT RUN" and "does not do this task" in verdict.reason
    assert not {"load", "units", "seal", "test"} & set(steps(tmp_path))
    assert cli("run", tmp_path).code == 13 and cli("export", tmp_path).code == 2


def test_one_discovery_item_that_is_not_finite_makes_the_run_invalid(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(world.write(tmp_path) / "model")
    model.model.embed_tokens.weight.data[tiny.tokenizer().encode(" opened")[0]] = torch.nan
    model.save_pretrained(tmp_path / "model")
    defeater.freeze(tmp_path)

    assert defeater.run(tmp_path).outcome == "INVALID"
    assert "units" not in steps(tmp_path)


def test_an_sae_that_does_not_describe_the_site_is_not_loaded(tmp_path):
    sae = world.save_sae(tmp_path / "blind", 30, world.axis(), blind=range(world.NOISE, world.D))

    verdict = world.run(tmp_path, sae={"source": sae})

    assert (verdict.outcome, verdict.failed) == ("NOT RUN", ["load"]) and "NOT LOADED" in verdict.reason
    assert "test" not in steps(tmp_path)


def test_held_out_items_stay_shut_if_every_dose_does_damage(tmp_path):
    verdict = world.run(tmp_path, thresholds={"max_collateral": 1e-6})

    assert verdict.outcome == "NOT RUN" and "dose does damage" in verdict.reason
    assert "test" not in steps(tmp_path)


@pytest.mark.parametrize(
    ("file", "old", "new", "fresh", "outcome"),
    [
        ("study.toml", "1 if an animal is there", "1 if a pet is there", True, "FAIL"),
        ("private.toml", "secret", "revised", True, "FAIL"),
        ("study.toml", "0.05, 0.1", "0.04, 0.1", False, "FAIL"),
        ("study.toml", "0.05, 0.1", "0.04, 0.1", True, "PASS"),
    ],
)
def test_an_amendment_passes_gate_1_only_with_its_old_dossier_and_fresh_items(
    passed, tmp_path, file, old, new, fresh, outcome
):
    folder = shutil.copytree(passed, tmp_path / "study")
    for name, before, after in [(file, old, new), *[("items.toml", '"A {', '"She {')] * fresh]:
        (folder / name).write_text((folder / name).read_text().replace(before, after))
    defeater.freeze(folder, amend="A second look")

    verdict = defeater.run(folder)

    assert (verdict.outcome, verdict.failed) == (outcome, ["translation"] * (outcome == "FAIL"))


def test_a_study_trains_its_own_family_with_saes_for_a_circuits_nodes(tmp_path):
    recipe = {"width": 200, "k": 24, "tokens": 2048, "context": 8, "steps": 40, "batch": 128}
    world.write(
        tmp_path,
        sae={"source": None, "train": recipe},
        family={"saes": [], "seeds": [1, 2, 3, 4], "widths": [240], "sites": [world.ADJACENT]},
        grains=[{"kind": "circuit", "latents": 16, "sites": [world.LATER], "edges": [[0, 1]]}],
    )
    defeater.freeze(tmp_path)

    verdict = defeater.run(tmp_path)

    found = [(one["seed"], one["width"], one["site"]) for one in verdict.details["invariance"]["replicates"]]
    assert found == [*((seed, 200, world.SITE) for seed in range(5)), (0, 240, world.SITE), (0, 200, world.ADJACENT)]
    assert len(Record(tmp_path).read("saes-0")["members"]) == 7 + 6
    assert "not measured" not in world.unmet(verdict).values()


def test_a_scan_patches_between_the_studys_own_twins(passed):
    scan = defeater.explore(passed, scan=True).scan

    # By construction, block 0 gathers the variable at the last token, and no later block looks elsewhere for it.
    assert scan.gap > 0
    assert [shares[-1] for shares in scan.shares] == pytest.approx([1, 1, 1], abs=0.02)
    assert np.abs(np.array(scan.shares)[:, :-1]).max() < 0.02

"""A damaged, reordered, cut or forged record never verifies."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import tiny
from safetensors.numpy import load_file, save_file
from studies import cli, snapshot, write

import defeater
from defeater.errors import ChangedError
from defeater.record.files import sha256
from defeater.record.journal import JOURNAL, Entry, Journal
from defeater.record.lock import commitment
from defeater.record.record import Record, Seal


def recorded(folder):
    return [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.startswith(".")]


def forge(folder, keep=lambda entry: True):
    """Write the journal and receipt anew over the files as they are now, as their owner could."""
    lines, head = [], None
    for entry in filter(keep, Journal(folder).entries):
        if entry.event == "finish":
            receipt = json.loads((folder / "receipt.json").read_text())
            (folder / "receipt.json").write_text(json.dumps(receipt | {"journal": head}))
        entry = replace(entry, files={name: sha256(folder / name) for name in entry.files}, previous=head)
        lines.append(entry.line())
        head = entry.hash
    (folder / JOURNAL).write_bytes(b"".join(lines))


def test_any_changed_added_or_missing_byte_is_a_change(finished):
    rng = random.Random(0)
    for path in recorded(finished):
        content = path.read_bytes()
        places = rng.sample(range(len(content)), 60 if path.name == "journal.jsonl" else 2)
        flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in places]
        for damaged in [*flipped, content[:-1], content + b"\n", b"", None]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(ChangedError):
                defeater.verify(finished)
        path.write_bytes(content)
    assert defeater.verify(finished).verdict.outcome == "PASS"


def test_a_cut_or_reordered_journal_is_a_change(finished):
    lines = (finished / JOURNAL).read_bytes().splitlines(keepends=True)
    for at in range(1, len(lines)):
        swapped = [*lines[: at - 1], lines[at], lines[at - 1], *lines[at + 1 :]]
        for damaged in lines[:at], lines[: at - 1] + lines[at:], swapped:
            (finished / JOURNAL).write_bytes(b"".join(damaged))
            assert cli("verify", finished).code == 3


def test_a_receipt_cannot_claim_another_verdict(finished):
    forge(finished)
    assert cli("verify", finished).code == 0

    receipt = finished / "receipt.json"
    receipt.write_text(receipt.read_text().replace('"outcome": "PASS"', '"outcome": "FAIL"'))
    forge(finished)

    assert "measurements give" in cli("verify", finished).err


def test_a_seal_cannot_hold_another_dose_than_calibration_gives(finished):
    seal = finished / "record/1/seal.json"
    seal.write_text(json.dumps(json.loads(seal.read_text()) | {"dose": 2.0}))
    forge(finished)

    assert cli("verify", finished).code == 3


def test_items_cannot_be_swapped_under_a_lock(finished):
    items = finished / "record/1/items.json"
    items.write_text(items.read_text().replace("fish", "shark"))
    forge(finished)

    assert "not the items that the lock names" in cli("verify", finished).err


def test_recomputing_catches_measurements_that_were_made_up(finished):
    assert cli("verify", finished, "--recompute").code == 0
    for path in finished.glob("record/1/test-1.*.safetensors"):
        save_file({"score": load_file(path)["score"] + 1}, path)  # no effect moves, so the verdict stands
    forge(finished)

    assert cli("verify", finished).code == 0
    assert cli("verify", finished, "--recompute").code == 3


def test_an_edited_study_is_refused_and_the_edit_is_named(finished):
    study = finished / "study.toml"
    study.write_text(study.read_text().replace("min_effect = 0.5", "min_effect = 0.25"))

    for command in "run", "verify", "freeze", "export":
        ran = cli(command, finished)
        assert ran.code == 3 and "rule.min_effect: 0.5 -> 0.25" in ran.err


def test_freezing_an_unchanged_study_again_changes_nothing(finished):
    before = snapshot(finished)

    assert cli("freeze", finished).code == 0 and snapshot(finished) == before


@pytest.mark.parametrize("name", ["model/model.safetensors", "model/tokenizer.json", "sae/sae_weights.safetensors"])
def test_one_changed_byte_of_the_weights_is_a_change(tmp_path, weights, name):
    shutil.copytree(weights, tmp_path, dirs_exist_ok=True)
    defeater.freeze(write(tmp_path, weights, model={"source": "model"}, sae={"source": "sae"}))
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))

    for command in "run", "verify":
        ran = cli(command, tmp_path)
        assert ran.code == 3 and name.split("/")[1] in ran.err


def test_a_file_that_would_be_loaded_cannot_be_added_after_the_freeze(tmp_path, weights):
    defeater.freeze(write(tmp_path, weights, model={"source": str(tiny.save(tmp_path / "model"))}))
    (tmp_path / "model" / "adapter_config.json").write_text("{}")

    assert cli("run", tmp_path).code == 3


def test_an_amendment_before_the_run_says_that_nothing_was_seen(tmp_path, weights):
    defeater.freeze(write(tmp_path, weights))
    parent = sha256(tmp_path / "study.lock")

    lock = defeater.freeze(write(tmp_path, weights, rule={"name": "classic"}), amend="a reviewer asked")

    assert (lock.amendment.parent, lock.amendment.held_out_seen) == (parent, False)
    assert defeater.run(tmp_path).details["preregistered"]


def test_an_amendment_after_the_run_keeps_the_old_verdict_and_owns_up(finished, weights):
    receipt = (finished / "receipt.json").read_bytes()
    defeater.freeze(write(finished, weights, rule={"name": "classic"}), amend="try another rule")
    assert cli("verify", finished).code == 4

    lock = defeater.freeze(write(finished, weights, rule={"name": "classic", "min_effect": 0.2}), amend="and again")
    verdict = defeater.run(finished)

    assert (lock.amendment.held_out_seen, lock.amendment.reused_items) == (True, 64)
    assert not verdict.details["preregistered"] and "Not preregistered" in cli("verify", finished).out
    assert (finished / "record/1/receipt.json").read_bytes() == receipt
    (finished / "record/1/receipt.json").unlink()
    assert cli("verify", finished).code == 3


def test_held_out_items_open_only_with_the_seal(tmp_path, weights, finished):
    defeater.freeze(write(tmp_path / "fresh", weights))
    record = Record(tmp_path / "fresh")

    with pytest.raises(PermissionError):
        record.items("test")
    for seal in Record(finished).sealed(), Seal(record.entries[0], {}):
        with pytest.raises(PermissionError):
            record.held_out(seal)


def test_the_documented_test_vectors(request):
    """Worked out with sha256sum and `openssl dgst -hmac`."""
    page = (request.config.rootpath / "docs" / "record.md").read_text()
    entry = Entry("freeze", "lock", "2027-01-01T00:00:00+00:00", {"study.lock": sha256(b"{}\n")}, None)

    assert entry.line().decode() in page
    assert commitment(b"00" * 32, b'term = "x"\n') in page

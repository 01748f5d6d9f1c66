"""Bundles written in format 1, on tiny models. They are never rewritten: every later release must open them."""

import csv
import io
import shutil
from pathlib import Path

import pytest

import defeater
from defeater.study.load import load_study

STORED = Path(__file__).parent / "stored"
OUTCOMES = {
    "steering": "PASS",
    "amended": "FAIL",
    "pictures": "FAIL",
    "audit": "PASS",
    "chord": "PASS",
    "structure": "PASS",
}


def unpacked(name, folder):
    shutil.unpack_archive(STORED / f"{name}.zip", folder)
    return folder


@pytest.mark.parametrize(("name", "outcome"), OUTCOMES.items())
def test_a_stored_record_verifies_exports_and_reports(tmp_path, name, outcome):
    folder, table = unpacked(name, tmp_path), io.StringIO()

    assert defeater.verify(folder).verdict.outcome == outcome
    defeater.export(folder, table)
    assert len(list(csv.DictReader(io.StringIO(table.getvalue())))) > 10
    assert outcome in defeater.report(folder).html


def test_a_stored_study_file_still_reads(tmp_path):
    assert len(load_study(unpacked("steering", tmp_path)).read_items(tmp_path)["test"]) == 64


def test_a_stored_sae_still_loads(tmp_path):
    [config] = unpacked("amended", tmp_path).glob("record/2/saes/*/cfg.json")
    sae = defeater.load_sae(config.parent)

    assert (sae.width, sae.d_in, sae.conventions.k) == (128, 32, 16)
